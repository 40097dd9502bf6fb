// These are the kernels of a program's elementwise instructions.
#pragma once

#include "cpu/program/functions.h"
#include "cpu/program/instructions.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace instructions {

template <Opcode kOp, class S>
TRTRNN_INLINE Vec<S> apply(Vec<S> a) {
    if constexpr (kOp == Opcode::copy) return a;
    if constexpr (kOp == Opcode::exp) return functions::exp(a);
    if constexpr (kOp == Opcode::log) return functions::log(a);
    if constexpr (kOp == Opcode::sqrt) return functions::sqrt(a);
    if constexpr (kOp == Opcode::tanh) return functions::tanh(a);
    if constexpr (kOp == Opcode::sigmoid) return functions::sigmoid(a);
    if constexpr (kOp == Opcode::erf) return functions::erf(a);
    if constexpr (kOp == Opcode::sin) return functions::each_lane<S>(a, std::sin);
    if constexpr (kOp == Opcode::cos) return functions::each_lane<S>(a, std::cos);
    if constexpr (kOp == Opcode::floor) return functions::floor(a);
    if constexpr (kOp == Opcode::abs) return functions::abs(a);
}

template <Opcode kOp, class S>
TRTRNN_INLINE Vec<S> apply(Vec<S> a, Vec<S> b) {
    const auto one = Vec<S>(1).values, zero = Vec<S>(0).values;
    if constexpr (kOp == Opcode::add) return a + b;
    if constexpr (kOp == Opcode::sub) return a - b;
    if constexpr (kOp == Opcode::mul) return a * b;
    if constexpr (kOp == Opcode::div) return a / b;
    if constexpr (kOp == Opcode::maximum) return functions::maximum(a, b);
    if constexpr (kOp == Opcode::minimum) return functions::minimum(a, b);
    if constexpr (kOp == Opcode::less) return a.values < b.values ? one : zero;
    if constexpr (kOp == Opcode::less_equal) return a.values <= b.values ? one : zero;
    if constexpr (kOp == Opcode::equal) return a.values == b.values ? one : zero;
    if constexpr (kOp == Opcode::sigmoid_grad) return a * b * (1 - b);
    if constexpr (kOp == Opcode::tanh_grad) return a * (1 - b * b);
}

// The product is rounded as PyTorch rounds it, so that a threshold on the sum gives the same
// spikes.
template <Opcode kOp, class S>
TRTRNN_INLINE Vec<S> apply(Vec<S> a, Vec<S> b, Vec<S> c) {
    if constexpr (kOp == Opcode::mul_add) return functions::rounded(a * b) + c;
    if constexpr (kOp == Opcode::where) return a.values != 0 ? b.values : c.values;
}

// Returns `a` in the first `count` lanes, and `b` in the others.
template <class S>
TRTRNN_INLINE Vec<S> first_lanes(int count, Vec<S> a, Vec<S> b) {
    const auto lanes = []<int... I>(std::integer_sequence<int, I...>) {
        return typename Vec<S>::Values{I...};
    }(std::make_integer_sequence<int, Vec<S>::kLanes>{});
    return if_less(Vec<S>(lanes), Vec<S>(S(count)), a, b);
}

// This is an operand's line, which gives a vector at any position.
template <class S, bool kBroadcasts>
struct Line {
    const S* start;
    TRTRNN_INLINE Vec<S> operator[](int64_t i) const { return load(start + i); }
};

template <class S>
struct Line<S, true> {
    Vec<S> value;
    TRTRNN_INLINE Line(const S* start) : value(*start) {}
    TRTRNN_INLINE Vec<S> operator[](int64_t) const { return value; }
};

// Sizes are usually multiples of this, and so is the last axis of a state with two.
constexpr int kBlock = 16;

template <Opcode kOp, class S, class... Lines>
TRTRNN_INLINE void apply_to_block(S* to, int64_t start, Lines... lines) {
    constexpr int N = Vec<S>::kLanes;
    Vec<S> results[kBlock / N];
    TRTRNN_UNROLL
    for (int i = 0; i < kBlock / N; ++i) results[i] = apply<kOp>(lines[start + i * N]...);
    TRTRNN_UNROLL
    for (int i = 0; i < kBlock / N; ++i) store(to + start + i * N, results[i]);
}

// The last vector is blended into memory, because a masked store is slow on AMD's CPUs.
template <Opcode kOp, class S, class... Lines>
TRTRNN_INLINE void apply_to_line(S* to, int64_t size, Lines... lines) {
    constexpr int N = Vec<S>::kLanes;
    int64_t i = 0;
    for (; i + N <= size; i += N) store(to + i, apply<kOp>(lines[i]...));
    if (i < size) store(to + i, first_lanes(int(size - i), apply<kOp>(lines[i]...), load(to + i)));
}

// `I` counts the operands.
template <class S, Opcode kOp, int kBroadcasts, int... I>
class Elementwise {
public:
    // Most instructions are one short line of whole blocks, for which setting up the general loops
    // would take longer than the work.
    static void run(const Instruction& instruction, const Regions<S>& regions, int64_t row,
                    int64_t end) {
        const int64_t size = instruction.inner;
        if (!kHasBlocks || instruction.outer != 1 || size % kBlock != 0)
            return run_lines(instruction, regions, row, end);
        do {
            run_blocks(regions.at(instruction.result, row), size,
                       LineOf<I>{regions.at(instruction.operands[I], row)}...);
        } while (++row < end);
    }

private:
    // Code for blocks would gain nothing where the C library does the work.
    static constexpr bool kHasBlocks = sizeof(S) == 4 && kOp != Opcode::sin && kOp != Opcode::cos;

    template <int kOperand>
    using LineOf = Line<S, (kBroadcasts >> kOperand & 1)>;

    static TRTRNN_INLINE void run_blocks(S* to, int64_t size, LineOf<I>... lines) {
        int64_t i = 0;
        do apply_to_block<kOp>(to, i, lines...);
        while ((i += kBlock) < size);
    }

    __attribute__((noinline)) static void run_lines(const Instruction& instruction,
                                                    const Regions<S>& regions, int64_t row,
                                                    int64_t end) {
        const int64_t outer = instruction.outer, inner = instruction.inner;
        const int64_t strides[] = {instruction.operands[I].outer_stride...};
        for (; row < end; ++row) {
            S* to = regions.at(instruction.result, row);
            const S* from[] = {regions.at(instruction.operands[I], row)...};
            const S* const last = to + outer * inner;
            if (kHasBlocks && inner == kBlock) {
                for (; to != last; to += kBlock, ((from[I] += strides[I]), ...))
                    apply_to_block<kOp>(to, 0, LineOf<I>{from[I]}...);
            } else {
                for (; to != last; to += inner, ((from[I] += strides[I]), ...))
                    apply_to_line<kOp>(to, inner, LineOf<I>{from[I]}...);
            }
        }
    }
};

// Returns the kernel of an op for one choice of operands that broadcast, or null if there is none.
template <class S, Opcode kOp, int kBroadcasts>
consteval InstructionKernel<S> elementwise_kernel() {
    if constexpr (!is_elementwise(kOp) || kBroadcasts >> arity(kOp) != 0) {
        return nullptr;
    } else {
        return []<int... I>(std::integer_sequence<int, I...>) {
            return &Elementwise<S, kOp, kBroadcasts, I...>::run;
        }(std::make_integer_sequence<int, arity(kOp)>{});
    }
}

}  // namespace instructions
}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
