// Vec is a SIMD register of floats or doubles, built on compiler vector extensions.
//
// Everything under cpu/ is compiled once for each instruction set, which TRTRNN_LEVEL names. The
// inline namespace keeps the linker from mixing up the code of different sets.
#pragma once

#ifdef __AVX__
#include <immintrin.h>
#elif defined(__aarch64__) && TRTRNN_VECTOR_BYTES == 16
// Every aarch64 CPU has NEON, so there it is the baseline.
#define TRTRNN_NEON
#include <arm_neon.h>
#endif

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
    friend TRTRNN_INLINE Vec operator/(Vec a, Vec b) { return a.values / b.values; }
    friend TRTRNN_INLINE Vec reciprocal(Vec a) { return S(1) / a.values; }
    friend TRTRNN_INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
        return a.values < b.values ? then.values : otherwise.values;
    }
    // Limits x to a range, and keeps a NaN. GCC would compare and blend, at twice the cost.
    friend TRTRNN_INLINE Vec clamp(Vec x, Vec lowest, Vec highest) {
#if defined(__AVX512F__) && TRTRNN_VECTOR_BYTES == 64
        if constexpr (sizeof(S) == 4)
            return Values(_mm512_maskz_min_ps(
                0xFFFF, highest.values, _mm512_maskz_max_ps(0xFFFF, lowest.values, x.values)));
#elif defined(__AVX__) && TRTRNN_VECTOR_BYTES == 32
        if constexpr (sizeof(S) == 4)
            return Values(_mm256_min_ps(highest.values, _mm256_max_ps(lowest.values, x.values)));
#elif defined(TRTRNN_NEON)
        if constexpr (sizeof(S) == 4)
            return Values(vminq_f32(highest.values, vmaxq_f32(lowest.values, x.values)));
#endif
        x = if_less(x, lowest, lowest, x);
        return if_less(highest, x, highest, x);
    }
    friend TRTRNN_INLINE Vec shift_bits(Vec a, int left) { return Values(Bits(a.values) << left); }
};

// The coefficients start with that of the constant term.
template <class V, class S, size_t kCount>
TRTRNN_INLINE V polynomial(V x, const std::array<S, kCount>& coefficients) {
    V sum = coefficients.back();
    TRTRNN_UNROLL
    for (int i = int(kCount) - 2; i >= 0; --i) sum = sum * x + coefficients[i];
    return sum;
}

// These coefficients of 2^x give full precision where |x| <= 1/2. Those for doubles are Taylor's.
template <class S>
constexpr auto kExp2Series = [] {
    std::array<S, 13> series{};
    double term = 1;
    for (size_t i = 0; i < series.size(); term *= 0.6931471805599453 / double(++i))
        series[i] = S(term);
    return series;
}();

// Those for floats minimize the largest relative error, which is 9e-8.
template <>
inline constexpr std::array<float, 6> kExp2Series<float> = {
    1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f};

// Computes 2^x. The result saturates at the ends of the normal range, and NaN stays NaN.
template <class V, class S = typename V::Scalar>
TRTRNN_INLINE V exp2(V x) {
    constexpr int kFraction = std::numeric_limits<S>::digits - 1;
    constexpr int kBias = std::numeric_limits<S>::max_exponent - 1;
    // Adding this rounds to an integer, and leaves it, biased, in the low bits.
    constexpr S kShifter = S(3ull << (kFraction - 1)) + kBias;

    x = clamp(x, V(1 - kBias), V(kBias));
    const V shifted = x + kShifter, rest = x - (shifted - kShifter);
    return polynomial(rest, kExp2Series<S>) * shift_bits(shifted, kFraction);
}

// Computes tanh for floats as a ratio of polynomials, in half the instructions that the general
// form takes. They minimize the largest relative error up to 8.67, and give 3e-7 with rounding.
// Further out the ratio passes 1, so that the result saturates exactly.
template <class V>
TRTRNN_INLINE V rational_tanh(V x) {
    constexpr std::array<float, 5> kNumerator{1, 0.134051144f, 0.0035242103f, 2.10819544e-5f,
                                              1.40170764e-8f};
    constexpr std::array<float, 5> kDenominator{1, 0.467384398f, 0.0259858258f, 0.000333250384f,
                                                8.04593071e-7f};
    x = clamp(x, V(-11), V(11));
    const V square = x * x;
    return clamp(x * polynomial(square, kNumerator) / polynomial(square, kDenominator), V(-1),
                 V(1));
}

TRTRNN_INLINE Vec<float> tanh(Vec<float> x) { return rational_tanh(x); }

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
