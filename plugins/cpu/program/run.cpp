// This file prepares the workspace of a program, and divides its rows among threads.
#include "cpu/program/interpreter.h"
#include "cpu/work_split.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace programs {

using program::Cell;
using program::CpuLayout;

// An element of an elementwise instruction takes about as long as this many multiplications.
constexpr int64_t kElementCost = 4;
// Any work beyond this keeps every thread busy, and more could overflow.
constexpr int64_t kMostWork = int64_t(1) << 40;
// Without a product in the loop, a tile has as many rows as have frames of this size, so that they
// stay in L1 from step to step.
constexpr int64_t kTileBytes = 16 << 10;

inline Workload workload_of(const Call& call, const CpuLayout& layout) {
    const program::CpuProfile& profile = Cell::of(call).profile;
    const int64_t products = profile.loop_products + profile.chunk_products;
    // The products on whole chunks read their weights once for each.
    const int64_t read = profile.loop_weights + profile.chunk_weights / layout.chunk_steps;
    const int64_t work =
        products / (layout.weight_type == TRTRNN_INT8 ? 2 : 1) + kElementCost * profile.elements;
    return {.steps = Cell::steps(call),
            .batch = Cell::batch(call),
            .directions = 1,
            .weights = std::min(work, kMostWork),
            .weight_bytes = read * size_of(layout.weight_type),
            .steps_per_stage = layout.chunk_steps,
            .most_rows = CpuLayout::kChunkRows};
}

// Returns among how many parts the loop's large products are divided. It is one if they are too
// short to repay waiting for each other.
inline int loop_parts(const Call& call, const CpuLayout& layout, const WorkSplit& split) {
    const int64_t product = std::min(Cell::of(call).profile.shared_product, kMostWork);
    const int64_t work = split.batch / split.ranges * product;
    const int64_t grain = WorkSplit::kStageGrain * (layout.weight_type == TRTRNN_INT8 ? 2 : 1);
    return int(std::clamp<int64_t>(work / grain, 1, split.parts));
}

// The kernels read whole vectors, so the constants and the numbers need padded copies.
template <class S>
void copy_constants(const Call& call, const CpuLayout& layout) {
    const program::Lowered& lowered = Cell::of(call).for_cpu;
    S* const workspace = CpuLayout::aligned<S>(call.workspace);
    std::ranges::copy(lowered.numbers, workspace + layout.numbers);
    const int64_t width = lowered.constants_width;
    for (int64_t row = 0; width > 0 && row < call.size("constants", "batch"); ++row)
        std::copy_n(call.data<S>("constants") + row * width, width,
                    workspace + layout.constants + row * layout.constants_pitch);
}

template <class S>
void run(const Call& call, const InstructionKernels<S>& kernels) {
    const CpuLayout& layout = call.memo<CpuLayout>();
    const program::CpuProfile& profile = Cell::of(call).profile;
    WorkSplit split(call.executor, workload_of(call, layout));
    split.parts = int(std::min<int64_t>(split.parts, layout.most_parts));
    const int sharing = loop_parts(call, layout, split);
    if (sharing > 1 || profile.chunk_products == 0) split.parts = sharing;

    const void* packed = call.executor.prepared;
    const bool packs = !packed && layout.packs && layout.packed_bytes > 0;
    if (packs) packed = CpuLayout::aligned<S>(call.workspace) + layout.packed;
    const Matrices matrices(call, CpuLayout::aligned<char>(packed));
    if (packs) {
        const int64_t threads =
            std::min(useful_threads(call.executor, profile.packed_size, WorkSplit::kStageGrain),
                     split.threads);
        parallel_for(call.executor, threads, threads,
                     [&](int64_t part) { matrices.pack({int(part), int(threads)}); });
    }
    copy_constants<S>(call, layout);

    const int64_t most_rows =
        profile.loop_products > 0
            ? CpuLayout::kChunkRows
            : std::max<int64_t>(kTileBytes / (layout.frame_pitch * sizeof(S)), 1);
    split.run(call.executor, [&](const RowRange& range, Member& member) {
        for (int64_t row = range.first; row < range.end; row += most_rows) {
            // A tile has the memory of the whole range, so one with fewer rows takes more steps.
            const int64_t rows = std::min(most_rows, range.end - row);
            const int64_t chunk_steps = layout.chunk_steps * (range.end - range.first) / rows;
            const RowTile tile{row, rows, range.first, chunk_steps, split.parts, sharing > 1};
            Interpreter<S>(call, kernels, matrices, tile).run(member);
        }
    });
}

}  // namespace programs
}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu

namespace trtrnn {

template <>
void run_on_cpu<program::ProgramKernel, cpu::kLevel>(const Call& call) {
    if (call.preparing)
        return cpu::Matrices(call, program::CpuLayout::aligned<char>(call.preparing)).pack({});
    if (program::Cell::batch(call) == 0) return;
    with_type(call.dtype(),
              [&]<class T>(T) { cpu::programs::run(call, cpu::instruction_kernels<T>()); });
}

}  // namespace trtrnn
