// The Simple Recurrent Unit, as a column cell:
//
//   f = sigmoid(u1 + v_f c + b_f)        r = sigmoid(u2 + v_r c + b_r)
//   c' = f c + (1 - f) u0                h = s + m r (g(c') - s)
#pragma once

#include "cells/columns.h"

namespace trtrnn {

enum class SruSkip { none, input, projected };

constexpr int kSruSums = 4;  // the gradients of v_f, v_r, b_f and b_r

template <class R>
struct SruConstants {
    R v_forget, v_reset, b_forget, b_reset, mask, scale;
};

// A gate as a function of the state, with the sigmoid's scale folded in.
template <class R>
struct SruGate {
    R weight, offset;

    static TRTRNN_INLINE SruGate of(R v, R input) {
        return {R(kSigmoidScale) * v, R(kSigmoidScale) * input};
    }
    TRTRNN_INLINE R operator()(R c) const { return base2_sigmoid(weight * c + offset); }
};

template <class R>
struct SruDrive {
    R candidate;
    SruGate<R> forget;

    TRTRNN_INLINE R blend(R f, R c) const { return candidate + f * (c - candidate); }
    TRTRNN_INLINE R apply(R c) const { return blend(forget(c), c); }
};

template <class R>
struct SruStep {
    SruDrive<R> drive;
    SruGate<R> reset;
    R skip, v_forget, v_reset;
};

template <class Loaded>
struct SruFetched {
    Loaded u[3], skip, v[2];
};

// What the forward and the backward pass both read.
template <class T, bool kPerStepV>
struct SruInputs : Columns {
    using Scalar = State<T>;

    Activation activation;
    SruSkip skip_form;
    Sequence<const T> u, skip, v_step;
    const Scalar *v, *bias, *scale;
    Rows<const Scalar> mask;

    SruInputs(const Call& call, bool against_time)
        : Columns(call, against_time ? Name("entering") : Name("h"), against_time),
          activation(Activation(call.attribute("activation"))),
          skip_form(SruSkip(call.attribute("skip"))),
          u(call, "u", skip_form == SruSkip::projected ? 4 : 3),
          // The skip term is this tensor's last plane. Without one, u is loaded and ignored.
          skip(skip_form == SruSkip::input ? Sequence<const T>(call, "x") : u),
          v_step(call, "v_step", 2),
          v(call.data<Scalar>("v")),
          bias(call.data<Scalar>("bias")),
          scale(skip_form == SruSkip::input ? call.data<Scalar>("scale") : nullptr),
          mask(call, "dropout_mask") {}

    TRTRNN_INLINE bool is_plain() const {
        return activation == Activation::identity && Columns::is_plain();
    }

    template <class L>
    TRTRNN_INLINE SruConstants<typename L::Real> constants(L lanes, auto site) const {
        const int64_t forget = site.column, reset = width + site.column;
        return {lanes.load(v + forget),   lanes.load(v + reset),        lanes.load(bias + forget),
                lanes.load(bias + reset), mask.load_or(lanes, site, 1), scale ? *scale : 1};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto site, int64_t t) const {
        SruFetched<LoadedBy<L, T>> in{};
        lanes.unzip(u.at(t, site), u.planes, in.u);
        in.skip = lanes.load_last(skip.at(t, site), skip.planes);
        if constexpr (kPerStepV) lanes.unzip(v_step.at(t, site), 2, in.v);
        return in;
    }

    template <class R, class Loaded>
    TRTRNN_INLINE SruStep<R> prepare(const SruConstants<R>& k, const SruFetched<Loaded>& in) const {
        const R v_forget = kPerStepV ? k.v_forget + R(in.v[0]) : k.v_forget;
        const R v_reset = kPerStepV ? k.v_reset + R(in.v[1]) : k.v_reset;
        return {{in.u[0], SruGate<R>::of(v_forget, R(in.u[1]) + k.b_forget)},
                SruGate<R>::of(v_reset, R(in.u[2]) + k.b_reset),
                skip_form == SruSkip::none ? R(0) : k.scale * R(in.skip),
                v_forget,
                v_reset};
    }
};

template <class T, bool kPerStepV>
struct SruForward : SruInputs<T, kPerStepV> {
    using Scalar = State<T>;

    Rows<const Scalar> c0;
    Sequence<T> h;
    Rows<Scalar> c;
    Sequence<Scalar> entering;  // absent in inference

    explicit SruForward(const Call& call)
        : SruInputs<T, kPerStepV>(call, false),
          c0(call, "c0"),
          h(call, "h"),
          c(call, "c"),
          entering(call, "entering") {}

    template <class L>
    TRTRNN_INLINE auto initial(L lanes, auto site) const {
        return c0.load_or(lanes, site, 0);
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto site, int64_t t, const SruConstants<R>& k,
                            const SruStep<R>& step, R before, R after, Sums<R, 0>&) const {
        const R squashed = activate(this->activation, after);
        lanes.store(h.at(t, site),
                    step.skip + k.mask * step.reset(before) * (squashed - step.skip));
        entering.store_if_present(lanes, t, site, before);
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, auto site, int64_t t) const {
        lanes.store(h.at(t, site), 0);
        entering.store_if_present(lanes, t, site, 0);
    }

