// A lowered program is a flat list of instructions on places in memory, which an interpreter runs
// with no further analysis. Offsets, sizes and strides count elements.
#pragma once

#include "core/program/program.h"

namespace trtrnn::program {

// Sequences, matrices and outputs arrive in up to this many tensors each, which are called slots.
// Item i is in slot i, and the last slot holds all the rest, joined.
constexpr int kMostSlots = 6;

// The regions before `sequences` hold the type of the arithmetic, and the others the op's own type.
enum class Region : uint8_t {
    frame,      // This holds a row's states, and the values that live within one stage.
    chunk,      // This holds the values that pass between stages, for each row and step of a chunk.
    exchange,   // This holds the results of the loop's large products, which threads may share.
    constants,  // This is laid out as a row of the input of that name.
    numbers,
    sequences,
    outputs
};

struct Place {
    Region region;
    uint8_t slot;  // Only the sequences and the outputs have more than one.
    int32_t offset;

    bool operator==(const Place&) const = default;
};

struct Operand : Place {
    int32_t outer_stride, inner_stride;
};

// An instruction reads `outer` lines of `inner` elements from each operand, and writes a contiguous
// result. An elementwise one has inner strides of 0 or 1, and its result may lie exactly on a
// contiguous operand. No other result overlaps an operand. There is no join, and five ops are new:
//
//   copy      is elementwise
//   gather    copies one operand that has any strides
//   load      converts one line from a sequence
//   store     converts one line to an output
//   spill     copies one line from the loop to the chunk
//
// Only a load reads a sequence, and only a store writes an output. Within a step every load comes
// before every store, except for the stores of the states that enter it.
struct Instruction {
    Opcode op;
    uint8_t broadcasts;  // Bit i is set if operand i has an inner stride of 0.
    int16_t matrix;
    int32_t outer, inner;
    Place result;
    Operand operands[3];
};

// A chunk of steps goes through one stage after another.
struct Stage {
    enum Kind {
        loop,     // This runs step by step, and alone reads and updates the states.
        steps,    // This runs for each step, in any order.
        product,  // This is one product within the chunk region, for all the steps at once.
    };

    Kind kind;
    std::vector<Instruction> instructions;
};

struct StoredMatrix : Matrix {
    int32_t slot, offset;
    int32_t first_scale;  // In int8, each block has one scale for each output, from here on.
    bool is_used;
};

// A state lies at `in_frame` in the frame, and at `in_tensor` in a row of h0 and of h.
struct StatePlace {
    int32_t in_frame, in_tensor, width;
};

// For a GPU there is a single stage, and neither a chunk nor an exchange region.
enum class Target { cpu, gpu };

// On the CPU, a result has room for whole vectors, and a product's for whole panels, of any width.
constexpr int32_t kVectorRoom = 16, kPanelRoom = 32;

struct Lowered {
    std::vector<Stage> stages;
    std::vector<StatePlace> states;
    std::vector<StoredMatrix> matrices;
    std::vector<double> numbers;
    // One row has this many elements in each region and tensor.
    int32_t frame_width = 0, chunk_width = 0, exchange_width = 0;
    int32_t constants_width = 0, states_width = 0;
    int32_t sequence_widths[kMostSlots] = {}, output_widths[kMostSlots] = {};
    int32_t weight_sizes[kMostSlots] = {}, scale_count = 0;
};

Lowered lower(const Program& program, Target target, int slots);

}  // namespace trtrnn::program
