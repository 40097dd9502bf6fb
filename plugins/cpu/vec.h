// Vec is a SIMD register of floats or doubles, built on compiler vector extensions.
//
// Everything under cpu/ is compiled once for each instruction set, which TRTRNN_LEVEL names. The
// inline namespace keeps the linker from mixing up the code of different sets.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <utility>

#include "cells/math.h"
#include "core/cpu_level.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

constexpr CpuLevel kLevel = CpuLevel::TRTRNN_LEVEL;
constexpr int kVectorBytes = TRTRNN_VECTOR_BYTES;

template <class T, int N>
struct NativeOf {
    typedef T type __attribute__((vector_size(sizeof(T) * N)));
};

template <class T, int N>
using Native = typename NativeOf<T, N>::type;

template <class S>
struct Vec {
    using Scalar = S;
    static constexpr int kLanes = kVectorBytes / sizeof(S);
    using Values = Native<S, kLanes>;
    using Integer = std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>;
    using Bits = Native<Integer, kLanes>;

    Values values;

    Vec() = default;
    TRTRNN_INLINE Vec(S value) : values(value - Values{}) {}
    TRTRNN_INLINE Vec(Values native) : values(native) {}
    // If copying were trivial, GCC would copy structs of vectors through the stack, 16 bytes at a
    // time.
    TRTRNN_INLINE Vec(const Vec& other) : values(other.values) {}
    TRTRNN_INLINE Vec& operator=(const Vec& other) {
        values = other.values;
        return *this;
    }

    friend TRTRNN_INLINE Vec operator+(Vec a, Vec b) { return a.values + b.values; }
    friend TRTRNN_INLINE Vec operator-(Vec a, Vec b) { return a.values - b.values; }
    friend TRTRNN_INLINE Vec operator*(Vec a, Vec b) { return a.values * b.values; }
    friend TRTRNN_INLINE Vec reciprocal(Vec a) { return S(1) / a.values; }
    friend TRTRNN_INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
        return a.values < b.values ? then.values : otherwise.values;
    }
    friend TRTRNN_INLINE Vec shift_bits(Vec a, int left) { return Values(Bits(a.values) << left); }
};

// These Taylor coefficients of 2^x give full precision where |x| <= 1/2.
template <class S>
constexpr auto kExp2Series = [] {
    std::array<S, sizeof(S) == 8 ? 13 : 7> series{};
    double term = 1;
    for (size_t i = 0; i < series.size(); term *= 0.6931471805599453 / double(++i))
        series[i] = S(term);
    return series;
}();

// Computes 2^x. The result saturates at the ends of the normal range, and NaN stays NaN.
template <class V, class S = typename V::Scalar>
TRTRNN_INLINE V exp2(V x) {
    constexpr int kFraction = std::numeric_limits<S>::digits - 1;
    constexpr int kBias = std::numeric_limits<S>::max_exponent - 1;
    // Adding this rounds to an integer, and leaves it, biased, in the low bits.
    constexpr S kShifter = S(3ull << (kFraction - 1)) + kBias;
    const V lowest = 1 - kBias, highest = kBias;

    x = if_less(x, lowest, lowest, x);
    x = if_less(highest, x, highest, x);
    const V shifted = x + kShifter, rest = x - (shifted - kShifter);
    V power = kExp2Series<S>.back();
    TRTRNN_UNROLL
    for (int i = int(kExp2Series<S>.size()) - 2; i >= 0; --i)
        power = power * rest + kExp2Series<S>[i];
    return power * shift_bits(shifted, kFraction);
}

// Returns the native vector whose lane i is lane From::lane(i) of a followed by b.
template <class From, class V>
TRTRNN_INLINE V shuffle_lanes(V a, V b) {
    return [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
#ifdef __clang__
        return __builtin_shufflevector(a, b, From::lane(I)...);
#else
        return __builtin_shuffle(a, b, decltype(a < b){From::lane(I)...});
#endif
    }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <class From, class S>
TRTRNN_INLINE Vec<S> shuffle(Vec<S> a, Vec<S> b) {
    return shuffle_lanes<From>(a.values, b.values);
}

// Returns 0, 1, 2 and so on, for the lanes of a vector of floats.
TRTRNN_INLINE auto lane_numbers() {
    return []<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
        return Native<int32_t, sizeof...(I)>{I...};
    }(std::make_integer_sequence<int, Vec<float>::kLanes>{});
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
