// The activations are written once, for both cpu::Vec and cuda::Pack. Each of those types supplies
// arithmetic, exp2, reciprocal and if_less(a, b, then, otherwise).
#pragma once

#if defined(__CUDACC__)
#define TRTRNN_INLINE __device__ __forceinline__
#define TRTRNN_UNROLL _Pragma("unroll")
#define TRTRNN_UNROLL_16 _Pragma("unroll 16")
#define TRTRNN_KEEP_LOOP _Pragma("unroll 1")
#elif defined(TRTRNN_QUICK_BUILD)  // Tests set this, since compiling dominates their time.
#define TRTRNN_INLINE inline
#define TRTRNN_FLATTEN
#define TRTRNN_UNROLL
#define TRTRNN_UNROLL_TWICE
#define TRTRNN_UNROLL_16
#define TRTRNN_KEEP_LOOP
#else
#define TRTRNN_INLINE inline __attribute__((always_inline))
#define TRTRNN_FLATTEN __attribute__((flatten))
#define TRTRNN_UNROLL _Pragma("GCC unroll 16")
#define TRTRNN_UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

namespace trtrnn {

// sigmoid(x) = base2_sigmoid(kSigmoidScale * x). A cell whose speed is set by the latency of a
// sigmoid folds the scale into the operands beforehand.
constexpr double kSigmoidScale = -1.4426950408889634;

template <class R>
TRTRNN_INLINE R base2_sigmoid(R scaled) {
    return reciprocal(1 + exp2(scaled));
}

template <class R>
TRTRNN_INLINE R sigmoid(R x) {
    return base2_sigmoid(R(kSigmoidScale) * x);
}

// Computes tanh from the exponential, except near 0, where that form loses precision and the Taylor
// series is used.
template <class R>
TRTRNN_INLINE R tanh(R x) {
    constexpr double kSeriesBelow = sizeof(typename R::Scalar) == 8 ? 0.02 : 0.3;
    const R square = x * x;
    const R tail = R(2. / 15) + square * (R(-17. / 315) + square * R(62. / 2835));
    const R series = x + x * square * (R(-1. / 3) + square * tail);
    const R exponential = 2 * base2_sigmoid(R(2 * kSigmoidScale) * x) - 1;
    return if_less(square, R(kSeriesBelow * kSeriesBelow), series, exponential);
}

enum class Activation { identity, tanh, relu };

template <class R>
TRTRNN_INLINE R activate(Activation activation, R x) {
    if (activation == Activation::identity) return x;
    return activation == Activation::tanh ? tanh(x) : if_less(x, R(0), R(0), x);
}

// Returns the activation's derivative, given its output y.
template <class R>
TRTRNN_INLINE R slope(Activation activation, R y) {
    if (activation == Activation::identity) return 1;
    return activation == Activation::tanh ? 1 - y * y : if_less(R(0), y, R(1), R(0));
}

}  // namespace trtrnn
