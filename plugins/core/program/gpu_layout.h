// This file lays out a program for a GPU: the code that its kernels interpret, and its workspace.
#pragma once

#include <optional>

#include "core/program/lowered.h"

namespace trtrnn::program::gpu {

// An operand lies in one of these. The last three have one for each slot, and hold the op's own
// type. The others hold the type of the arithmetic.
enum Memory : int32_t {
    kFrame,
    kConstants,
    kInitialStates,
    kFinalStates,
    kSequences,
    kOutputs = kSequences + kMostSlots,
    kWeights = kOutputs + kMostSlots,
    kMemories = kWeights + kMostSlots
};

struct Operand {
    int32_t memory, offset, outer_stride, inner_stride;
};

// This op sets its result to the instruction's number.
constexpr Opcode kSetNumber = Opcode::input;

// The ops are those of lowered.h, except that a copy takes any strides. A product's second operand
// is its matrix, with the strides between its outputs and between its inputs.
struct alignas(16) Instruction {
    Opcode op;
    // If this is set, the block's threads must all finish the earlier instructions first.
    bool waits;
    // This many lanes of a warp share each element of a reduction or a product.
    uint8_t lanes;
    int32_t outer, inner;
    int32_t lines_in_block;  // A product gives this many lines to each block of its matrix.
    Operand result;
    union {
        Operand operands[3];
        double number;
    };

    constexpr bool folds() const { return op >= Opcode::sum && op <= Opcode::product; }
    // Returns the number of elements in each line of the result, and in all of it.
    constexpr int32_t line_width() const { return result.outer_stride; }
    constexpr int32_t width() const { return outer * line_width(); }
};

// The instructions before `first` run once and set up the frame. Those from `end` on run once too,
// and store the final states. None of the three parts is empty.
struct Loop {
    int32_t first, end;
};

struct Code {
    std::vector<Instruction> instructions;
    Loop loop;
    int32_t frame_width;
};

// In this code a frame belongs to one of a row's `width` columns, and an instruction has one line.
struct ColumnCode : Code {
    int32_t width;
};

struct Layout {
    Code by_rows;
    std::optional<ColumnCode> by_columns;
    // No instruction of `by_rows` has work for more threads than this.
    int64_t useful_threads = 1;

    explicit Layout(const Lowered& program);

    // The workspace holds the code, and then a frame for each row.
    size_t code_bytes() const;
    size_t workspace_bytes(int64_t batch, int32_t dtype) const;
};

// Returns nothing unless each column of a row can be computed without the others.
std::optional<ColumnCode> split_into_columns(const Code& code, const Lowered& program);

}  // namespace trtrnn::program::gpu
