// These are the dot products of bytes. In each lane, `add` multiplies four unsigned weights by four
// signed inputs, and adds the products to a sum that may wrap around.
//
// Each has a portable twin, which gives the same results where the build lacks the instructions.
#pragma once

#include "cpu/memory.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

using Integers = Native<int32_t, Floats::kLanes>;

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

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
