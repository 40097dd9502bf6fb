// ForgetMult, as a column cell: h' = f x + (1 - f) h.
#pragma once

#include "cells/columns.h"

namespace trtrnn {

template <class R>
TRTRNN_INLINE Leaky<R> forget_mult(R x, R f) {
    return {f, f * x};
}

// One step of the gradient, which is ForgetMult run the other way.
template <class R>
struct ForgetMultGradient {
    Leaky<R> drive;
    R direct;  // what the step's own output adds to the gradient of h'
    R gap;     // x - h

    static TRTRNN_INLINE ForgetMultGradient of(R x, R f, R h, R direct) {
        return {{f, direct - f * direct}, direct, x - h};
    }
    // `later` is the gradient of h' from the steps after this one.
    TRTRNN_INLINE R d_x(R later) const { return drive.leak * (later + direct); }
    TRTRNN_INLINE R d_f(R later) const { return gap * (later + direct); }
};

// What ForgetMult and QRNN share in either direction: a compensated number, from `first` to `last`.
template <class T>
struct LeakyColumns : Columns {
    using Scalar = State<T>;
    static constexpr bool kLinear = true, kPackable = true;

    Rows<const Scalar> first;
    Rows<Scalar> last;
    Sequence<Scalar> entering;  // the state before each step; absent in inference

    LeakyColumns(const Call& call, Name from, Name to, bool against_time)
        : Columns(call, against_time ? Name("entering") : Name("h"), against_time),
          first(call, from),
          last(call, to),
          entering(call, "entering") {}

    template <class L>
    TRTRNN_INLINE Compensated<typename L::Real> initial(L lanes, auto site) const {
        return {first.load_or(lanes, site, 0), 0};
    }

    template <class L, class R>
    TRTRNN_INLINE void finish(L lanes, auto site, Compensated<R> carried) const {
        lanes.store(last.at(site), carried.value);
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
        Leaky<R> drive;
    };

    template <class L>
    TRTRNN_INLINE NoConstants<typename L::Real> constants(L, auto) const {
        return {};
    }

    template <class L>
    TRTRNN_INLINE Fetched<LoadedBy<L, T>> fetch(L lanes, auto site, int64_t t) const {
        return {lanes.load(x.at(t, site)), lanes.load(f.at(t, site))};
    }

    template <class R, class Loaded>
    TRTRNN_INLINE Step<R> prepare(NoConstants<R>, const Fetched<Loaded>& in) const {
        return {forget_mult<R>(in.x, in.f)};
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto site, int64_t t, NoConstants<R>, const Step<R>&, R before,
                            R after, Sums<R, 0>&) const {
        lanes.store(h.at(t, site), after);
        this->entering.store_if_present(lanes, t, site, before);
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, auto site, int64_t t) const {
        lanes.store(h.at(t, site), 0);
        this->entering.store_if_present(lanes, t, site, 0);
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
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto site, int64_t t) const {
        return {lanes.load(x.at(t, site)), lanes.load(f.at(t, site)),
                d_h.load_or_zero(lanes, t, site), lanes.load(this->entering.at(t, site))};
    }

    template <class R, class L>
    TRTRNN_INLINE ForgetMultGradient<R> prepare(NoConstants<R>, const Fetched<L>& in) const {
        return ForgetMultGradient<R>::of(in.x, in.f, in.h, in.d_h);
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto site, int64_t t, NoConstants<R>,
                            const ForgetMultGradient<R>& step, R later, R, Sums<R, 0>&) const {
        lanes.store(d_x.at(t, site), step.d_x(later));
        lanes.store(d_f.at(t, site), step.d_f(later));
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, auto site, int64_t t) const {
        lanes.store(d_x.at(t, site), 0);
        lanes.store(d_f.at(t, site), 0);
    }
};

}  // namespace trtrnn
