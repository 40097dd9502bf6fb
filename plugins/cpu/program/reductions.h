// These are the kernels that reduce each line of a view to its sum or to its maximum.
#pragma once

#include "cpu/program/elementwise.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace instructions {

// kOp is the elementwise op that combines two elements.
template <class S, Opcode kOp>
class Reduction {
public:
    static void run(const Instruction& instruction, const Regions<S>& regions, int64_t first,
                    int64_t end) {
        const program::Operand& operand = instruction.operands[0];
        const int64_t outer = instruction.outer, inner = instruction.inner;
        const int64_t across = operand.outer_stride, along = operand.inner_stride;
        for (int64_t row = first; row < end; ++row) {
            S* const to = regions.at(instruction.result, row);
            const S* const from = regions.at(operand, row);
            int64_t line = 0;
            if (along == 1) {
                for (; line + N <= outer; line += N)
                    store(to + line, fold_lines<N>(from + line * across, across, inner));
                for (; line < outer; ++line)
                    to[line] = fold_lanes(fold_line(from + line * across, inner));
            } else if (across == 1) {
                for (; line < outer; line += N)
                    store(to + line, first_lanes(int(outer - line), fold(from + line, along, inner),
                                                 load(to + line)));
            } else {
                for (; line < outer; ++line)
                    to[line] = fold_strided(from + line * across, along, inner);
            }
        }
    }

private:
    using R = Vec<S>;
    static constexpr int N = R::kLanes;
    static constexpr S kNeutral = kOp == Opcode::add ? 0 : -std::numeric_limits<S>::infinity();

    // A lane's partner is kDistance lanes away. Of two partners, the lower takes its own lane of
    // the first vector, and the upper its own of the second.
    template <int kDistance>
    struct Partner {
        static constexpr unsigned lane(int i) { return i ^ kDistance; }
    };
    template <int kDistance>
    struct Blend {
        static constexpr unsigned lane(int i) { return i & kDistance ? i + N : i; }
    };

    // Combines `count` vectors that lie `stride` apart. Four chains hide the latency.
    static TRTRNN_INLINE R fold(const S* from, int64_t stride, int64_t count) {
        R total = kNeutral;
        if (count >= 4) {
            R b = kNeutral, c = kNeutral, d = kNeutral;
            for (; count >= 4; count -= 4, from += 4 * stride) {
                total = apply<kOp>(total, load(from));
                b = apply<kOp>(b, load(from + stride));
                c = apply<kOp>(c, load(from + 2 * stride));
                d = apply<kOp>(d, load(from + 3 * stride));
            }
            total = apply<kOp>(apply<kOp>(total, b), apply<kOp>(c, d));
        }
        for (; count > 0; --count, from += stride) total = apply<kOp>(total, load(from));
        return total;
    }

    // Combines a contiguous line into one vector.
    static TRTRNN_INLINE R fold_line(const S* from, int64_t size) {
        if (size == 2 * N) return apply<kOp>(load(from), load(from + N));
        const int64_t whole = size / N;
        const R total = fold(from, N, whole);
        if (whole * N == size) return total;
        return apply<kOp>(total, first_lanes(int(size % N), load(from + whole * N), R(kNeutral)));
    }

    template <int kDistance = N / 2>
    static TRTRNN_INLINE S fold_lanes(R x) {
        x = apply<kOp>(x, shuffle<Partner<kDistance>>(x, x));
        if constexpr (kDistance > 1) return fold_lanes<kDistance / 2>(x);
        return x.values[0];
    }

    // Folds kLines lines, so that lane i holds a part of line i % kLines. With N lines it holds the
    // whole, which takes one shuffle for each line.
    template <int kLines>
    static TRTRNN_INLINE R fold_lines(const S* from, int64_t stride, int64_t size) {
        if constexpr (kLines == 1) {
            return fold_line(from, size);
        } else {
            constexpr int kHalf = kLines / 2;
            const R low = fold_lines<kHalf>(from, stride, size);
            const R high = fold_lines<kHalf>(from + kHalf * stride, stride, size);
            const R others = shuffle<Blend<kHalf>>(high, low);
            return apply<kOp>(shuffle<Blend<kHalf>>(low, high),
                              shuffle<Partner<kHalf>>(others, others));
        }
    }

    static S fold_strided(const S* from, int64_t stride, int64_t count) {
        R total = kNeutral;
        for (int64_t i = 0; i < count; ++i) total = apply<kOp>(total, R(from[i * stride]));
        return total.values[0];
    }
};

}  // namespace instructions
}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
