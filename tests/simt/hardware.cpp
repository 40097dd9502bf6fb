// This file emulates the arithmetic of the instructions that only a GPU has.
#include "cuda/hardware.cuh"

#include <array>
#include <cmath>

namespace trtrnn::cuda {
namespace {

float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }

float tf32(uint32_t word) { return std::bit_cast<float>(word & 0xFFFFE000); }

// This converts a 16-bit float with kFraction fraction bits. It follows the format's definition, so
// that it shares no bit tricks with the CPU kernels.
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

// Values are decoded through a table, since a matrix instruction decodes twelve in each lane.
template <int kFraction>
const auto kDecoded = [] {
    std::array<float, 1 << 16> values;
    for (size_t bits = 0; bits < values.size(); ++bits)
        values[bits] = Format<kFraction>::decode(bits);
    return values;
}();

}  // namespace

float fast_exp2(float x) { return flush(std::exp2(flush(x))); }
float fast_reciprocal(float x) { return flush(1 / flush(x)); }

float widen(Half x) { return kDecoded<10>[x.bits]; }
float widen(BFloat16 x) { return kDecoded<7>[x.bits]; }
void narrow(Half& to, float x) { to.bits = Format<10>::encode(x); }
void narrow(BFloat16& to, float x) { to.bits = Format<7>::encode(x); }

uint32_t tf32_rest(uint32_t x) { return __float_as_uint(std::bit_cast<float>(x) - tf32(x)); }

template <class T>
void mma(float (&sums)[4], uint4 a, uint2 b) {
    // Each of a lane's six words holds one or two numbers.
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

template void mma<float>(float (&)[4], uint4, uint2);
template void mma<Half>(float (&)[4], uint4, uint2);
template void mma<BFloat16>(float (&)[4], uint4, uint2);

}  // namespace trtrnn::cuda
