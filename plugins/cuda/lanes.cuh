// How a cell computes and reaches memory on the GPU: N neighbouring units in one thread.
#pragma once

#include <cmath>
#include <concepts>

#include "cuda/hardware.cuh"

namespace trtrnn::cuda {

constexpr int kWarp = 32;

template <std::floating_point S>
TRTRNN_INLINE S widen(S x) {
    return x;
}

template <std::floating_point S>
TRTRNN_INLINE void narrow(S& to, S x) {
    to = x;
}

TRTRNN_INLINE double fast_exp2(double x) { return ::exp2(x); }
TRTRNN_INLINE double fast_reciprocal(double x) { return 1 / x; }

// Elements as they lie in memory. Converting one waits for its load, so that is left to its use.
template <class T, int N>
struct alignas(sizeof(T) * N) Raw {
    T values[N];
};

// Aligned so that shared memory takes it in one instruction.
template <class S, int N>
struct alignas(sizeof(S) * N) Pack {
    using Scalar = S;

    S values[N];

    template <class Lane>
    static TRTRNN_INLINE Pack each(Lane lane) {
        Pack pack;
        TRTRNN_UNROLL
        for (int i = 0; i < N; ++i) pack.values[i] = lane(i);
        return pack;
    }

    Pack() = default;
    TRTRNN_INLINE Pack(S value) : Pack(each([&](int) { return value; })) {}
    template <class T>
    TRTRNN_INLINE Pack(Raw<T, N> raw) : Pack(each([&](int i) { return widen(raw.values[i]); })) {}

    TRTRNN_INLINE S operator[](int i) const { return values[i]; }

    friend TRTRNN_INLINE Pack operator+(Pack a, Pack b) {
        return each([&](int i) { return a[i] + b[i]; });
    }
    friend TRTRNN_INLINE Pack operator-(Pack a, Pack b) {
        return each([&](int i) { return a[i] - b[i]; });
    }
    friend TRTRNN_INLINE Pack operator*(Pack a, Pack b) {
        return each([&](int i) { return a[i] * b[i]; });
    }
    friend TRTRNN_INLINE Pack exp2(Pack a) {
        return each([&](int i) { return fast_exp2(a[i]); });
    }
    friend TRTRNN_INLINE Pack reciprocal(Pack a) {
        return each([&](int i) { return fast_reciprocal(a[i]); });
    }
    friend TRTRNN_INLINE Pack if_less(Pack a, Pack b, Pack then, Pack otherwise) {
        return each([&](int i) { return a[i] < b[i] ? then[i] : otherwise[i]; });
    }
};

// With N above 1, every address must be aligned to N elements. cpu/lanes.h describes the calls.
template <class S, int N = 1>
struct Lanes {
    using Real = Pack<S, N>;

    template <class T>
    TRTRNN_INLINE Raw<T, N> load(const T* from) const {
        return *reinterpret_cast<const Raw<T, N>*>(from);
    }

    template <class T>
    TRTRNN_INLINE void store(T* to, Real value) const {
        Raw<T, N> raw;
        TRTRNN_UNROLL
        for (int i = 0; i < N; ++i) narrow(raw.values[i], value[i]);
        *reinterpret_cast<Raw<T, N>*>(to) = raw;
    }

    // Interleaved planes are read one unit to a thread; a warp's loads share their cache lines.
    template <class T, int M>
    TRTRNN_INLINE void unzip(const T* from, int, Raw<T, 1> (&out)[M]) const {
        TRTRNN_UNROLL
        for (int i = 0; i < M; ++i) out[i] = load(from + i);
    }

    template <class T>
    TRTRNN_INLINE Raw<T, 1> load_last(const T* from, int planes) const {
        return load(from + (planes - 1));
    }

    template <class T, int M>
    TRTRNN_INLINE void zip(T* to, int planes, const Pack<S, 1> (&values)[M]) const {
        TRTRNN_UNROLL
        for (int i = 0; i < M; ++i)
            if (i < M - 1 || planes == M) store(to + i, values[i]);
    }
};

}  // namespace trtrnn::cuda
