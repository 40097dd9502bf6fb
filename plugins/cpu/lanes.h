// On the CPU a cell loads and stores through these lanes, one SIMD vector of neighbouring units at
// a time.
#pragma once

#include <algorithm>

#include "cpu/interleave.h"
#include "cpu/memory.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Without kFull, only the first `count` lanes exist in memory, and the others read as 0.
template <class S, bool kFull>
struct Lanes {
    using Real = Vec<S>;
    static constexpr int N = Real::kLanes;

    int count = N;

    template <class T>
    TRTRNN_INLINE Real load(const T* from) const {
        return load_planes<1>(from)[0];
    }

    template <class T>
    TRTRNN_INLINE void store(T* to, Real value) const {
        store_planes<1>(to, &value);
    }

    // Loads the first M of `planes` interleaved planes. `planes` must be M or 4.
    template <class T, int M>
    TRTRNN_INLINE void unzip(const T* from, int planes, Real (&out)[M]) const {
        if (planes == M) return keep_first<M>(load_planes<M>(from), out);
        keep_first<M>(load_planes<4>(from), out);
    }

    // Loads the last of `planes` interleaved planes. `planes` must be 1, 3 or 4.
    template <class T>
    TRTRNN_INLINE Real load_last(const T* from, int planes) const {
        if (planes == 1) return load(from);
        return planes == 3 ? load_planes<3>(from)[2] : load_planes<4>(from)[3];
    }

    // Stores the first `planes` values interleaved. `planes` must be M or M - 1.
    template <class T, int M>
    TRTRNN_INLINE void zip(T* to, int planes, const Real (&values)[M]) const {
        if (planes == M) return store_planes<M>(to, values);
        store_planes<M - 1>(to, values);
    }

private:
    template <int M, class Planes>
    static TRTRNN_INLINE void keep_first(const Planes& planes, Real* out) {
        TRTRNN_UNROLL
        for (int i = 0; i < M; ++i) out[i] = planes[i];
    }

    template <int P, class T>
    TRTRNN_INLINE std::array<Real, P> load_planes(const T* from) const {
        std::array<Real, P> mixed;
        TRTRNN_UNROLL
        for (int i = 0; i < P; ++i)
            mixed[i] = kFull ? cpu::load(from + i * N) : load_first(from + i * N, present(P, i));
        return separate<P, Real>(mixed);
    }

    template <int P, class T>
    TRTRNN_INLINE void store_planes(T* to, const Real* values) const {
        std::array<Real, P> planes;
        keep_first<P>(values, planes.data());
        const auto mixed = interleave<P, Real>(planes);
        TRTRNN_UNROLL
        for (int i = 0; i < P; ++i)
            kFull ? cpu::store(to + i * N, mixed[i])
                  : store_first(to + i * N, mixed[i], present(P, i));
    }

    // Returns how many lanes of the ith vector of interleaved planes exist in memory.
    TRTRNN_INLINE int present(int planes, int i) const {
        return std::clamp(planes * count - i * N, 0, N);
    }
};

// Calls visit(lanes, i) for each vector's worth of elements from `begin` to `end`.
template <class S, class Visit>
TRTRNN_INLINE void for_vectors(int64_t begin, int64_t end, Visit&& visit) {
    constexpr int N = Vec<S>::kLanes;
    for (; begin + N <= end; begin += N) visit(Lanes<S, true>{}, begin);
    if (begin < end) visit(Lanes<S, false>{int(end - begin)}, begin);
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
