// Dense recurrences: at each step every unit hears every other, through a matrix.
//
// A cell is one phase, or two where a step needs two dependent products. In its turn a phase
// multiplies its matrix by the message of the turn before, which gives each unit kSums numbers;
// updates that unit's kCarried numbers; and sends kSent numbers, the unit's part of the next
// message.
//
//   constants(lanes, site)      what stays the same through time
//   fetch(lanes, position)      loads alone, so that they can be issued ahead of the product
//   step(constants, fetched, sums, carried, sent)    arithmetic alone, which returns a Result
//   emit(lanes, position, result)   stores alone, so that they can follow the message. Where the
//                                   row is padded there is no step, and the result is all zeros.
//
// T steps take T + 1 rounds of turns. The extra one comes first in a forward pass, to send the
// initial h, and last in a backward pass, to collect its gradient. The phase with kHoldsH carries
// h, or its gradient, as its first number. `UnitState` does all that is common to those.
#pragma once

#include <tuple>

#include "cells/columns.h"

namespace trtrnn {

template <class R, int N>
struct Values {
    R values[N];

    TRTRNN_INLINE R& operator[](int i) { return values[i]; }
    TRTRNN_INLINE const R& operator[](int i) const { return values[i]; }
};

// Where a unit's values lie at one step. The tensors of a phase all have the same layout, so one
// position serves them all, and an address then costs a single instruction.
template <class Index>
struct Position {
    Index state;     // in a (directions, batch, hidden) tensor
    Index sequence;  // of unit 0, in a (time, batch, directions, hidden) tensor
    Index unit, hidden;
};

// A (time, batch, directions, kCount, hidden) tensor, perhaps absent.
template <class T, int kCount>
struct Gates {
    T* data;

    Gates(const Call& call, Name name) : data(call.data<T>(name)) {}

    template <class I>
    TRTRNN_INLINE T* at(Position<I> position, int gate = 0) const {
        return data + (position.sequence * kCount + position.unit + gate * position.hidden);
    }

    template <int N, class L>
    TRTRNN_INLINE Values<LoadedBy<L, T>, N> load(L lanes, auto position) const {
        Values<LoadedBy<L, T>, N> loaded;
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) loaded[k] = lanes.load(at(position, k));
        return loaded;
    }

    // Stores nothing if the tensor is absent.
    template <int N, class L>
    TRTRNN_INLINE void store(L lanes, auto position, const Values<typename L::Real, N>& values,
                             int first = 0) const {
        if (!data) return;
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) lanes.store(at(position, first + k), values[k]);
    }
};

// The same with one value for each unit.
template <class T>
struct Units : Gates<T, 1> {
    using Gates<T, 1>::Gates;

    template <class L>
    TRTRNN_INLINE LoadedBy<L, T> load_or_zero(L lanes, auto position) const {
        return this->data ? lanes.load(this->at(position)) : LoadedBy<L, T>{};
    }

    template <class L>
    TRTRNN_INLINE void store_if_present(L lanes, auto position, typename L::Real value) const {
        if (this->data) lanes.store(this->at(position), value);
    }
};

// A (directions, batch, hidden) tensor, perhaps absent. A batch of 1 broadcasts.
template <class S>
struct InitialState {
    const S* data = nullptr;
    int64_t row_stride = 0, direction_shift = 0;

    InitialState() = default;
    InitialState(const Call& call, Name name)
        : data(call.data<S>(name)),
          row_stride(call.stride(name, "batch")),
          direction_shift(call.stride(name, "directions") - call.shape_of(name).shape[2]) {}

    template <class L, class I>
    TRTRNN_INLINE typename L::Real load_or_zero(L lanes, SiteOf<I> site) const {
        using R = typename L::Real;
        const I offset =
            site.row * I(row_stride) + site.direction * I(direction_shift) + site.column;
        return data ? R(lanes.load(data + offset)) : R(0);
    }
};

// The two biases, each (direction, gate, unit) and perhaps absent.
template <class S>
struct Biases {
    const S *input, *recurrent;
    int64_t hidden;
    int count;

