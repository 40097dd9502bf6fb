// These functions convert between P vectors that hold P interleaved planes (a0 b0 c0 a1 b1 c1 ...)
// and one vector for each plane.
#pragma once

#include "cpu/vec.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <int kOdd>
struct EveryOther {
    static constexpr unsigned lane(int i) { return 2 * i + kOdd; }
};

template <int N, int kUpperHalf>
struct Alternating {
    static constexpr unsigned lane(int i) { return i % 2 * N + kUpperHalf * N / 2 + i / 2; }
};

// This handles three planes. Since 3 and the lane count N share no factor, the elements of one
// plane sit in N different lanes. Cheap blends collect them, and one permutation sorts them.
template <int N>
struct Thirds {
    // Returns which of the three vectors holds this plane in this lane.
    static constexpr int holder(int plane, int lane) {
        int vector = 0;
        while ((vector * N + lane) % 3 != plane) ++vector;
        return vector;
    }
    template <int kPlane, int kVector>
    struct TakeVector {
        static constexpr unsigned lane(int i) { return i + N * (holder(kPlane, i) == kVector); }
    };
    template <int kPlane>
    struct Sort {
        static constexpr unsigned lane(int i) { return (3 * i + kPlane) % N; }
    };
    template <int kPlane>
    struct Unsort {
        static constexpr unsigned lane(int i) { return (holder(kPlane, i) * N + i) / 3; }
    };

    template <int kPlane, class V>
    static TRTRNN_INLINE V plane(const V* mixed) {
        const V two = shuffle<TakeVector<kPlane, 1>>(mixed[0], mixed[1]);
        const V all = shuffle<TakeVector<kPlane, 2>>(two, mixed[2]);
        return shuffle<Sort<kPlane>>(all, all);
    }
    template <int kVector, class V>
    static TRTRNN_INLINE V vector(const V* planes) {
        const V first = shuffle<Unsort<0>>(planes[0], planes[0]);
        const V second = shuffle<Unsort<1>>(planes[1], planes[1]);
        const V third = shuffle<Unsort<2>>(planes[2], planes[2]);
        return shuffle<TakeVector<2, kVector>>(shuffle<TakeVector<1, kVector>>(first, second),
                                               third);
    }
};

template <int P, class V>
TRTRNN_INLINE std::array<V, P> separate(const std::array<V, P>& mixed) {
    static_assert(P >= 1 && P <= 4, "a tensor may interleave at most four planes");
    if constexpr (P == 1) {
        return mixed;
    } else if constexpr (P == 2) {
        return {shuffle<EveryOther<0>>(mixed[0], mixed[1]),
                shuffle<EveryOther<1>>(mixed[0], mixed[1])};
    } else if constexpr (P == 3) {
        using T = Thirds<V::kLanes>;
        return {T::template plane<0>(mixed.data()), T::template plane<1>(mixed.data()),
                T::template plane<2>(mixed.data())};
    } else {
        const auto low = separate<2, V>({mixed[0], mixed[1]});
        const auto high = separate<2, V>({mixed[2], mixed[3]});
        const auto even = separate<2, V>({low[0], high[0]}),
                   odd = separate<2, V>({low[1], high[1]});
        return {even[0], odd[0], even[1], odd[1]};
    }
}

template <int P, class V>
TRTRNN_INLINE std::array<V, P> interleave(const std::array<V, P>& planes) {
    static_assert(P >= 1 && P <= 4, "a tensor may interleave at most four planes");
    if constexpr (P == 1) {
        return planes;
    } else if constexpr (P == 2) {
        return {shuffle<Alternating<V::kLanes, 0>>(planes[0], planes[1]),
                shuffle<Alternating<V::kLanes, 1>>(planes[0], planes[1])};
    } else if constexpr (P == 3) {
        using T = Thirds<V::kLanes>;
        return {T::template vector<0>(planes.data()), T::template vector<1>(planes.data()),
                T::template vector<2>(planes.data())};
    } else {
        const auto even = interleave<2, V>({planes[0], planes[2]});
        const auto odd = interleave<2, V>({planes[1], planes[3]});
        const auto low = interleave<2, V>({even[0], odd[0]});
        const auto high = interleave<2, V>({even[1], odd[1]});
        return {low[0], low[1], high[0], high[1]};
    }
}

// Transposes a square of vectors. Interleaving the two halves rotates each element's index by one
// bit, and log2(N) such rotations swap its row and column.
template <class V, size_t N>
TRTRNN_INLINE void transpose(std::array<V, N>& square) {
    TRTRNN_UNROLL
    for (size_t pass = 1; pass < N; pass *= 2) {
        const std::array<V, N> before = square;
        TRTRNN_UNROLL
        for (size_t i = 0; i < N / 2; ++i) {
            const auto pair = interleave<2, V>({before[i], before[i + N / 2]});
            square[2 * i] = pair[0];
            square[2 * i + 1] = pair[1];
        }
    }
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
