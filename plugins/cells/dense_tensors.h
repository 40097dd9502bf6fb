// The phases of a dense cell read and write their tensors through these views.
#pragma once

#include "cells/dense_workspace.h"
#include "cells/sequence.h"

namespace trtrnn {

// This is a fixed array that device code can use, and that functions can return.
template <class R, int N>
struct Values {
    R values[N];

    TRTRNN_INLINE R& operator[](int i) { return values[i]; }
    TRTRNN_INLINE const R& operator[](int i) const { return values[i]; }
};

// A position holds a unit's offsets at one step. The tensors of a phase share their layout, so one
// position serves them all, and an address then costs a single instruction.
template <class Index>
struct Position {
    Index state;     // This is the unit's offset in a (directions, batch, hidden) tensor.
    Index sequence;  // This is unit 0's offset in a (time, batch, directions, hidden) tensor.
    Index unit, hidden;
};

// This views a (time, batch, directions, kCount, hidden) tensor, which may be absent.
template <class T, int kCount>
struct Gates {
    T* data;

    Gates(const Call& call, Name name) : data(call.data<T>(name)) {}

    template <class I>
    TRTRNN_INLINE T* at(Position<I> position, int gate = 0) const {
        return data + (position.sequence * kCount + position.unit + gate * position.hidden);
    }

    // Loads the first N gates.
    template <int N, class L>
    TRTRNN_INLINE Values<LoadedBy<L, T>, N> load(L lanes, auto position) const {
        static_assert(N <= kCount, "the tensor has fewer gates than are loaded");
        Values<LoadedBy<L, T>, N> loaded;
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) loaded[k] = lanes.load(at(position, k));
        return loaded;
    }

    // Stores N gates from gate `first` on, or nothing if the tensor is absent.
    template <int N, class L>
    TRTRNN_INLINE void store(L lanes, auto position, const Values<typename L::Real, N>& values,
                             int first = 0) const {
        static_assert(N <= kCount, "the tensor has fewer gates than are stored");
        if (!data) return;
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) lanes.store(at(position, first + k), values[k]);
    }
};

// This views a (time, batch, directions, hidden) tensor, which may be absent.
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

// This views a (directions, batch, hidden) tensor, which may be absent. A batch of 1 broadcasts.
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
    TRTRNN_INLINE typename L::Real load_or_zero(L lanes, CoordOf<I> coord) const {
        using R = typename L::Real;
        const I offset =
            coord.row * I(row_stride) + coord.direction * I(direction_shift) + coord.column;
        return data ? R(lanes.load(data + offset)) : R(0);
    }
};

// This views a (directions, batch, kCount, hidden) tensor in the workspace. A phase stores values
// there for a later phase of the same step, which must have the same number of units.
template <class S, int kCount>
struct Scratch {
    S* data;

    template <class P>
    Scratch(const P*, const Call& call) : data(DenseWorkspace::at<S>(call.workspace, 0)) {
        static_assert(P::kScratch == kCount && std::same_as<S, typename P::Scalar>,
                      "a phase with a Scratch<Scalar, N> must declare kScratch = N");
    }

    template <class I>
    TRTRNN_INLINE S* at(Position<I> position, int k = 0) const {
        if constexpr (kCount == 1) return data + position.state;
        const I first_unit = position.state - position.unit;
        return data + (first_unit * kCount + k * position.hidden + position.unit);
    }
};

// This views bias_ih and bias_hh. Each is (directions, gates, hidden), and may be absent.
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

    // Loads a gate of one bias, which is either `input` or `recurrent`.
    template <class L>
    TRTRNN_INLINE typename L::Real load(L lanes, const S* bias, auto coord, int gate) const {
        using R = typename L::Real;
        return bias ? R(lanes.load(bias + coord.column +
                                   (coord.direction * (count - 1) + gate) * hidden))
                    : R(0);
    }

    template <class L>
    TRTRNN_INLINE typename L::Real load_sum(L lanes, auto coord, int gate) const {
        return load(lanes, input, coord, gate) + load(lanes, recurrent, coord, gate);
    }
};

// This views a phase's weights: for each direction and gate, a matrix of units by inputs. The
// inputs are `planes` runs of `plane_size`. There is one run for each value that the phase before
// exchanges, with one input for each of that phase's units.
template <class T>
struct Matrix {
    const T* data;
    int64_t direction_stride, gate_stride, unit_stride, input_stride;
    int64_t planes, plane_size;

    // Views a (directions * gates * units, inputs) weight, from gate `first` on.
    static Matrix of(const Call& call, Name name, int gates, int first = 0) {
        const auto& shape = call.shape_of(name).shape;
        const int64_t block = shape[0] / direction_count(call) / gates * shape[1];
        return {call.data<T>(name) + first * block, gates * block, block, shape[1], 1, 1, shape[1]};
    }

    // Returns the matrix that takes the gradients of the first `gates` gates to that of the inputs.
    Matrix transposed(int gates) const {
        return {data, direction_stride, 0, 1, unit_stride, gates, gate_stride / unit_stride};
    }

    constexpr int64_t inputs() const { return planes * plane_size; }

    TRTRNN_INLINE const T* at(int direction, int gate, int64_t unit, int64_t input) const {
        return data + direction * direction_stride + gate * gate_stride + unit * unit_stride +
               input * input_stride;
    }
};

// This holds h before and after one step of a forward pass.
template <class R>
struct HiddenUpdate {
    R before, after;
};

// Sets h to `next`, and returns both its values.
template <class R>
TRTRNN_INLINE HiddenUpdate<R> update_h(R& h, R next) {
    const HiddenUpdate<R> update{h, next};
    h = next;
    return update;
}

// This views the output y of a forward pass. For training it also keeps the h that enters each
// step.
template <class T>
struct Outputs {
    Units<T> y, entering;

    explicit Outputs(const Call& call) : y(call, "y"), entering(call, "entering_h") {}

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, HiddenUpdate<R> h) const {
        entering.store_if_present(lanes, position, h.before);
        lanes.store(y.at(position), h.after);
    }
};

}  // namespace trtrnn
