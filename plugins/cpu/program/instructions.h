// This file declares the kernels of all of a program's instructions but the product.
#pragma once

#include "core/program/lowered.h"
#include "cpu/memory.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

using program::Instruction;
using program::Opcode;
using program::Region;

// This says where some batch rows have their values at one step.
template <class S>
struct Regions {
    struct Rows {
        S* first;
        int64_t pitch;
    };
    struct Slot {
        void* data;
        int64_t width;
    };

    Rows regions[int(Region::sequences)];
    Slot sequences[program::kMostSlots], outputs[program::kMostSlots];
    // This is time * batch + row for the first row, and `step_stride` leads to the next step's.
    int64_t position, step_stride;
    // Threads that compute the same rows each store and spill their own share of a line.
    int part = 0, parts = 1;

    Rows& operator[](Region region) { return regions[int(region)]; }
    int64_t pitch(const program::Place& place) const { return regions[int(place.region)].pitch; }
    S* at(const program::Place& place, int64_t row) const {
        return regions[int(place.region)].first + place.offset + row * pitch(place);
    }
};

// A kernel runs one instruction on the rows from `first` to `end`. It may read up to a vector past
// an operand in a region, and write back what it read past its result.
template <class S>
using InstructionKernel = void (*)(const Instruction&, const Regions<S>&, int64_t first,
                                   int64_t end);

// A table has a kernel for each op and each choice of operands that broadcast.
template <class S>
using InstructionKernels = std::array<std::array<InstructionKernel<S>, 8>, int(Opcode::input)>;

// Returns the table for sequences of type T.
template <class T>
const InstructionKernels<State<T>>& instruction_kernels();

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
