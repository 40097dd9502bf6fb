// The emulated twin of plugins/cuda/hardware.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>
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

constexpr bool kHasMma = true;

inline float tf32(uint32_t word) { return std::bit_cast<float>(word & 0xFFFFE000); }
inline uint32_t tf32_rest(uint32_t x) { return __float_as_uint(std::bit_cast<float>(x) - tf32(x)); }

template <class T>
void mma(float (&sums)[4], uint4 a, uint2 b) {
    // Each of a lane's six words, as the one or two numbers in it.
    using Words = std::array<std::array<float, 2>, 6>;
    Words mine{};
    const uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y};
    for (int i = 0; i < 6; ++i) {
        if constexpr (sizeof(T) == 4) {
            mine[i][0] = tf32(words[i]);
        } else {
            mine[i] = {widen(T{uint16_t(words[i])}), widen(T{uint16_t(words[i] >> 16)})};
        }
    }
    const Words* lanes = simt::exchange(mine);
    const int row = threadIdx.x % 32 / 4, word = threadIdx.x % 4;
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 8; ++k) {
            const auto& left = lanes[row * 4 + k % 4][i / 2 + k / 4 * 2];
            const auto& right = lanes[(word * 2 + i % 2) * 4 + k % 4][4 + k / 4];
            sums[i] += left[0] * right[0] + left[1] * right[1];
        }
}

inline uint4 load_relaxed(const void* from) { return *static_cast<const uint4*>(from); }

inline void store_relaxed(void* to, uint32_t word) {
    *static_cast<uint32_t*>(to) = word;
    simt::note_progress();
}

}  // namespace trtrnn::cuda