    template <class L, class R>
    TRTRNN_INLINE void finish(L lanes, auto site, R state) const {
        lanes.store(c.at(site), state);
    }
};

// Carries the gradient of the state, in which the recurrence is linear once the states are known.
template <class T, bool kPerStepV>
struct SruBackward : SruInputs<T, kPerStepV> {
    using Inputs = SruInputs<T, kPerStepV>;
    using Scalar = State<T>;
    static constexpr bool kLinear = true;
    static constexpr int kSums = kSruSums;

    Sequence<const Scalar> entering;
    Sequence<const T> d_h;
    Rows<const Scalar> d_c;
    Sequence<T> d_u, d_x, d_v_step;
    Scalar *d_v, *d_bias;
    Rows<Scalar> d_c0;

    explicit SruBackward(const Call& call)
        : Inputs(call, true),
          entering(call, "entering"),
          d_h(call, "d_h"),
          d_c(call, "d_c"),
          d_u(call, "d_u", this->u.planes),
          d_x(call, "d_x"),
          d_v_step(call, "d_v_step", 2),
          d_v(call.data<Scalar>("d_v")),
          d_bias(call.data<Scalar>("d_bias")),
          d_c0(call, "d_c0") {}

    template <class L>
    struct Fetched {
        SruFetched<LoadedBy<L, T>> inputs;
        LoadedBy<L, Scalar> c;
        LoadedBy<L, T> d_h;
    };

    template <class R>
    struct Step {
        Affine<R> drive;
        R c, d_reset, d_skip;
        R through_h;                // what this step's output adds to the gradient of c'
        R to_candidate, to_forget;  // the derivatives of c' by u0 and u1
    };

    template <class L>
    TRTRNN_INLINE auto initial(L lanes, auto site) const {
        return d_c.load_or(lanes, site, 0);
    }

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto site, int64_t t) const {
        return {Inputs::fetch(lanes, site, t), lanes.load(entering.at(t, site)),
                d_h.load_or_zero(lanes, t, site)};
    }

    template <class R, class L>
    TRTRNN_INLINE Step<R> prepare(const SruConstants<R>& k, const Fetched<L>& in) const {
        const SruStep<R> step = Inputs::prepare(k, in.inputs);
        const R c = in.c, dh = in.d_h;
        const R f = step.drive.forget(c), r = step.reset(c);
        const R squashed = activate(this->activation, step.drive.blend(f, c));
        const R d_squashed = dh * k.mask * r;
        const R d_reset = d_squashed * (squashed - step.skip) * (1 - r);
        const R through_h = d_squashed * slope(this->activation, squashed);
        const R to_forget = (c - step.drive.candidate) * f * (1 - f);
        const R gain = f + to_forget * step.v_forget;
        return {.drive = {gain, gain * through_h + d_reset * step.v_reset},
                .c = c,
                .d_reset = d_reset,
                .d_skip = k.scale * (dh - d_squashed),
                .through_h = through_h,
                .to_candidate = 1 - f,
                .to_forget = to_forget};
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto site, int64_t t, const SruConstants<R>&,
                            const Step<R>& step, R before, R, Sums<R, kSums>& sums) const {
        const R d_state = before + step.through_h, d_forget = d_state * step.to_forget;
        const R d_vs[2] = {d_forget * step.c, step.d_reset * step.c};
        store(lanes, site, t, {d_state * step.to_candidate, d_forget, step.d_reset, step.d_skip},
              d_vs);
        sums.add({d_vs[0], d_vs[1], d_forget, step.d_reset});
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, auto site, int64_t t) const {
        store(lanes, site, t, {0, 0, 0, 0}, {0, 0});
    }

    template <class L, class R>
    TRTRNN_INLINE void finish(L lanes, auto site, R gradient) const {
        lanes.store(d_c0.at(site), gradient);
    }

    TRTRNN_INLINE Scalar* total(int k, int64_t column) const {
        return (k < 2 ? d_v : d_bias) + k % 2 * this->width + column;
    }

private:
    template <class L>
    TRTRNN_INLINE void store(L lanes, auto site, int64_t t, const typename L::Real (&d_us)[4],
                             const typename L::Real (&d_vs)[2]) const {
        lanes.zip(d_u.at(t, site), d_u.planes, d_us);
        d_x.store_if_present(lanes, t, site, d_us[3]);
        if constexpr (kPerStepV) lanes.zip(d_v_step.at(t, site), 2, d_vs);
    }
};

template <template <class, bool> class Cell>
struct SruKernel {
    template <class Schedule>
    static void with_cell(const Call& call, Schedule&& schedule) {
        with_type(call.dtype(), [&]<class T>(T) {
            if (call.attribute("per_step_v")) return schedule(Cell<T, true>(call));
            schedule(Cell<T, false>(call));
        });
    }
};

struct SruForwardKernel : SruKernel<SruForward> {};
struct SruBackwardKernel : SruKernel<SruBackward> {};

}  // namespace trtrnn
