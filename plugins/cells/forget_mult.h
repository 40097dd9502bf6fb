// ForgetMult is the column cell h' = f x + (1 - f) h.
#pragma once

#include "cells/columns.h"

namespace trtrnn {

template <class R>
TRTRNN_INLINE Leaky<R> forget_mult(R x, R f) {
    return {f, f * x};
}

// This is one step of the backward pass, which is itself a ForgetMult that runs against time.
template <class R>
struct ForgetMultGradient {
    Leaky<R> transition;
    // The step's own output adds this to the gradient of h'.
    R direct;
    R x_minus_h;

    static TRTRNN_INLINE ForgetMultGradient of(R x, R f, R h, R direct) {
        return {{f, direct - f * direct}, direct, x - h};
    }
    // `later` is the gradient of h' from the steps after this one.
    TRTRNN_INLINE R d_x(R later) const { return transition.leak * (later + direct); }
    TRTRNN_INLINE R d_f(R later) const { return x_minus_h * (later + direct); }
};

// ForgetMult and QRNN share this base in both passes. Their state is a compensated number, which
// starts from `first` and ends in `last`.
template <class T>
struct LeakyColumns : Columns {
    using Scalar = State<T>;
    static constexpr bool kLinear = true, kPackable = true;

    Rows<const Scalar> first;
    Rows<Scalar> last;
    // Training keeps the state before each step here. In inference it is absent.
    Sequence<Scalar> entering;

    LeakyColumns(const Call& call, Name from, Name to, bool against_time)
        : Columns(call, against_time ? Name("entering") : Name("h"), against_time),
          first(call, from),
          last(call, to),
          entering(call, "entering") {}

    template <class L>
    TRTRNN_INLINE Compensated<typename L::Real> initial_state(L lanes, auto coord) const {
        return {first.load_or(lanes, coord, 0), 0};
    }

    template <class L, class R>
    TRTRNN_INLINE void store_final_state(L lanes, auto coord, Compensated<R> state) const {
        lanes.store(last.at(coord), state.value);
    }
};

template <class T>
struct ForgetMultForward : LeakyColumns<T> {
    static constexpr bool kMemoryBound = true;

    Sequence<const T> x, f;
    Sequence<T> h;

    explicit ForgetMultForward(const Call& call)
        : LeakyColumns<T>(call, "h0", "state", false), x(call, "x"), f(call, "f"), h(call, "h") {}

    template <class Loaded>
    struct Fetched {
        Loaded x, f;
    };

    template <class R>
    struct Step {
        Leaky<R> transition;
    };

    template <class L>
    TRTRNN_INLINE NoConstants<typename L::Real> constants(L, auto) const {
        return {};
    }

    template <class L>
    TRTRNN_INLINE Fetched<LoadedBy<L, T>> fetch(L lanes, auto coord, int64_t t) const {
        return {lanes.load(x.at(t, coord)), lanes.load(f.at(t, coord))};
    }

    template <class R, class Loaded>
    TRTRNN_INLINE Step<R> prepare(NoConstants<R>, const Fetched<Loaded>& in) const {
        return {forget_mult<R>(in.x, in.f)};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, NoConstants<R>, const Step<R>&,
                             R before, R after, GradientSums<R, 0>&) const {
        lanes.store(h.at(t, coord), after);
        this->entering.store_if_present(lanes, t, coord, before);
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        lanes.store(h.at(t, coord), 0);
        this->entering.store_if_present(lanes, t, coord, 0);
    }
};

template <class T>
struct ForgetMultBackward : LeakyColumns<T> {
    static constexpr bool kMemoryBound = true;

    Sequence<const T> x, f, d_h;
    Sequence<T> d_x, d_f;

    explicit ForgetMultBackward(const Call& call)
        : LeakyColumns<T>(call, "d_state", "d_h0", true),
          x(call, "x"),
          f(call, "f"),
          d_h(call, "d_h"),
          d_x(call, "d_x"),
          d_f(call, "d_f") {}

    template <class L>
    struct Fetched {
        LoadedBy<L, T> x, f, d_h;
        LoadedBy<L, State<T>> h;
    };

    template <class L>
    TRTRNN_INLINE NoConstants<typename L::Real> constants(L, auto) const {
        return {};
    }

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto coord, int64_t t) const {
        return {lanes.load(x.at(t, coord)), lanes.load(f.at(t, coord)),
                d_h.load_or_zero(lanes, t, coord), lanes.load(this->entering.at(t, coord))};
    }

    template <class R, class L>
    TRTRNN_INLINE ForgetMultGradient<R> prepare(NoConstants<R>, const Fetched<L>& in) const {
        return ForgetMultGradient<R>::of(in.x, in.f, in.h, in.d_h);
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, NoConstants<R>,
                             const ForgetMultGradient<R>& step, R later, R,
                             GradientSums<R, 0>&) const {
        lanes.store(d_x.at(t, coord), step.d_x(later));
        lanes.store(d_f.at(t, coord), step.d_f(later));
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        lanes.store(d_x.at(t, coord), 0);
        lanes.store(d_f.at(t, coord), 0);
    }
};

struct ForgetMultForwardKernel : KernelFor<ForgetMultForward> {};
struct ForgetMultBackwardKernel : KernelFor<ForgetMultBackward> {};

}  // namespace trtrnn
