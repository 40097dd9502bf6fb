// These are the dot products of bytes. In each lane, `add` multiplies four weights by four signed
// inputs, and adds the products to a sum that may wrap around.
//
// Each of x86's has a portable twin, which gives the same results where the build lacks the
// instructions.
#pragma once

#include "cpu/memory.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

using Integers = Native<int32_t, Floats::kLanes>;

#ifdef TRTRNN_NEON

// The weights are signed, like the inputs.
constexpr int kWeightOffset = 0;
constexpr bool kPairsSaturate = false;

// This is sdot, of the dot product extension. Assemblers take its name only if the whole file may
// use Armv8.2, so it is encoded here, with a symbol for the number of each register.
struct ExactDot {
    static TRTRNN_INLINE Words add(Words sum, Words weights, Words inputs) {
        asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,"
            "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
            ".set .Lnumber_of_v\\n, \\n\n"
            ".endr\n"
            ".inst 0x4e809400 + .Lnumber_of_%0 + (.Lnumber_of_%1 << 5) + (.Lnumber_of_%2 << 16)"
            : "+w"(sum)
            : "w"(weights), "w"(inputs));
        return sum;
    }
};

// This dot product, for CPUs without that extension, first adds pairs of products in 16 bits. They
// fit, since no input is -128, so the results are the same.
struct PairedDot {
    static TRTRNN_INLINE Words add(Words sum, Words weights, Words inputs) {
        const auto a = int8x16_t(weights), b = int8x16_t(inputs);
        const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
        return Words(vpadalq_s16(int32x4_t(sum), vpaddq_s16(low, vmull_high_s8(a, b))));
    }
};

#else

// This is added to each weight, since x86 multiplies unsigned bytes by signed ones.
constexpr int kWeightOffset = 128;
constexpr bool kPairsSaturate = true;

// Returns the sum of each lane's products for bytes `first` and `first + 1`.
TRTRNN_INLINE Integers byte_pair(Words weights, Words inputs, int first) {
    const auto product = [&](int i) __attribute__((always_inline)) {
        return Integers(weights >> 8 * i & 0xFF) * (Integers(inputs << (24 - 8 * i)) >> 24);
    };
    return product(first) + product(first + 1);
}

// This is VNNI's dot product. It is written in assembly so that only this instruction needs VNNI,
// and the kernels are not compiled for two more levels.
struct ExactDot {
    static TRTRNN_INLINE Words add(Words sum, Words weights, Words inputs) {
#if defined(__AVX512BW__) && TRTRNN_VECTOR_BYTES == 64
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
        return sum;
#elif defined(__AVX2__) && TRTRNN_VECTOR_BYTES == 32 && !defined(__SANITIZE_ADDRESS__)
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
        return sum;
#else
        return sum + Words(byte_pair(weights, inputs, 0) + byte_pair(weights, inputs, 2));
#endif
    }
};

// This dot product, for CPUs without VNNI, first adds pairs of products in 16 bits, where they
// saturate. They cannot if the two inputs add up to no more than 128 in magnitude.
struct PairedDot {
    static TRTRNN_INLINE Words add(Words sum, Words weights, Words inputs) {
#if defined(__AVX512BW__) && TRTRNN_VECTOR_BYTES == 64
        const __m512i pairs = _mm512_maddubs_epi16(__m512i(weights), __m512i(inputs));
        return sum + Words(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__) && TRTRNN_VECTOR_BYTES == 32
        const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
        return sum + Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
        for (const int first : {0, 2}) {
            const Integers pair = byte_pair(weights, inputs, first);
            sum += Words(pair < INT16_MIN ? INT16_MIN : pair > INT16_MAX ? INT16_MAX : pair);
        }
        return sum;
#endif
    }
};

#endif

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
