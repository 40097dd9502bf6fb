// The primitives that only a GPU has. tests/simt/include/cuda/hardware.cuh is this file's twin.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cells/math.h"
#include "core/types.h"

namespace trtrnn::cuda {

// The block's one instance of Layout, uninitialized.
template <class Layout>
TRTRNN_INLINE Layout& shared_memory() {
    __shared__ Layout layout;
    return layout;
}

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

}  // namespace trtrnn::cuda
