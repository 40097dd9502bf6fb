// This file lays out a program's packed weights and its workspace on the CPU. Nothing here depends
// on the instruction set or on the number of threads, and the workspace stops growing after one
// chunk of steps.
#pragma once

#include "core/plan.h"
#include "core/program/lowered.h"

namespace trtrnn::program {

// Each block of a packed matrix has `columns * depth` elements. One in int8 then has three floats
// for each column of each block: its bias, its scale and its total.
struct PackedMatrix {
    int64_t offset;  // This counts elements of the weights' type.
    int64_t columns, depth;
    // A small int8 matrix is packed as float32, which is faster from L1 and more accurate.
    bool is_widened;
};

// This holds what follows from the program alone.
struct CpuProfile {
    std::vector<PackedMatrix> packed;
    int64_t packed_size = 0;
    // One row takes this many multiplications in a step: in the loop's products, in the largest of
    // those that threads may share, and in the products on whole chunks.
    int64_t loop_products = 0, shared_product = 0, chunk_products = 0;
    // The products in the loop, and those on whole chunks, read this many weights.
    int64_t loop_weights = 0, chunk_weights = 0;
    // The other instructions read this many elements of one row in a step.
    int64_t elements = 0;

    CpuProfile(const Lowered& program, bool is_int8);
};

struct CpuLayout {
    static constexpr int64_t kAlignment = 64;
    // A product on a whole chunk takes about this many rows at once, from several steps. More rows
    // would read the weights less often, but push them out of L2.
    static constexpr int64_t kChunkRows = 96;

    int32_t weight_type;
    // This is false if the call is too short to repay packing.
    bool packs;
    // Up to this many threads may work on the same rows, each in frames of its own.
    int64_t most_parts;
    // The chunk region has room for this many steps of each batch row. It is at least 1.
    int64_t chunk_steps;
    // These distances between rows, and the offsets of the regions, count elements of a state.
    int64_t frame_pitch, chunk_pitch, exchange_pitch, constants_pitch;
    int64_t frames, chunk, exchange, constants, numbers, packed;
    // The frames of two parts lie this far apart, and so do the exchange buffers of two steps.
    int64_t part_stride, exchange_stride;
    int64_t packed_bytes, workspace_bytes;

    CpuLayout(const Lowered& program, const CpuProfile& profile, const Plan& plan);

    template <class T>
    static T* aligned(const void* base) {
        return reinterpret_cast<T*>(round_up(intptr_t(base), kAlignment));
    }
};

}  // namespace trtrnn::program
