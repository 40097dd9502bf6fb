// IndRNN is the column cell h' = tanh(x + v h + bias). Here its backward pass clips the gradient at
// every step. So unlike the library's backward passes it is not linear, yet has parameter
// gradients.
#pragma once

#include "cells/columns.h"

namespace trtrnn {

// Both passes take one (batch, width) tensor to another, and load the two parameters.
struct IndRnnColumns : Columns {
    using Scalar = float;

    const float *v, *bias;
    Rows<const float> first;
    Rows<float> last;

    IndRnnColumns(const Call& call, Name from, Name to, bool against_time)
        : Columns(call, "h", against_time),
          v(call.data<float>("v")),
          bias(call.data<float>("bias")),
          first(call, from),
          last(call, to) {}

    template <class R>
    struct Constants {
        R v, bias;
    };

    template <class L>
    TRTRNN_INLINE Constants<typename L::Real> constants(L lanes, auto coord) const {
        return {lanes.load(v + coord.column), lanes.load(bias + coord.column)};
    }

    template <class L>
    TRTRNN_INLINE typename L::Real initial_state(L lanes, auto coord) const {
        return first.load_or(lanes, coord, 0);
    }

    template <class L>
    TRTRNN_INLINE void store_final_state(L lanes, auto coord, typename L::Real state) const {
        lanes.store(last.at(coord), state);
    }
};

struct IndRnnForward : IndRnnColumns {
    Sequence<const float> x;
    Sequence<float> h, entering;

    explicit IndRnnForward(const Call& call)
        : IndRnnColumns(call, "c0", "c", false),
          x(call, "x"),
          h(call, "h"),
          entering(call, "entering") {}

    template <class R>
    struct Transition {
        R v, input;
        TRTRNN_INLINE R apply(R state) const { return tanh(v * state + input); }
    };

    template <class R>
    struct Step {
        Transition<R> transition;
    };

    template <class L>
    TRTRNN_INLINE LoadedBy<L, float> fetch(L lanes, auto coord, int64_t t) const {
        return lanes.load(x.at(t, coord));
    }

    template <class R>
    TRTRNN_INLINE Step<R> prepare(const Constants<R>& k, const auto& in) const {
        return {{k.v, R(in) + k.bias}};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, const Constants<R>&, const Step<R>&,
                             R before, R after, GradientSums<R, 0>&) const {
        lanes.store(h.at(t, coord), after);
        entering.store_if_present(lanes, t, coord, before);
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        lanes.store(h.at(t, coord), 0);
        entering.store_if_present(lanes, t, coord, 0);
    }
};

struct IndRnnBackward : IndRnnColumns {
    static constexpr int kParameterGradients = 2;

    Sequence<const float> h, entering, d_h;
    Sequence<float> d_x;
    float *d_v, *d_bias;

    explicit IndRnnBackward(const Call& call)
        : IndRnnColumns(call, "d_c", "d_c0", true),
          h(call, "h"),
          entering(call, "entering"),
          d_h(call, "d_h"),
          d_x(call, "d_x"),
          d_v(call.data<float>("d_v")),
          d_bias(call.data<float>("d_bias")) {}

    // Four numbers are one more than the pipeline's longest tile has shared memory for.
    template <class R>
    struct Transition {
        R v, slope, direct, limit;

        TRTRNN_INLINE R clipped(R later) const {
            const R d = (later + direct) * slope;
            return if_less(limit, d, limit, if_less(d, 0 - limit, 0 - limit, d));
        }
        TRTRNN_INLINE R apply(R later) const { return v * clipped(later); }
    };

    template <class R>
    struct Step {
        Transition<R> transition;
        R entering;
    };

    template <class L>
    struct Fetched {
        LoadedBy<L, float> h, entering, d_h;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto coord, int64_t t) const {
        return {lanes.load(h.at(t, coord)), lanes.load(entering.at(t, coord)),
                d_h.load_or_zero(lanes, t, coord)};
    }

    template <class R>
    TRTRNN_INLINE Step<R> prepare(const Constants<R>& k, const auto& in) const {
        return {{k.v, 1 - R(in.h) * R(in.h), in.d_h, R(0.5)}, in.entering};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto coord, int64_t t, const Constants<R>&,
                             const Step<R>& step, R later, R, GradientSums<R, 2>& sums) const {
        const R d = step.transition.clipped(later);
        lanes.store(d_x.at(t, coord), d);
        sums.add({d * step.entering, d});
    }

    template <class L>
    TRTRNN_INLINE void store_zeros(L lanes, auto coord, int64_t t) const {
        lanes.store(d_x.at(t, coord), 0);
    }

    TRTRNN_INLINE float* parameter_gradient(int k, int64_t column) const {
        return (k == 0 ? d_v : d_bias) + column;
    }
};

}  // namespace trtrnn
