// Dense recurrences: at each step every unit hears every other, through a matrix.
//
// A cell is one phase, or two where a step needs two dependent products. In its turn a phase
// multiplies its matrix by the message of the turn before, which gives each unit kSums numbers;
// updates that unit's kCarried numbers; and sends kSent numbers, the unit's part of the next
// message.
//
//   constants(lanes, site)      what stays the same through time
//   fetch(lanes, site, t)       loads alone, so that they can be issued ahead of the product
//   step(lanes, site, t, constants, fetched, sums, carried, sent)    or blank(...) where padded
//
// T steps take T + 1 rounds of turns. The extra one comes first in a forward pass, to send the
// initial h, and last in a backward pass, to collect its gradient. The phase with kHoldsH carries
// h, or its gradient, as its first number. `play` does all that is common to those.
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

// A (directions, batch, units) tensor, perhaps absent. A batch of 1 broadcasts.
template <class S>
struct States {
    S* data = nullptr;
    int64_t row_stride = 0, direction_shift = 0;

    States() = default;
    States(const Call& call, const char* name)
        : data(call.data<S>(name)),
          row_stride(call.stride(name, "batch")),
          direction_shift(call.stride(name, "directions") - call.shape_of(name).shape[2]) {}

    TRTRNN_INLINE S* at(Site site) const {
        return data + (site.row * row_stride + site.direction * direction_shift + site.column);
    }
};

// A sequence, perhaps absent, whose last axis is (direction, gate, unit).
template <class T>
struct Gates : Sequence<T> {
    int64_t hidden;
    int count;

    Gates(const Call& call, const char* name, int gates)
        : Sequence<T>(call, name), hidden(call.attribute("hidden_size")), count(gates) {}

    TRTRNN_INLINE T* at(int64_t t, Site site, int gate) const {
        return Sequence<T>::at(t, site) + (site.direction * (count - 1) + gate) * hidden;
    }

    template <int N, class L>
    TRTRNN_INLINE Values<LoadedBy<L, T>, N> load(L lanes, int64_t t, Site site,
                                                 int first = 0) const {
        Values<LoadedBy<L, T>, N> loaded;
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) loaded[k] = lanes.load(at(t, site, first + k));
        return loaded;
    }

    template <int N, class L>
    TRTRNN_INLINE void store(L lanes, int64_t t, Site site,
                             const Values<typename L::Real, N>& values, int first = 0) const {
        if (!this->data) return;
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) lanes.store(at(t, site, first + k), values[k]);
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
    TRTRNN_INLINE typename L::Real one(L lanes, const S* bias, Site site, int gate) const {
        using R = typename L::Real;
        return bias ? R(lanes.load(bias + site.column +
                                   (site.direction * (count - 1) + gate) * hidden))
                    : R(0);
    }

    template <class L>
    TRTRNN_INLINE typename L::Real both(L lanes, Site site, int gate) const {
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
    static Matrix of(const Call& call, const char* name, int blocks, int first = 0) {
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
using CarriedNames = std::initializer_list<std::array<const char*, 2>>;

template <class T, bool kIsBackward, int kSumCount, int kSentCount, int kCarriedCount,
          bool kHasH = true>
struct Phase : Columns {
    using Element = T;
    using Scalar = State<T>;
    static constexpr bool kBackward = kIsBackward, kHoldsH = kHasH;
    static constexpr int kSums = kSumCount, kSent = kSentCount, kCarried = kCarriedCount;

    Matrix<T> matrix;
    // Between rounds the carried numbers live in the tensors that return them at the end.
    States<Scalar> initial[kCarried], current[kCarried];

    Phase(const Call& call, Matrix<T> weights, CarriedNames carried)
        : Columns(call, call.op().inputs[0].name,
                  call.shape_of(carried.begin()[0][1]).shape[2] * direction_count(call), kBackward),
          matrix(weights) {
        for (int i = 0; i < kCarried; ++i) {
            initial[i] = {call, carried.begin()[i][0]};
            current[i] = {call, carried.begin()[i][1]};
        }
    }

    TRTRNN_INLINE bool is_extra(int64_t round) const { return round == (kBackward ? steps : 0); }

    constexpr bool multiplies(int64_t round) const {
        return kBackward && !kHoldsH ? round < steps : round > 0;
    }

    // The extra round gets its neighbour's time. Needs a sequence of at least one step.
    TRTRNN_INLINE int64_t time_of(int64_t round, int direction) const {
        const int64_t step = kBackward ? round - (round >= steps) : round - (round > 0);
        return time(step, direction);
    }

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, kCarried> recall(L lanes, Site site,
                                                            int64_t round) const {
        using R = typename L::Real;
        Values<R, kCarried> carried;
        TRTRNN_UNROLL
        for (int i = 0; i < kCarried; ++i) {
            const Scalar* from = round > 0         ? current[i].at(site)
                                 : initial[i].data ? initial[i].at(site)
                                                   : nullptr;
            carried[i] = from ? R(lanes.load(from)) : R(0);
        }
        return carried;
    }

    template <class L>
    TRTRNN_INLINE void keep(L lanes, Site site,
                            const Values<typename L::Real, kCarried>& carried) const {
        TRTRNN_UNROLL
        for (int i = 0; i < kCarried; ++i) lanes.store(current[i].at(site), carried[i]);
    }

    template <class L>
    TRTRNN_INLINE NoConstants<typename L::Real> constants(L, Site) const {
        return {};
    }
};

// One unit's, or one vector of units', part in the turns of a phase.
template <class P, class L>
struct Player {
    using R = typename L::Real;

    decltype(std::declval<P>().constants(L{}, Site{})) constants;
    Values<R, P::kCarried> carried;
    decltype(std::declval<P>().fetch(L{}, Site{}, 0)) fetched;
    int32_t padded;

    TRTRNN_INLINE void join(const P& phase, L lanes, Site site, int64_t round) {
        constants = phase.constants(lanes, site);
        carried = phase.recall(lanes, site, round);
        fetch(phase, lanes, site, round);
    }

    TRTRNN_INLINE void fetch(const P& phase, L lanes, Site site, int64_t round) {
        if (phase.is_extra(round)) return;
        const int64_t t = phase.time_of(round, site.direction);
        fetched = phase.fetch(lanes, site, t);
        padded = phase.padded(t, site.row);
    }

    TRTRNN_INLINE Values<R, P::kSent> play(const P& phase, L lanes, Site site, int64_t round,
                                           const Values<R, P::kSums>& sums) {
        Values<R, P::kSent> sent{};
        if constexpr (P::kHoldsH && P::kBackward) carried[0] = carried[0] + sums[0];
        if (!phase.is_extra(round)) {
            const int64_t t = phase.time_of(round, site.direction);
            if (padded) {
                phase.blank(lanes, site, t);
            } else {
                phase.step(lanes, site, t, constants, fetched, sums, carried, sent);
            }
        }
        if constexpr (P::kHoldsH && !P::kBackward) sent[0] = carried[0];
        return sent;
    }
};

// The output of a forward pass, and for training the h that enters each step.
template <class T>
struct Outputs {
    Sequence<T> y, entering;

    explicit Outputs(const Call& call) : y(call, "y"), entering(call, "entering_h") {}

    template <class L, class R>
    TRTRNN_INLINE void replace(L lanes, Site site, int64_t t, R& h, R next) const {
        entering.store_if_present(lanes, t, site, h);
        lanes.store(y.at(t, site), h = next);
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, Site site, int64_t t) const {
        entering.store_if_present(lanes, t, site, 0);
        lanes.store(y.at(t, site), 0);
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
