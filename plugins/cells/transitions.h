// A transition maps the state before a step to the state after it. The two here are linear, so
// `a.then(b)` can combine two steps into one, which lets a GPU scan over time in parallel.
#pragma once

#include "cells/math.h"

namespace trtrnn {

// This transition computes gain * state + offset.
template <class R>
struct Affine {
    R gain, offset;

    static TRTRNN_INLINE Affine identity() { return {1, 0}; }
    TRTRNN_INLINE R apply(R state) const { return gain * state + offset; }
    TRTRNN_INLINE R compensate(R, R applied) const { return applied; }
    TRTRNN_INLINE Affine then(Affine next) const { return {next.gain * gain, next.apply(offset)}; }
};

// This holds a number together with its rounding error, as in Kahan summation.
template <class R>
struct Compensated {
    R value, error;
};

template <class R>
TRTRNN_INLINE R value_of(R state) {
    return state;
}

template <class R>
TRTRNN_INLINE R value_of(Compensated<R> state) {
    return state.value;
}

// This transition computes (1 - leak) * state + offset, for a leak that may be tiny. Plain rounding
// would drop a fixed share of each small step, which adds up to 1e-3 at a leak of 1e-4. So the leak
// is stored instead of the gain, and the state keeps its rounding error.
template <class R>
struct Leaky {
    R leak, offset;

    static TRTRNN_INLINE Leaky identity() { return {0, 0}; }

    // Applies the step without compensation, which is accurate enough for a few hundred steps.
    TRTRNN_INLINE R apply(R value) const { return (1 - leak) * value + offset; }

    TRTRNN_INLINE Compensated<R> apply(Compensated<R> state) const {
        return compensate(state, apply(state.value));
    }

    // Returns the next state, given the uncompensated result `applied`.
    TRTRNN_INLINE Compensated<R> compensate(Compensated<R> state, R applied) const {
        const R old = state.value, change = (offset - leak * old) + (1 - leak) * state.error;
        // This error is exact unless the change exceeds the state, and then it does not add up.
        const R sum = old + change, error = change - (sum - old);
        // From a leak of 1/2 up, the uncompensated form loses nothing, and it is exact at 1.
        return {if_less(leak, R(0.5), sum, applied), if_less(leak, R(0.5), error, R(0))};
    }

    TRTRNN_INLINE Leaky then(Leaky next) const {
        return {(1 - next.leak) * leak + next.leak, next.apply(offset)};
    }
};

}  // namespace trtrnn
