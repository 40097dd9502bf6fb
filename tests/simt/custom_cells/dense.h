// These dense cells have more gates or more phases than any that the library ships.
#pragma once

#include "cells/dense.h"

namespace trtrnn {

// Each gate gets a different weight, so that a schedule that swapped two would be wrong.
constexpr double gate_weight(int k, int gates) { return (k + 1.) / (gates * gates); }

// This cell computes h' = sum over k of gate_weight(k) tanh(gates_k + W_k h).
template <class T, int N>
struct ManyGatesForward : Phase<T, false, N, 1, 1> {
    Gates<const T, N> gates;
    Gates<T, N> activated;
    Outputs<T> outputs;

    explicit ManyGatesForward(const Call& call)
        : ManyGatesForward::Phase(call, Matrix<T>::of(call, "weight_hh", N), kOnlyH),
          gates(call, "gates"),
          activated(call, "activated"),
          outputs(call) {}

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return gates.template load<N>(lanes, position);
    }

    template <class R>
    struct Result {
        Values<R, N> activated;
        HiddenUpdate<R> h;
    };

    template <class R>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const auto& in, const Values<R, N>& products,
                                 Values<R, 1>& states, Values<R, 1>&) const {
        Values<R, N> a;
        R h = 0;
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) {
            a[k] = tanh(R(in[k]) + products[k]);
            h = h + R(gate_weight(k, N)) * a[k];
        }
        return {a, update_h(states[0], h)};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        activated.store(lanes, position, result.activated);
        outputs.store(lanes, position, result.h);
    }
};

template <class T, int N>
struct ManyGatesBackward : Phase<T, true, 1, N, 1> {
    Gates<const T, N> activated;
    Units<const T> d_y;
    Gates<T, N> d_gates;

    explicit ManyGatesBackward(const Call& call)
        : ManyGatesBackward::Phase(call, Matrix<T>::of(call, "weight_hh", N).transposed(N),
                                   kOnlyHGradient),
          activated(call, "activated"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates") {}

    template <class L>
    struct Fetched {
        Values<LoadedBy<L, T>, N> activated;
        LoadedBy<L, T> d_y;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto position) const {
        return {activated.template load<N>(lanes, position), d_y.load_or_zero(lanes, position)};
    }

    template <class R>
    using Result = Values<R, N>;

    template <class R>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const auto& in, const Values<R, 1>&,
                                 Values<R, 1>& states, Values<R, N>& exchanged) const {
        const R d_h = states[0] + R(in.d_y);
        TRTRNN_UNROLL
        for (int k = 0; k < N; ++k) {
            const R a = in.activated[k];
            exchanged[k] = d_h * R(gate_weight(k, N)) * (1 - a * a);
        }
        states[0] = 0;
        return exchanged;
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& gradients) const {
        d_gates.store(lanes, position, gradients);
    }
};

// This is phase k of a cell with three dependent products:
//
//   a0 = tanh(gates_0 + W_0 h)    a1 = tanh(gates_1 + W_1 a0)    a2 = tanh(gates_2 + W_2 a1)
//   h' = a2 + a0 a1
//
// The first two phases leave a0 and a1 in the scratch tensor for the last.
template <int k>
struct LayerForward : Phase<float, false, 1, 1, 1, k == 2> {
    static constexpr int kScratch = 2;

    Gates<const float, 3> gates;
    Gates<float, 3> activated;
    Outputs<float> outputs;
    Scratch<float, kScratch> scratch;

    explicit LayerForward(const Call& call)
        : LayerForward::Phase(call, Matrix<float>::of(call, "weight_hh", 3, k), kOnlyH),
          gates(call, "gates"),
          activated(call, "activated"),
          outputs(call),
          scratch(this, call) {}

    template <class L>
    TRTRNN_INLINE Values<LoadedBy<L, float>, 3> fetch(L lanes, auto position) const {
        const auto gate = lanes.load(gates.at(position, k));
        if constexpr (k < 2) return {gate, {}, {}};
        return {gate, lanes.load(scratch.at(position, 0)), lanes.load(scratch.at(position, 1))};
    }

    template <class R>
    struct Result {
        R a;
        HiddenUpdate<R> h;
    };

    template <class R>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const auto& in, const Values<R, 1>& products,
                                 Values<R, 1>& states, Values<R, 1>& exchanged) const {
        const R a = exchanged[0] = tanh(R(in[0]) + products[0]);
        return {a, k < 2 ? HiddenUpdate<R>{} : update_h(states[0], a + R(in[1]) * R(in[2]))};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        lanes.store(activated.at(position, k), result.a);
        if constexpr (k < 2) return lanes.store(scratch.at(position, k), result.a);
        outputs.store(lanes, position, result.h);
    }
};

// These run from k = 2 down. That phase leaves the gradient of h' in the scratch tensor.
template <int k>
struct LayerBackward : Phase<float, true, 1, 1, 1, k == 2> {
    static constexpr int kScratch = 1;

    Gates<const float, 3> activated;
    Units<const float> d_y;
    Gates<float, 3> d_gates;
    Scratch<float, kScratch> scratch;

    explicit LayerBackward(const Call& call)
        : LayerBackward::Phase(call,
                               Matrix<float>::of(call, "weight_hh", 3, (k + 1) % 3).transposed(1),
                               k == 2 ? kOnlyHGradient : std::array{StatePorts{"d_h0", "d_h0"}}),
          activated(call, "activated"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates"),
          scratch(this, call) {}

    template <class L>
    struct Fetched {
        Values<LoadedBy<L, float>, 3> activated;
        LoadedBy<L, float> incoming;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto position) const {
        return {activated.load<3>(lanes, position),
                k == 2 ? d_y.load_or_zero(lanes, position) : lanes.load(scratch.at(position))};
    }

    template <class R>
    struct Result {
        R d_gate, d_h;
    };

    template <class R>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const auto& in, const Values<R, 1>& products,
                                 Values<R, 1>& states, Values<R, 1>& exchanged) const {
        const R a = in.activated[k];
        R d_a;
        if constexpr (k == 2) {
            d_a = states[0] + R(in.incoming);
            states[0] = 0;
        } else {
            d_a = products[0] + R(in.incoming) * R(in.activated[1 - k]);
        }
        exchanged[0] = d_a * (1 - a * a);
        return {exchanged[0], d_a};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        lanes.store(d_gates.at(position, k), result.d_gate);
        if constexpr (k == 2) lanes.store(scratch.at(position), result.d_h);
    }
};

}  // namespace trtrnn
