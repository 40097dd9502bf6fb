// This file holds the primitives that only a GPU has. The emulator replaces it with
// tests/simt/include/cuda/hardware.cuh, so change both together.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cells/math.h"
#include "core/types.h"

namespace trtrnn::cuda {

// Returns the block's one instance of Layout, which is not initialized.
template <class Layout>
TRTRNN_INLINE Layout& shared_memory() {
    __shared__ Layout layout;
    return layout;
}

// Returns the shared memory that the launch asked for, which is not initialized.
template <class S>
TRTRNN_INLINE S* dynamic_shared_memory() {
    extern __shared__ uint4 words[];
    return reinterpret_cast<S*>(words);
}

TRTRNN_INLINE void prefetch_global(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// The compiler never fuses these products into the sum that follows.
TRTRNN_INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
TRTRNN_INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

TRTRNN_INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

TRTRNN_INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

TRTRNN_INLINE float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
TRTRNN_INLINE float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
TRTRNN_INLINE void narrow(Half& to, float x) { to.bits = __half_as_ushort(__float2half(x)); }
TRTRNN_INLINE void narrow(BFloat16& to, float x) {
    to.bits = __bfloat16_as_ushort(__float2bfloat16(x));
}

#ifdef __CUDA_ARCH__
constexpr int kTarget = __CUDA_ARCH__ / 10;
#else
constexpr int kTarget = 0;
#endif

// Returns the compute capability that this code is compiled for, such as 75.
TRTRNN_INLINE constexpr int target() { return kTarget; }

// Computes sums (16 x 8) += a (16 x k) b (k x 8) with a whole warp, where k is 16 for 16-bit types
// and 8 for TF32. With row = lane / 4 and word = lane % 4, in 32-bit words along k, a lane holds
//   a = {a[row][word], a[row + 8][word], a[row][word + 4], a[row + 8][word + 4]}
//   b = {b[word][row], b[word + 4][row]}
//   sums = {[row][2 word], [row][2 word + 1], [row + 8][2 word], [row + 8][2 word + 1]}
template <class T>
TRTRNN_INLINE void mma(float (&sums)[4], uint4 a, uint2 b) {
#define TRTRNN_MMA(shape, type)                                      \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
        ".f32 "                                                      \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (kTarget < 80) {
        // Compute capability 7.5 multiplies only float16, and only with k = 8.
        const auto half = [&](uint32_t top, uint32_t bottom, uint32_t right) {
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                : "r"(top), "r"(bottom), "r"(right));
        };
        half(a.x, a.y, b.x);
        half(a.z, a.w, b.y);
    } else if constexpr (std::is_same_v<T, Half>) {
        TRTRNN_MMA("m16n8k16", "f16");
    } else if constexpr (std::is_same_v<T, BFloat16>) {
        TRTRNN_MMA("m16n8k16", "bf16");
    } else {
        TRTRNN_MMA("m16n8k8", "tf32");
    }
#undef TRTRNN_MMA
}

// Returns the part of a float that TF32 drops. Without `volatile`, the compiler would compute this
// once for all the weights, and keep the results in as many registers again.
TRTRNN_INLINE uint32_t tf32_rest(uint32_t x) {
    uint32_t kept;
    asm volatile("and.b32 %0, %1, 0xFFFFE000;" : "=r"(kept) : "r"(x));
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(kept));
}

// These two access words that another block writes or polls while the kernel runs.
TRTRNN_INLINE uint4 load_relaxed(const void* from) {
    uint4 words;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from)
                 : "memory");
    return words;
}

TRTRNN_INLINE void store_relaxed(void* to, uint32_t word) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

}  // namespace trtrnn::cuda
