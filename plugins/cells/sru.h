// The Simple Recurrent Unit is a column cell. A step computes
//
//   f = sigmoid(u1 + v_f c + b_f)        r = sigmoid(u2 + v_r c + b_r)
//   c' = f c + (1 - f) u0                h = s + m r (g(c') - s)
//
// where s is the skip connection, m the dropout mask and g the activation.
#pragma once

#include "cells/columns.h"

namespace trtrnn {

enum class SruSkip { none, input, projected };

template <class R>
struct SruConstants {
    R v_forget, v_reset, b_forget, b_reset, mask, scale;
};

// This computes a gate from the state. The sigmoid's scale is folded into its operands beforehand,
// which shortens the serial path from one step to the next.
template <class R>
struct SruGate {
    R weight, offset;

    static TRTRNN_INLINE SruGate of(R v, R input) {
        return {R(kSigmoidScale) * v, R(kSigmoidScale) * input};
    }
    TRTRNN_INLINE R operator()(R c) const { return base2_sigmoid(weight * c + offset); }
};

template <class R>
struct SruTransition {
    R candidate;
    SruGate<R> forget;

    TRTRNN_INLINE R blend(R f, R c) const { return candidate + f * (c - candidate); }
    TRTRNN_INLINE R apply(R c) const { return blend(forget(c), c); }
};

template <class R>
struct SruStep {
    SruTransition<R> transition;
    SruGate<R> reset;
    R skip, v_forget, v_reset;
};

template <class Loaded>
struct SruFetched {
    Loaded u[3], skip, v[2];
};

// This base loads what both the forward and the backward pass read.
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

    TRTRNN_INLINE bool is_common_case() const {
        return activation == Activation::identity && Columns::is_common_case();
    }

    template <class L>
    TRTRNN_INLINE SruConstants<typename L::Real> constants(L lanes, auto coord) const {
        const int64_t forget = coord.column, reset = width + coord.column;
        return {lanes.load(v + forget),   lanes.load(v + reset),         lanes.load(bias + forget),
                lanes.load(bias + reset), mask.load_or(lanes, coord, 1), scale ? *scale : 1};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto coord, int64_t t) const {
        SruFetched<LoadedBy<L, T>> in{};
        lanes.unzip(u.at(t, coord), u.planes, in.u);
        in.skip = lanes.load_last(skip.at(t, coord), skip.planes);
        if constexpr (kPerStepV) lanes.unzip(v_step.at(t, coord), 2, in.v);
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

    // Returns h, given the states before and after the step.
    template <class R>
    TRTRNN_INLINE R output(const SruConstants<R>& k, const SruStep<R>& step, R before,
                           R after) const {
        const R activated_c = activate(activation, after);
        return step.skip + k.mask * step.reset(before) * (activated_c - step.skip);
    }
};

template <class T, bool kPerStepV>
struct SruForward : SruInputs<T, kPerStepV> {
    using Scalar = State<T>;

    Rows<const Scalar> c0;
    Sequence<T> h;
    Rows<Scalar> c;
    // Training keeps the state before each step here. In inference it is absent.
    Sequence<Scalar> entering;

    explicit SruForward(const Call& call)
        : SruInputs<T, kPerStepV>(call, false),
          c0(call, "c0"),
          h(call, "h"),
          c(call, "c"),
          entering(call, "entering") {}

    template <class L>
    TRTRNN_INLINE auto initial_state(L lanes, auto coord) const {
        return c0.load_or(lanes, coord, 0);
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, const SruConstants<R>& k,
                             const SruStep<R>& step, R before, R after, GradientSums<R, 0>&) const {
        lanes.store(h.at(t, coord), this->output(k, step, before, after));
        entering.store_if_present(lanes, t, coord, before);
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        lanes.store(h.at(t, coord), 0);
        entering.store_if_present(lanes, t, coord, 0);
    }

