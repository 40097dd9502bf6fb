// The pooling of a quasi-recurrent network is a column cell. With [z, f, o] = gates + bias, a step
// computes
//
//   c' = ForgetMult(tanh(z), forget_scale * sigmoid(f))        h = sigmoid(o) c', or c' without o
#pragma once

#include "cells/forget_mult.h"

namespace trtrnn {

constexpr int kQrnnGates = 3;

template <class R>
struct QrnnGates {
    R z, f, o;
};

// This base loads what both the forward and the backward pass read.
template <class T>
struct QrnnInputs : LeakyColumns<T> {
    using Scalar = State<T>;

    bool output_gate;
    Sequence<const T> gates;
    const Scalar* bias;
    Sequence<const Scalar> forget_scale;

    QrnnInputs(const Call& call, Name from, Name to, bool against_time)
        : LeakyColumns<T>(call, from, to, against_time),
          output_gate(call.attribute("output_gate")),
          gates(call, "gates"),
          bias(call.data<Scalar>("bias")),
          forget_scale(call, "forget_scale") {}

    // Returns the distance from a column's index to that of its gate k. The gates are laid out as
    // (direction, gate, unit).
    TRTRNN_INLINE int64_t shift(int direction, int k) const {
        return (direction * (output_gate ? 2 : 1) + k) * this->hidden;
    }

    // Without an output gate, f is loaded in its place and ignored.
    template <class L, class Element>
    TRTRNN_INLINE QrnnGates<LoadedBy<L, Element>> load_gates(L lanes, auto coord,
                                                             const Element* at) const {
        return {lanes.load(at + shift(coord.direction, 0)),
                lanes.load(at + shift(coord.direction, 1)),
                lanes.load(at + shift(coord.direction, output_gate ? 2 : 1))};
    }

    template <class L>
    struct Fetched {
        QrnnGates<LoadedBy<L, T>> gates;
        LoadedBy<L, Scalar> scale;
    };

    template <class L>
    TRTRNN_INLINE QrnnGates<typename L::Real> constants(L lanes, auto coord) const {
        const auto [z, f, o] = load_gates(lanes, coord, bias + coord.column);
        return {z, f, o};
    }

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto coord, int64_t t) const {
        return {load_gates(lanes, coord, gates.at(t, coord)),
                forget_scale.load_or_zero(lanes, t, coord)};
    }

    template <class R, class L>
    TRTRNN_INLINE QrnnGates<R> activated(const QrnnGates<R>& biases, const Fetched<L>& in) const {
        return {tanh(R(in.gates.z) + biases.z), sigmoid(R(in.gates.f) + biases.f),
                output_gate ? sigmoid(R(in.gates.o) + biases.o) : R(1)};
    }

    template <class R, class L>
    TRTRNN_INLINE R scaled(R f, const Fetched<L>& in) const {
        return forget_scale.data ? f * R(in.scale) : f;
    }
};

template <class T>
struct QrnnForward : QrnnInputs<T> {
    Sequence<T> h;

    explicit QrnnForward(const Call& call) : QrnnInputs<T>(call, "c0", "c", false), h(call, "h") {}

    template <class R>
    struct Step {
        Leaky<R> transition;
        R o;
    };

    template <class R, class Fetched>
    TRTRNN_INLINE Step<R> prepare(const QrnnGates<R>& biases, const Fetched& in) const {
        const auto [z, f, o] = this->activated(biases, in);
        return {forget_mult(z, this->scaled(f, in)), o};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, const QrnnGates<R>&,
                             const Step<R>& step, R before, R after, GradientSums<R, 0>&) const {
        lanes.store(h.at(t, coord), step.o * after);
        this->entering.store_if_present(lanes, t, coord, before);
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        lanes.store(h.at(t, coord), 0);
        this->entering.store_if_present(lanes, t, coord, 0);
    }
};

template <class T>
struct QrnnBackward : QrnnInputs<T> {
    using Inputs = QrnnInputs<T>;
    using Scalar = State<T>;
    // The only parameter is the bias, which has a value for each gate.
    static constexpr int kParameterGradients = kQrnnGates;

    Sequence<const T> d_h;
    Sequence<T> d_gates;
    Scalar* d_bias;

    explicit QrnnBackward(const Call& call)
        : Inputs(call, "d_c", "d_c0", true),
          d_h(call, "d_h"),
          d_gates(call, "d_gates"),
          d_bias(call.data<Scalar>("d_bias")) {}

    template <class L>
    struct Fetched {
        typename Inputs::template Fetched<L> inputs;
        LoadedBy<L, T> d_h;
        LoadedBy<L, Scalar> c;
    };

    template <class R>
    struct Step : ForgetMultGradient<R> {
        R z_slope, f_slope, d_o;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto coord, int64_t t) const {
        return {Inputs::fetch(lanes, coord, t), d_h.load_or_zero(lanes, t, coord),
                lanes.load(this->entering.at(t, coord))};
    }

    template <class R, class L>
    TRTRNN_INLINE Step<R> prepare(const QrnnGates<R>& biases, const Fetched<L>& in) const {
        const auto [z, f, o] = this->activated(biases, in.inputs);
        const R leak = this->scaled(f, in.inputs), c = in.c, direct = R(in.d_h) * o;
        return {ForgetMultGradient<R>::of(z, leak, c, direct), 1 - z * z, leak * (1 - f),
                direct * (1 - o) * (c + leak * (z - c))};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, const QrnnGates<R>&,
                             const Step<R>& step, R later, R,
                             GradientSums<R, kParameterGradients>& sums) const {
        const R terms[kParameterGradients] = {step.d_x(later) * step.z_slope,
                                              step.d_f(later) * step.f_slope, step.d_o};
        store_gradients(lanes, coord, t, terms);
        sums.add(terms);
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        store_gradients(lanes, coord, t, {0, 0, 0});
    }

    TRTRNN_INLINE Scalar* parameter_gradient(int k, int64_t column) const {
        if (k == 2 && !this->output_gate) return nullptr;
        return d_bias + column + this->shift(column >= this->hidden, k);
    }

private:
    template <class L>
    TRTRNN_INLINE void store_gradients(L lanes, auto coord, int64_t t,
                                       const typename L::Real (&values)[kQrnnGates]) const {
        TRTRNN_UNROLL
        for (int k = 0; k < kQrnnGates; ++k)
            if (k < 2 || this->output_gate)
                lanes.store(d_gates.at(t, coord) + this->shift(coord.direction, k), values[k]);
    }
};

struct QrnnForwardKernel : KernelFor<QrnnForward> {};
struct QrnnBackwardKernel : KernelFor<QrnnBackward> {};

}  // namespace trtrnn
