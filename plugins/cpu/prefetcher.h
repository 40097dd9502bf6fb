// These lanes prefetch every address that they are asked to load or store. Calling a cell's loading
// and storing functions with them requests all the memory that one step will touch.
#pragma once

#include "cpu/memory.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <class S, int kVectors, int kCache = kIntoL1>
struct Prefetcher {
    using Real = Vec<S>;
    static constexpr int N = kVectors * Real::kLanes;

    template <class T>
    TRTRNN_INLINE Real load(const T* from) const {
        prefetch<kCache>(from, N);
        return 0;
    }

    template <class T>
    TRTRNN_INLINE void store(T* to, Real) const {
        prefetch<kCache>(to, N);
    }

    // `unzip` and `zip` prefetch the smallest possible number of planes, because a loop of fixed
    // length saves more than a missed cache line costs.
    template <class T, int M>
    TRTRNN_INLINE void unzip(const T* from, int, Real (&)[M]) const {
        prefetch<kCache>(from, M * N);
    }

    template <class T>
    TRTRNN_INLINE Real load_last(const T* from, int) const {
        return load(from);
    }

    template <class T, int M>
    TRTRNN_INLINE void zip(T* to, int, const Real (&)[M]) const {
        prefetch<kCache>(to, (M - 1) * N);
    }
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
