// On a GPU a cell computes with these types, and loads and stores through these lanes. One thread
// handles N neighbouring units.
#pragma once

#include <cmath>
#include <concepts>

#include "cuda/hardware.cuh"

namespace trtrnn::cuda {

constexpr int kWarp = 32;
// A kernel may declare this much shared memory on every GPU.
constexpr size_t kMostSharedBytes = 48 << 10;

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

// This holds elements in the type that they have in memory. A conversion would wait for the load,
// so it is put off until they are used.
template <class T, int N>
struct alignas(sizeof(T) * N) Raw {
    T values[N];
};

// A pack holds N numbers for arithmetic. It is aligned so that one instruction moves it to or from
// shared memory.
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

// With N above 1, every address must be aligned to N elements.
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

    // Loads the first M interleaved planes. A thread handles only one unit of such a tensor, and
    // the loads of a warp share their cache lines.
    template <class T, int M>
    TRTRNN_INLINE void unzip(const T* from, int, Raw<T, 1> (&out)[M]) const {
        TRTRNN_UNROLL
        for (int i = 0; i < M; ++i) out[i] = load(from + i);
    }

    // Loads the last of `planes` interleaved planes.
    template <class T>
    TRTRNN_INLINE Raw<T, 1> load_last(const T* from, int planes) const {
        return load(from + (planes - 1));
    }

    // Stores the first `planes` values interleaved. `planes` must be M or M - 1.
    template <class T, int M>
    TRTRNN_INLINE void zip(T* to, int planes, const Pack<S, 1> (&values)[M]) const {
        TRTRNN_UNROLL
        for (int i = 0; i < M; ++i)
            if (i < M - 1 || planes == M) store(to + i, values[i]);
    }
};

}  // namespace trtrnn::cuda
