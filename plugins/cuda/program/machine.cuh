// This is what the schedules of a program share: its tensors, the order of its instructions, and
// the meaning of those that work on single elements.
#pragma once

#include <algorithm>

#include "core/program/gpu_layout.h"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

namespace gpu = program::gpu;
using program::Opcode;

// This names one run of an instruction.
struct Cursor {
    int64_t step;
    int32_t index;

    constexpr bool operator!=(const Cursor& other) const {
        return index != other.index || step != other.step;
    }
};

// Every kernel of a call gets one of these.
struct Machine {
    struct Rows {
        void* first;
        int64_t pitch;  // This is 0 if all rows share one.
    };

    Rows memories[gpu::kMemories];
    const gpu::Instruction* code;
    gpu::Loop loop;
    int64_t steps, batch;
    int32_t dtype;
    bool is_reverse;

    constexpr void advance(Cursor& at) const {
        at.step += ++at.index == loop.end;
        if (at.index == loop.first || at.index == loop.end)
            at.index = at.step < steps ? loop.first : loop.end;
    }

    // Returns the row of a sequence or an output that holds a step of a batch row.
    TRTRNN_INLINE int64_t row_at(int64_t step, int64_t row) const {
        return (is_reverse ? steps - 1 - step : step) * batch + row;
    }

    template <class T>
    TRTRNN_INLINE T* start(const gpu::Operand& operand, int64_t row) const {
        const Rows& rows = memories[operand.memory];
        return static_cast<T*>(rows.first) + row * rows.pitch + operand.offset;
    }

    // Calls work(T{}) with the op's own type. Choosing it here lets three types share one kernel.
    template <class S, class Work>
    TRTRNN_INLINE void with_type(Work work) const {
        if constexpr (sizeof(S) == 4) {
            if (dtype == TRTRNN_FLOAT16) return work(Half{});
            if (dtype == TRTRNN_BFLOAT16) return work(BFloat16{});
        }
        work(S{});
    }
};

// This and `minimum` return NaN if either operand is one.
template <class S>
TRTRNN_INLINE S maximum(S a, S b) {
    return a > b || a != a ? a : b;
}

template <class S>
TRTRNN_INLINE S minimum(S a, S b) {
    return a < b || a != a ? a : b;
}

// The functions are the library's, since unlike an activation they must be right for any argument.
template <class S>
TRTRNN_INLINE S apply(Opcode op, S a, S b, S c) {
    switch (op) {
        case Opcode::exp: return std::exp(a);
        case Opcode::log: return std::log(a);
        case Opcode::sqrt: return std::sqrt(a);
        case Opcode::tanh: return std::tanh(a);
        case Opcode::sigmoid: return 1 / (1 + std::exp(-a));
        case Opcode::erf: return std::erf(a);
        case Opcode::sin: return std::sin(a);
        case Opcode::cos: return std::cos(a);
        case Opcode::floor: return std::floor(a);
        case Opcode::abs: return std::abs(a);
        case Opcode::add: return a + b;
        case Opcode::sub: return a - b;
        case Opcode::mul: return a * b;
        case Opcode::div: return a / b;
        case Opcode::maximum: return maximum(a, b);
        case Opcode::minimum: return minimum(a, b);
        case Opcode::less: return a < b;
        case Opcode::less_equal: return a <= b;
        case Opcode::equal: return a == b;
        case Opcode::sigmoid_grad: return a * b * (1 - b);
        case Opcode::tanh_grad: return a * (1 - b * b);
        // The product is rounded as in PyTorch, so that a threshold on the sum gives its spikes.
        case Opcode::mul_add: return rounded_product(a, b) + c;
        case Opcode::where: return a != 0 ? b : c;
        default: return a;
    }
}

// This is one batch row. Neighbouring elements of its frame lie kSpacing apart.
template <class S, int kSpacing = 1>
struct Row {
    const Machine& machine;
    int64_t row;
    S* frame;

    TRTRNN_INLINE S* start(const gpu::Operand& operand) const {
        return operand.memory == gpu::kFrame ? frame + operand.offset * kSpacing
                                             : machine.start<S>(operand, row);
    }

    // Computes element i of one line, for an instruction that is no reduction and no product.
    TRTRNN_INLINE void compute(const gpu::Instruction& instruction, int64_t step, int32_t line,
                               int32_t i) const {
        const auto within = [&](const gpu::Operand& operand) {
            return line * operand.outer_stride + i * operand.inner_stride;
        };
        const auto element = [&](const gpu::Operand& operand) -> S& {
            return start(operand)[within(operand)];
        };
        const auto in_tensor = [&]<class T>(T, const gpu::Operand& operand, int64_t at) {
            return machine.start<T>(operand, machine.row_at(at, row)) + within(operand);
        };
        const Opcode op = instruction.op;
        const gpu::Operand &result = instruction.result, *operands = instruction.operands;
        if (op == Opcode::load) {
            machine.with_type<S>([&](auto type) {
                // Nothing else hides the latency of memory, so the next step's load starts now.
                if (step + 1 < machine.steps)
                    prefetch_global(in_tensor(type, operands[0], step + 1));
                element(result) = widen(*in_tensor(type, operands[0], step));
            });
        } else if (op == Opcode::store) {
            machine.with_type<S>(
                [&](auto type) { narrow(*in_tensor(type, result, step), element(operands[0])); });
        } else if (op == gpu::kSetNumber) {
            element(result) = S(instruction.number);
        } else {
            element(result) = apply<S>(op, element(operands[0]),
                                       program::arity(op) > 1 ? element(operands[1]) : 0,
                                       program::arity(op) > 2 ? element(operands[2]) : 0);
        }
    }
};

}  // namespace trtrnn::cuda