    Biases(const Call& call, int gates)
        : input(call.data<S>("bias_ih")),
          recurrent(call.data<S>("bias_hh")),
          hidden(call.attribute("hidden_size")),
          count(gates) {}

    template <class L>
    TRTRNN_INLINE typename L::Real one(L lanes, const S* bias, auto site, int gate) const {
        using R = typename L::Real;
        return bias ? R(lanes.load(bias + site.column +
                                   (site.direction * (count - 1) + gate) * hidden))
                    : R(0);
    }

    template <class L>
    TRTRNN_INLINE typename L::Real both(L lanes, auto site, int gate) const {
        return one(lanes, input, site, gate) + one(lanes, recurrent, site, gate);
    }
};

// What a phase multiplies by: for each direction and sum, a matrix of units by inputs. The inputs
// are `planes` runs of `senders`, one run for each number that the phase before sends.
template <class T>
struct Matrix {
    const T* data;
    int64_t direction_stride, sum_stride, unit_stride, input_stride;
    int64_t planes, senders;

    // Of a weight (directions * blocks * rows, columns), from block `first` on.
    static Matrix of(const Call& call, Name name, int blocks, int first = 0) {
        const auto& shape = call.shape_of(name).shape;
        const int64_t block = shape[0] / direction_count(call) / blocks * shape[1];
        return {
            call.data<T>(name) + first * block, blocks * block, block, shape[1], 1, 1, shape[1]};
    }

    // For the gradient, which `blocks` sums went into.
    Matrix transposed(int blocks) const {
        return {data, direction_stride, 0, 1, unit_stride, blocks, sum_stride / unit_stride};
    }

    constexpr int64_t inputs() const { return planes * senders; }

    TRTRNN_INLINE const T* at(int direction, int sum, int64_t unit, int64_t input) const {
        return data + direction * direction_stride + sum * sum_stride + unit * unit_stride +
               input * input_stride;
    }
};

// For each carried number, the tensors that give its initial value and return its final one.
using CarriedNames = std::initializer_list<std::array<Name, 2>>;

template <class T, bool kIsBackward, int kSumCount, int kSentCount, int kCarriedCount,
          bool kHasH = true>
struct Phase : Columns {
    using Element = T;
    using Scalar = State<T>;
    static constexpr bool kBackward = kIsBackward, kHoldsH = kHasH;
    static constexpr int kSums = kSumCount, kSent = kSentCount, kCarried = kCarriedCount;

    Matrix<T> matrix;
    InitialState<Scalar> initial[kCarried];
    // Between rounds the carried numbers live in the tensors that return them at the end.
    Scalar* current[kCarried];

    Phase(const Call& call, Matrix<T> weights, CarriedNames carried)
        : Columns(call, call.first_input(),
                  call.shape_of(carried.begin()[0][1]).shape[2] * direction_count(call), kBackward),
          matrix(weights) {
        for (int i = 0; i < kCarried; ++i) {
            initial[i] = {call, carried.begin()[i][0]};
            current[i] = call.data<Scalar>(carried.begin()[i][1]);
        }
    }

    template <class I>
    TRTRNN_INLINE bool is_extra(I round) const {
        return round == (kBackward ? I(steps) : 0);
    }

    constexpr bool multiplies(int64_t round) const {
        return kBackward && !kHoldsH ? round < steps : round > 0;
    }

    // The extra round's time lies outside the sequence, and nothing is loaded or stored there.
    template <class I>
    TRTRNN_INLINE I time_of(I round, int direction) const {
        return time<I>(kBackward ? round : round - 1, direction);
    }

    template <class I>
    TRTRNN_INLINE Position<I> locate(SiteOf<I> site, I t) const {
        const I first = site.direction * I(hidden), unit = site.column - first;
        return {(site.direction * I(batch) + site.row) * I(hidden) + unit,
                (t * I(batch) + site.row) * I(width) + first, unit, I(hidden)};
    }

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, kCarried> initial_state(L lanes, auto site) const {
        Values<typename L::Real, kCarried> carried;
        TRTRNN_UNROLL
        for (int i = 0; i < kCarried; ++i) carried[i] = initial[i].load_or_zero(lanes, site);
        return carried;
    }

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, kCarried> current_state(L lanes, auto position) const {
        Values<typename L::Real, kCarried> carried;
        TRTRNN_UNROLL
        for (int i = 0; i < kCarried; ++i) carried[i] = lanes.load(current[i] + position.state);
        return carried;
    }