    template <class L, class R>
    TRTRNN_INLINE void store_final_state(L lanes, auto coord, R state) const {
        lanes.store(c.at(coord), state);
    }
};

// The state of the backward pass is the gradient of c. With c itself known from the forward pass,
// that recurrence is linear.
template <class T, bool kPerStepV>
struct SruBackward : SruInputs<T, kPerStepV> {
    using Inputs = SruInputs<T, kPerStepV>;
    using Scalar = State<T>;
    static constexpr bool kLinear = true;
    // The parameters are v_f, v_r, b_f and b_r, in that order.
    static constexpr int kParameterGradients = 4;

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
        Affine<R> transition;
        R c, d_reset, d_skip;
        // This step's output adds this to the gradient of c'.
        R through_h;
        // These are the derivatives of c' by u0 and by u1.
        R to_candidate, to_forget;
    };

    template <class L>
    TRTRNN_INLINE auto initial_state(L lanes, auto coord) const {
        return d_c.load_or(lanes, coord, 0);
    }

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto coord, int64_t t) const {
        return {Inputs::fetch(lanes, coord, t), lanes.load(entering.at(t, coord)),
                d_h.load_or_zero(lanes, t, coord)};
    }

    template <class R, class L>
    TRTRNN_INLINE Step<R> prepare(const SruConstants<R>& k, const Fetched<L>& in) const {
        const SruStep<R> step = Inputs::prepare(k, in.inputs);
        const R c = in.c, dh = in.d_h;
        const R f = step.transition.forget(c), r = step.reset(c);
        const R activated_c = activate(this->activation, step.transition.blend(f, c));
        const R d_activated_c = dh * k.mask * r;
        const R d_reset = d_activated_c * (activated_c - step.skip) * (1 - r);
        const R through_h = d_activated_c * slope(this->activation, activated_c);
        const R to_forget = (c - step.transition.candidate) * f * (1 - f);
        const R gain = f + to_forget * step.v_forget;
        return {.transition = {gain, gain * through_h + d_reset * step.v_reset},
                .c = c,
                .d_reset = d_reset,
                .d_skip = k.scale * (dh - d_activated_c),
                .through_h = through_h,
                .to_candidate = 1 - f,
                .to_forget = to_forget};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, const SruConstants<R>&,
                             const Step<R>& step, R before, R,
                             GradientSums<R, kParameterGradients>& sums) const {
        const R d_state = before + step.through_h, d_forget = d_state * step.to_forget;
        const R d_vs[2] = {d_forget * step.c, step.d_reset * step.c};
        store_gradients(lanes, coord, t,
                        {d_state * step.to_candidate, d_forget, step.d_reset, step.d_skip}, d_vs);
        sums.add({d_vs[0], d_vs[1], d_forget, step.d_reset});
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        store_gradients(lanes, coord, t, {0, 0, 0, 0}, {0, 0});
    }

    template <class L, class R>
    TRTRNN_INLINE void store_final_state(L lanes, auto coord, R gradient) const {
        lanes.store(d_c0.at(coord), gradient);
    }

    TRTRNN_INLINE Scalar* parameter_gradient(int k, int64_t column) const {
        return (k < 2 ? d_v : d_bias) + k % 2 * this->width + column;
    }

private:
    template <class L>
    TRTRNN_INLINE void store_gradients(L lanes, auto coord, int64_t t,
                                       const typename L::Real (&d_us)[4],
                                       const typename L::Real (&d_vs)[2]) const {
        lanes.zip(d_u.at(t, coord), d_u.planes, d_us);
        d_x.store_if_present(lanes, t, coord, d_us[3]);
        if constexpr (kPerStepV) lanes.zip(d_v_step.at(t, coord), 2, d_vs);
    }
};

template <template <class, bool> class Cell>
struct SruKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        with_type(plan.dtype(), [&]<class T>(T) {
            if (plan.attribute("per_step_v")) return visit(CellType<Cell<T, true>>{});
            visit(CellType<Cell<T, false>>{});
        });
    }
};

struct SruForwardKernel : SruKernel<SruForward> {};
struct SruBackwardKernel : SruKernel<SruBackward> {};

}  // namespace trtrnn
