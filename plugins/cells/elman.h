// The Elman network is the dense cell h' = activation(gates + biases + weight_hh h).
#pragma once

#include "cells/dense.h"

namespace trtrnn {

template <class T>
struct ElmanForward : Phase<T, false, 1, 1, 1> {
    Activation activation;
    Units<const T> gates;
    Biases<State<T>> biases;
    Outputs<T> outputs;

    explicit ElmanForward(const Call& call)
        : ElmanForward::Phase(call, Matrix<T>::of(call, "weight_hh", 1), kOnlyH),
          activation(Activation(call.attribute("activation"))),
          gates(call, "gates"),
          biases(call, 1),
          outputs(call) {}

    template <class L>
    TRTRNN_INLINE auto constants(L lanes, auto coord) const {
        return biases.load_sum(lanes, coord, 0);
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return lanes.load(gates.at(position));
    }

    template <class R>
    using Result = HiddenUpdate<R>;

    template <class R, class Fetched>
    TRTRNN_INLINE Result<R> step(R bias, Fetched in, const Values<R, 1>& products,
                                 Values<R, 1>& states, Values<R, 1>&) const {
        return update_h(states[0], activate(activation, R(in) + bias + products[0]));
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, Result<R> h) const {
        outputs.store(lanes, position, h);
    }
};

template <class T>
struct ElmanBackward : Phase<T, true, 1, 1, 1> {
    Activation activation;
    Units<const T> y, d_y;
    Units<T> d_gates;

    explicit ElmanBackward(const Call& call)
        : ElmanBackward::Phase(call, Matrix<T>::of(call, "weight_hh", 1).transposed(1),
                               kOnlyHGradient),
          activation(Activation(call.attribute("activation"))),
          y(call, "y"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates") {}

    template <class L>
    TRTRNN_INLINE Values<LoadedBy<L, T>, 2> fetch(L lanes, auto position) const {
        return {lanes.load(y.at(position)), d_y.load_or_zero(lanes, position)};
    }

    template <class R>
    using Result = R;

    template <class R, class Fetched>
    TRTRNN_INLINE R step(NoConstants<R>, const Fetched& in, const Values<R, 1>&,
                         Values<R, 1>& states, Values<R, 1>& exchanged) const {
        exchanged[0] = (states[0] + R(in[1])) * slope(activation, R(in[0]));
        states[0] = 0;
        return exchanged[0];
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, R gradient) const {
        lanes.store(d_gates.at(position), gradient);
    }
};

template <class T>
using ElmanForwardCell = Phases<ElmanForward<T>>;
template <class T>
using ElmanBackwardCell = Phases<ElmanBackward<T>>;

struct ElmanForwardKernel : KernelFor<ElmanForwardCell> {};
struct ElmanBackwardKernel : KernelFor<ElmanBackwardCell> {};

}  // namespace trtrnn
