// This file replaces plugins/cuda/hardware.cuh in the emulator. The arithmetic is in hardware.cpp,
// which is optimized while the kernels are not.
#pragma once

#include <cuda_runtime.h>

#include "cells/math.h"
#include "core/types.h"

namespace trtrnn::cuda {

template <class Layout>
Layout& shared_memory() {
    static_assert(sizeof(Layout) <= 48 << 10, "too much static shared memory");
    return *static_cast<Layout*>(simt::shared_memory(sizeof(Layout)));
}

template <class S>
S* dynamic_shared_memory() {
    return static_cast<S*>(simt::dynamic_shared_memory());
}

// This reads the address, so that the sanitizer checks it.
inline void prefetch_global(const void* address) {
    [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

template <class S>
S rounded_product(S a, S b) {
    const volatile S product = a * b;
    return product;
}

float fast_exp2(float x);
float fast_reciprocal(float x);

float widen(Half x);
float widen(BFloat16 x);
void narrow(Half& to, float x);
void narrow(BFloat16& to, float x);

inline int target() { return simt::compiled_target(); }

template <class T>
void mma(float (&sums)[4], uint4 a, uint2 b);

uint32_t tf32_rest(uint32_t x);

inline uint4 load_relaxed(const void* from) { return *static_cast<const uint4*>(from); }

inline void store_relaxed(void* to, uint32_t word) {
    *static_cast<uint32_t*>(to) = word;
    simt::note_progress();
}

}  // namespace trtrnn::cuda
