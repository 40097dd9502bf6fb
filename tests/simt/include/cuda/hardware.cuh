// The emulated twin of plugins/cuda/hardware.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>

#include "cells/math.h"
#include "core/types.h"

namespace trtrnn::cuda {

template <class Layout>
Layout& shared_memory() {
    static_assert(sizeof(Layout) <= 48 << 10, "too much static shared memory");
    return *static_cast<Layout*>(simt::shared_memory(sizeof(Layout)));
}

inline float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }
inline float fast_exp2(float x) { return flush(std::exp2(flush(x))); }
inline float fast_reciprocal(float x) { return flush(1 / flush(x)); }

// A 16-bit float with this many fraction bits, by the book and not by bit tricks.
template <int kFraction>
struct Format {
    static constexpr int kBias = (1 << (14 - kFraction)) - 1;
    static constexpr int kInfinity = 0x7FFF >> kFraction << kFraction;

    static float decode(uint16_t bits) {
        const int magnitude = bits & 0x7FFF, exponent = std::max(magnitude >> kFraction, 1);
        const int significand = magnitude - ((exponent - 1) << kFraction);
        const float finite = std::ldexp(float(significand), exponent - kBias - kFraction);
        const float value = magnitude < kInfinity    ? finite
                            : magnitude == kInfinity ? INFINITY
                                                     : NAN;
        return bits >> 15 ? -value : value;
    }

    static uint16_t encode(float x) {
        const int sign = std::signbit(x) << 15;
        if (!std::isfinite(x)) return std::isnan(x) ? 0x7FFF : sign | kInfinity;
        const int exponent = std::max(std::ilogb(x), 1 - kBias);
        const int significand = int(std::rint(std::ldexp(std::abs(x), kFraction - exponent)));
        return sign | std::min(((exponent + kBias - 1) << kFraction) + significand, kInfinity);
    }
};

inline float widen(Half x) { return Format<10>::decode(x.bits); }
inline float widen(BFloat16 x) { return Format<7>::decode(x.bits); }
inline void narrow(Half& to, float x) { to.bits = Format<10>::encode(x); }
inline void narrow(BFloat16& to, float x) { to.bits = Format<7>::encode(x); }

}  // namespace trtrnn::cuda
