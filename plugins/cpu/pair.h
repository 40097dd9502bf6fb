// A Pair treats two neighbouring vectors as one value. A step's activations are one long chain of
// dependent instructions. A pair interleaves two such chains, which hides their latency and shares
// their address arithmetic.
#pragma once

#include "cpu/lanes.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <class S>
struct Pair {
    using Scalar = S;

    Vec<S> low, high;

    Pair() = default;
    TRTRNN_INLINE Pair(S value) : low(value), high(value) {}
    TRTRNN_INLINE Pair(Vec<S> first, Vec<S> second) : low(first), high(second) {}

    friend TRTRNN_INLINE Pair operator+(Pair a, Pair b) { return {a.low + b.low, a.high + b.high}; }
    friend TRTRNN_INLINE Pair operator-(Pair a, Pair b) { return {a.low - b.low, a.high - b.high}; }
    friend TRTRNN_INLINE Pair operator*(Pair a, Pair b) { return {a.low * b.low, a.high * b.high}; }
    friend TRTRNN_INLINE Pair operator/(Pair a, Pair b) { return {a.low / b.low, a.high / b.high}; }
    friend TRTRNN_INLINE Pair reciprocal(Pair a) { return {reciprocal(a.low), reciprocal(a.high)}; }
    friend TRTRNN_INLINE Pair if_less(Pair a, Pair b, Pair then, Pair otherwise) {
        return {if_less(a.low, b.low, then.low, otherwise.low),
                if_less(a.high, b.high, then.high, otherwise.high)};
    }
    friend TRTRNN_INLINE Pair clamp(Pair x, Pair lowest, Pair highest) {
        return {clamp(x.low, lowest.low, highest.low), clamp(x.high, lowest.high, highest.high)};
    }
    friend TRTRNN_INLINE Pair shift_bits(Pair a, int left) {
        return {shift_bits(a.low, left), shift_bits(a.high, left)};
    }
};

TRTRNN_INLINE Pair<float> tanh(Pair<float> x) { return rational_tanh(x); }

template <class S>
struct PairLanes {
    using Real = Pair<S>;
    static constexpr int N = Vec<S>::kLanes;

    template <class T>
    TRTRNN_INLINE Real load(const T* from) const {
        return {cpu::load(from), cpu::load(from + N)};
    }

    template <class T>
    TRTRNN_INLINE void store(T* to, Real value) const {
        cpu::store(to, value.low);
        cpu::store(to + N, value.high);
    }
};

// These move all lanes of a Vec or a Pair, in a buffer that is padded for that.
template <class R, class S>
TRTRNN_INLINE R load_whole(const S* from) {
    if constexpr (std::is_same_v<R, Pair<S>>) {
        return PairLanes<S>{}.load(from);
    } else {
        return load(from);
    }
}

template <class R, class S>
TRTRNN_INLINE void store_whole(S* to, R value) {
    if constexpr (std::is_same_v<R, Pair<S>>) {
        PairLanes<S>{}.store(to, value);
    } else {
        store(to, value);
    }
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