    template <class L>
    TRTRNN_INLINE void keep(L lanes, auto position,
                            const Values<typename L::Real, kCarried>& carried) const {
        TRTRNN_UNROLL
        for (int i = 0; i < kCarried; ++i) lanes.store(current[i] + position.state, carried[i]);
    }

    template <class L>
    TRTRNN_INLINE NoConstants<typename L::Real> constants(L, auto) const {
        return {};
    }
};

// One unit's, or one vector of units', part in the turns of a phase.
template <class P, class L>
struct UnitState {
    using R = typename L::Real;
    using Result = typename P::template Result<R>;

    // By default those of a turn with no step, in which the carried numbers stay as they are.
    struct Inputs {
        decltype(std::declval<P>().fetch(L{}, Position<int64_t>{})) fetched{};
        int32_t padded = 1;
    };

    decltype(std::declval<P>().constants(L{}, Site{})) constants{};
    Values<R, P::kCarried> carried{};
    Inputs inputs{};
    Result result{};

    static TRTRNN_INLINE Inputs fetch(const P& phase, L lanes, auto position, auto t, auto row) {
        return {phase.fetch(lanes, position), phase.padded(t, row)};
    }

    // For a schedule that keeps nothing from round to round: loads all that this one needs, and
    // returns the position for `store`.
    template <class I>
    TRTRNN_INLINE Position<I> load(const P& phase, L lanes, SiteOf<I> site, I round) {
        const I t = phase.time_of(round, site.direction);
        const Position<I> position = phase.locate(site, t);
        constants = phase.constants(lanes, site);
        carried =
            round > 0 ? phase.current_state(lanes, position) : phase.initial_state(lanes, site);
        if (!phase.is_extra(round)) inputs = fetch(phase, lanes, position, t, site.row);
        return position;
    }

    // Returns this unit's part of the message.
    TRTRNN_INLINE Values<R, P::kSent> step(const P& phase, const Values<R, P::kSums>& sums) {
        Values<R, P::kSent> sent{};
        if constexpr (P::kHoldsH && P::kBackward) carried[0] = carried[0] + sums[0];
        result =
            inputs.padded ? Result{} : phase.step(constants, inputs.fetched, sums, carried, sent);
        if constexpr (P::kHoldsH && !P::kBackward) sent[0] = carried[0];
        return sent;
    }

    template <class I>
    TRTRNN_INLINE void store(const P& phase, L lanes, Position<I> position, I round) const {
        if (!phase.is_extra(round)) phase.emit(lanes, position, result);
        phase.keep(lanes, position, carried);
    }
};

// The h that enters a step of a forward pass, and the one that leaves it.
template <class R>
struct Transition {
    R entering, leaving;
};

template <class R>
TRTRNN_INLINE Transition<R> replace(R& h, R next) {
    const Transition<R> transition{h, next};
    h = next;
    return transition;
}

// The output of a forward pass, and for training the h that enters each step.
template <class T>
struct Outputs {
    Units<T> y, entering;

    explicit Outputs(const Call& call) : y(call, "y"), entering(call, "entering_h") {}

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, Transition<R> h) const {
        entering.store_if_present(lanes, position, h.entering);
        lanes.store(y.at(position), h.leaving);
    }
};

// A cell's phases, in the order of their turns.
template <class First, class... Second>
struct Phases {
    static constexpr int kCount = 1 + sizeof...(Second);

    First first;
    std::tuple<Second...> second;

    // Calls visit(phase, index).
    template <class Visit>
    void each(Visit&& visit) const {
        visit(first, 0);
        if constexpr (kCount > 1) visit(std::get<0>(second), 1);
    }
};

template <class First, class... Second>
Phases<First, Second...> phases(const First& first, const Second&... second) {
    return {first, {second...}};
}

}  // namespace trtrnn
