// These functions load and store vectors at any alignment, and convert the 16-bit types.
#pragma once

#include <cstring>

#include "core/types.h"
#include "cpu/vec.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

using Floats = Vec<float>;
using Words = Floats::Bits;
using HalfWords = Native<uint16_t, Floats::kLanes>;

// Accesses use this type instead of memcpy, which could alias every pointer and stride that a loop
// holds, and so force them to be reloaded.
template <class T, int N>
struct UnalignedOf {
    typedef T type __attribute__((vector_size(sizeof(T) * N), aligned(sizeof(T))));
};

template <int N, class T>
TRTRNN_INLINE Native<T, N> read(const T* from) {
    return *reinterpret_cast<const typename UnalignedOf<T, N>::type*>(from);
}

template <int N, class T>
TRTRNN_INLINE void write(T* to, Native<T, N> values) {
    *reinterpret_cast<typename UnalignedOf<T, N>::type*>(to) = values;
}

constexpr int kLineBytes = 64;

// These are the locality arguments of __builtin_prefetch that select a cache.
constexpr int kIntoL1 = 3, kIntoL2 = 2;

template <int kCache = kIntoL1, class T>
TRTRNN_INLINE void prefetch(const T* from, int64_t count) {
    for (int64_t i = 0; i < count; i += kLineBytes / sizeof(T))
        __builtin_prefetch(from + i, 0, kCache);
    // Without this, GCC deletes a caller that does nothing but prefetch.
    asm volatile("");
}

template <class S>
TRTRNN_INLINE Vec<S> load(const S* from) {
    return read<Vec<S>::kLanes>(from);
}

template <class S>
TRTRNN_INLINE void store(S* to, Vec<S> x) {
    write<Vec<S>::kLanes>(to, x.values);
}

TRTRNN_INLINE Floats load(const BFloat16* from) {
    return Floats::Values(__builtin_convertvector(read<Floats::kLanes>(&from->bits), Words) << 16);
}

TRTRNN_INLINE void store(BFloat16* to, Floats x) {
    const Words bits = Words(x.values), nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
    const Words rounded = x.values == x.values ? nearest_even >> 16 : Words{} + 0x7FC0;
    write<Floats::kLanes>(&to->bits, __builtin_convertvector(rounded, HalfWords));
}

// This is the difference between the exponent biases of float32 and float16, 127 - 15, placed in a
// float's exponent field.
constexpr uint32_t kRebias = 112 << 23;

TRTRNN_INLINE Floats load(const Half* from) {
    const HalfWords packed = read<Floats::kLanes>(&from->bits);
#if defined(__AVX512F__) && TRTRNN_VECTOR_BYTES == 64
    return Floats::Values(_mm512_maskz_cvtph_ps(0xFFFF, __m256i(packed)));
#elif defined(__F16C__) && TRTRNN_VECTOR_BYTES == 32
    return Floats::Values(_mm256_cvtph_ps(__m128i(packed)));
#elif defined(TRTRNN_NEON)
    return Floats::Values(vcvt_f32_f16(float16x4_t(packed)));
#else
    const Words bits = __builtin_convertvector(packed, Words), magnitude = bits & 0x7FFF;
    const Words normal = (magnitude << 13) + kRebias;
    const Words tiny = Words(__builtin_convertvector(magnitude, Floats::Values) * 0x1p-24f);
    const Words wide = magnitude < 0x400 ? tiny : magnitude < 0x7C00 ? normal : normal + kRebias;
    return Floats::Values(wide | (bits & 0x8000) << 16);
#endif
}

TRTRNN_INLINE void store(Half* to, Floats x) {
#if defined(__AVX512F__) && TRTRNN_VECTOR_BYTES == 64
    const auto packed =
        HalfWords(_mm512_maskz_cvtps_ph(0xFFFF, x.values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__) && TRTRNN_VECTOR_BYTES == 32
    const auto packed = HalfWords(_mm256_cvtps_ph(x.values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TRTRNN_NEON)
    const auto packed = HalfWords(vcvt_f16_f32(x.values));
#else
    const Words bits = Words(x.values), magnitude = bits & 0x7FFFFFFF;
    // The last place of a float near 0.5 is 2^-24, the same as a subnormal float16's, so adding 0.5
    // does the rounding.
    const Words tiny = Words(Floats::Values(magnitude) + 0.5f) - 0x3F000000;
    const Words normal = (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const Words beyond = magnitude > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
    const Words narrow = magnitude < 0x38800000 ? tiny : magnitude < 0x47800000 ? normal : beyond;
    const auto packed = __builtin_convertvector(narrow | (bits >> 16 & 0x8000), HalfWords);
#endif
    write<Floats::kLanes>(&to->bits, packed);
}

// AddressSanitizer does not check masked instructions, so its builds use the portable versions
// below.
#if defined(__AVX512F__) && TRTRNN_VECTOR_BYTES == 64 && !defined(__SANITIZE_ADDRESS__)
TRTRNN_INLINE Floats load_first(const float* from, int count) {
    return Floats::Values(_mm512_maskz_loadu_ps((1 << count) - 1, from));
}

TRTRNN_INLINE void store_first(float* to, Floats x, int count) {
    _mm512_mask_storeu_ps(to, (1 << count) - 1, x.values);
}
#elif defined(__AVX2__) && TRTRNN_VECTOR_BYTES == 32 && !defined(__SANITIZE_ADDRESS__)
TRTRNN_INLINE __m256i mask_of_first(int count) { return __m256i(lane_numbers() < count); }

TRTRNN_INLINE Floats load_first(const float* from, int count) {
    return Floats::Values(_mm256_maskload_ps(from, mask_of_first(count)));
}

TRTRNN_INLINE void store_first(float* to, Floats x, int count) {
    _mm256_maskstore_ps(to, mask_of_first(count), x.values);
}
#elif defined(TRTRNN_NEON)
// NEON has no masks. Going lane by lane avoids a call, across which no vector register survives.
TRTRNN_INLINE Floats load_first(const float* from, int count) {
    Floats x = 0;
    TRTRNN_UNROLL
    for (int i = 0; i < Floats::kLanes; ++i)
        if (i < count) x.values[i] = from[i];
    return x;
}

TRTRNN_INLINE void store_first(float* to, Floats x, int count) {
    TRTRNN_UNROLL
    for (int i = 0; i < Floats::kLanes; ++i)
        if (i < count) to[i] = x.values[i];
}
#endif

// Loads a vector of which only `count` lanes, perhaps none, exist in memory. The others read as 0.
template <class T>
__attribute__((noinline)) Vec<State<T>> load_first(const T* from, int count) {
    T staged[Vec<State<T>>::kLanes] = {};
    std::memcpy(staged, from, count * sizeof(T));
    return load(staged);
}

template <class T>
__attribute__((noinline)) void store_first(T* to, Vec<State<T>> x, int count) {
    T staged[Vec<State<T>>::kLanes];
    store(staged, x);
    std::memcpy(to, staged, count * sizeof(T));
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
