// These are the functions of a program's elementwise instructions that no built-in cell needs.
// Unlike an activation's, they must be right for every argument. Doubles, sines and cosines go to
// the C library lane by lane.
#pragma once

#include <cmath>

#include "cpu/memory.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace functions {

constexpr double kLog2E = 1.4426950408889634;
// These add up to ln 2. The first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

template <class S>
TRTRNN_INLINE Vec<S> each_lane(Vec<S> x, S (*function)(S)) {
    for (int i = 0; i < Vec<S>::kLanes; ++i) x.values[i] = function(x.values[i]);
    return x;
}

// Keeps the compiler from fusing a product into the sum that follows it.
template <class S>
TRTRNN_INLINE Vec<S> rounded(Vec<S> x) {
#if defined(__AVX512F__) || (defined(__AVX__) && TRTRNN_VECTOR_BYTES <= 32)
    asm("" : "+v"(x.values));
#elif defined(TRTRNN_NEON)
    asm("" : "+w"(x.values));
#elif defined(__FP_FAST_FMA)
    asm("" : "+m"(x.values));
#endif
    return x;
}

template <class S>
TRTRNN_INLINE auto sign_bit(Vec<S> x) {
    using Bits = typename Vec<S>::Bits;
    return Bits(x.values) & Bits(Vec<S>(S(-0.0)).values);
}

template <class S>
TRTRNN_INLINE Vec<S> with_sign_of(Vec<S> magnitude, Vec<S> x) {
    return typename Vec<S>::Values(typename Vec<S>::Bits(magnitude.values) ^ sign_bit(x));
}

template <class S>
TRTRNN_INLINE Vec<S> abs(Vec<S> x) {
    return with_sign_of(x, x);
}

// This and `minimum` return NaN if either operand is one.
template <class S>
TRTRNN_INLINE Vec<S> maximum(Vec<S> a, Vec<S> b) {
    return (a.values > b.values) | (a.values != a.values) ? a.values : b.values;
}

template <class S>
TRTRNN_INLINE Vec<S> minimum(Vec<S> a, Vec<S> b) {
    return (a.values < b.values) | (a.values != a.values) ? a.values : b.values;
}

template <class S>
TRTRNN_INLINE Vec<S> floor(Vec<S> x) {
    // From this size on every number is whole, so adding it rounds.
    const Vec<S> whole = S(1ull << (std::numeric_limits<S>::digits - 1));
    const Vec<S> nearest = with_sign_of((abs(x) + whole) - whole, x);
    return if_less(abs(x), whole, if_less(x, nearest, nearest - 1, nearest), x);
}

TRTRNN_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__) && TRTRNN_VECTOR_BYTES == 64
    return Floats::Values(_mm512_maskz_sqrt_ps(0xFFFF, x.values));
#elif defined(__AVX__) && TRTRNN_VECTOR_BYTES == 32
    return Floats::Values(_mm256_sqrt_ps(x.values));
#elif defined(__SSE__) && TRTRNN_VECTOR_BYTES == 16
    return __builtin_ia32_sqrtps(x.values);
#elif defined(TRTRNN_NEON)
    return Floats::Values(vsqrtq_f32(x.values));
#else
    return each_lane<float>(x, std::sqrt);
#endif
}

// Computes 2 * e^r * 2^(n - 1), where x = n ln 2 + r. The last factor is 0 at the lowest n, which
// flushes results below 2e-38, and the product overflows at the highest.
TRTRNN_INLINE Floats exp(Floats x) {
    constexpr auto kTwiceExp = [] {
        auto series = kExp2Series<float>;
        double scale = 2;
        for (float& term : series) term = float(term * std::exchange(scale, scale * kLog2E));
        return series;
    }();
    // Adding this rounds to an integer, and leaves n - 1, biased, in the low bits.
    constexpr float kShifter = 0x1.8p23f + 126;
    x = clamp(x, Floats(-87.5f), Floats(89));
    const Floats shifted = x * float(kLog2E) + kShifter, n = shifted - kShifter;
    return polynomial(x - n * kLn2High - n * kLn2Low, kTwiceExp) * shift_bits(shifted, 23);
}

// Computes n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = m * 2^n and m is within a factor of the
// square root of 2 from 1. A denormal counts as 0.
TRTRNN_INLINE Floats log(Floats x) {
    constexpr uint32_t kRootOfHalf = 0x3F3504F3;
    constexpr std::array<float, 5> kTwiceAtanh{2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9};
    const auto exponent = Native<int32_t, Floats::kLanes>(Words(x.values) - kRootOfHalf) >> 23;
    const Floats n = __builtin_convertvector(exponent, Floats::Values);
    const Floats m = Floats::Values(Words(x.values) - (Words(exponent) << 23));
    const Floats s = (m - 1) / (m + 1);
    const Floats usual = n * kLn2High + (s * polynomial(s * s, kTwiceAtanh) + n * kLn2Low);
    const Floats at_or_below_zero = if_less(x, Floats(0), Floats(NAN), Floats(-INFINITY));
    return if_less(x, Floats(std::numeric_limits<float>::min()), at_or_below_zero,
                   if_less(x, Floats(INFINITY), usual, x));
}

// Takes Taylor's series near 0, and formula 7.1.26 of Abramowitz and Stegun further out.
TRTRNN_INLINE Floats erf(Floats x) {
    constexpr std::array<float, 6> kSeries{1,         -1.f / 3,  1.f / 10,
                                           -1.f / 42, 1.f / 216, -1.f / 1320};
    constexpr std::array<float, 5> kTail{0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f,
                                         1.061405429f};
    constexpr float kTwoOverRootPi = 1.128379167f;
    const Floats square = x * x, t = reciprocal(1 + 0.3275911f * abs(x));
    const Floats far = 1 - t * polynomial(t, kTail) * exp(0 - square);
    return if_less(square, Floats(0.25f), kTwoOverRootPi * x * polynomial(square, kSeries),
                   with_sign_of(far, x));
}

TRTRNN_INLINE Floats tanh(Floats x) { return rational_tanh(x); }
TRTRNN_INLINE Floats sigmoid(Floats x) { return trtrnn::sigmoid(x); }

using Doubles = Vec<double>;

TRTRNN_INLINE Doubles sqrt(Doubles x) { return each_lane<double>(x, std::sqrt); }
TRTRNN_INLINE Doubles exp(Doubles x) { return each_lane<double>(x, std::exp); }
TRTRNN_INLINE Doubles log(Doubles x) { return each_lane<double>(x, std::log); }
TRTRNN_INLINE Doubles erf(Doubles x) { return each_lane<double>(x, std::erf); }
TRTRNN_INLINE Doubles tanh(Doubles x) { return each_lane<double>(x, std::tanh); }
TRTRNN_INLINE Doubles sigmoid(Doubles x) { return reciprocal(1 + exp(0 - x)); }

}  // namespace functions
}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
