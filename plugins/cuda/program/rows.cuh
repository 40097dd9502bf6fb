// In this schedule a block takes a few rows through the program, and its threads share each
// instruction. Thread t computes elements t, t + blockDim.x and so on of every elementwise result,
// which the barriers in the code rely on.
#pragma once

#include "cuda/program/machine.cuh"

namespace trtrnn::cuda {

constexpr int kMostProgramThreads = 512, kMostProgramRows = 4;

template <class S>
struct RowBlock {
    const Machine& machine;
    int64_t first_row;
    int rows;
    S* frames;

    TRTRNN_INLINE void run(const gpu::Instruction& instruction, int64_t step) const {
        if (instruction.op == Opcode::product)
            return machine.with_type<S>([&]<class T>(T) { multiply<T>(instruction); });
        TRTRNN_KEEP_LOOP
        for (int r = 0; r < rows; ++r)
            instruction.folds() ? reduce(instruction, row(r)) : map(instruction, row(r), step);
    }

private:
    TRTRNN_INLINE Row<S> row(int r) const {
        return {machine, first_row + r, frames + r * machine.memories[gpu::kFrame].pitch};
    }

    static TRTRNN_INLINE void map(const gpu::Instruction& instruction, Row<S> row, int64_t step) {
        TRTRNN_KEEP_LOOP
        for (uint32_t at = threadIdx.x; at < uint32_t(instruction.width()); at += blockDim.x) {
            const uint32_t line = instruction.outer > 1 ? at / instruction.inner : 0;
            row.compute(instruction, step, line, at - line * instruction.inner);
        }
    }

    // Calls work(element, part, stores) on each of the lanes that share an element of the result.
    // Lanes past the end repeat the last element, so that the whole warp reaches the shuffles.
    template <class Work>
    static TRTRNN_INLINE void share(const gpu::Instruction& instruction, Work work) {
        const int lane = threadIdx.x % kWarp, in_warp = kWarp / instruction.lanes;
        const int width = instruction.width(), in_block = blockDim.x / kWarp * in_warp;
        TRTRNN_KEEP_LOOP
        for (int first = threadIdx.x / kWarp * in_warp; first < width; first += in_block)
            work(std::min(first + lane % in_warp, width - 1), lane / in_warp,
                 lane < in_warp && first + lane < width);
    }

    // Combines the parts of an element. Only the lane of the first part gets the whole.
    template <class Combine>
    static TRTRNN_INLINE S whole(const gpu::Instruction& instruction, S part, Combine combine) {
        for (int distance = kWarp / 2; distance * instruction.lanes >= kWarp; distance /= 2)
            part = combine(part, __shfl_down_sync(~0u, part, distance));
        return part;
    }

    static TRTRNN_INLINE void reduce(const gpu::Instruction& instruction, Row<S> row) {
        const gpu::Operand& operand = instruction.operands[0];
        const bool is_sum = instruction.op == Opcode::sum;
        const auto combine = [&](S a, S b) { return is_sum ? a + b : maximum(a, b); };
        share(instruction, [&](int line, int part, bool stores) {
            const S* const from = row.start(operand) + line * operand.outer_stride;
            S total = is_sum ? 0 : -INFINITY;
            for (int i = part; i < instruction.inner; i += instruction.lanes)
                total = combine(total, from[i * operand.inner_stride]);
            total = whole(instruction, total, combine);
            if (stores) row.start(instruction.result)[line] = total;
        });
    }

    // Each weight is read once for all the block's rows.
    template <class T>
    TRTRNN_INLINE void multiply(const gpu::Instruction& instruction) const {
        const gpu::Operand &input = instruction.operands[0], &matrix = instruction.operands[1];
        const int inputs = instruction.inner, outputs = instruction.line_width();
        const int64_t pitch = machine.memories[input.memory].pitch;
        share(instruction, [&](int element, int part, bool stores) {
            const int line = element / outputs, block = line / instruction.lines_in_block;
            const T* const weights = machine.start<T>(matrix, 0) + block * inputs * outputs +
                                     element % outputs * matrix.outer_stride;
            const S* const from = row(0).start(input) + line * input.outer_stride;
            S sums[kMostProgramRows] = {};
            for (int i = part; i < inputs; i += instruction.lanes) {
                const S weight = widen(weights[i * matrix.inner_stride]);
                TRTRNN_UNROLL
                for (int r = 0; r < kMostProgramRows; ++r)
                    if (r < rows) sums[r] += weight * from[r * pitch + i];
            }
            TRTRNN_UNROLL
            for (int r = 0; r < kMostProgramRows; ++r) {
                if (r >= rows) break;
                const S sum = whole(instruction, sums[r], [](S a, S b) { return a + b; });
                if (stores) row(r).start(instruction.result)[element] = sum;
            }
        });
    }
};

// Runs from one cursor up to another. Frames in shared memory last only as long as the launch.
template <class S>
__global__ void __launch_bounds__(kMostProgramThreads, 1)
    program_rows(const __grid_constant__ Machine machine, int rows, bool has_shared_frames,
                 Cursor first, Cursor end) {
    const int64_t first_row = int64_t(blockIdx.x) * rows;
    const RowBlock<S> block{
        machine, first_row, int(std::min<int64_t>(rows, machine.batch - first_row)),
        has_shared_frames ? dynamic_shared_memory<S>()
                          : machine.start<S>({gpu::kFrame, 0, 0, 0}, first_row)};
    for (Cursor at = first; at != end; machine.advance(at)) {
        const gpu::Instruction instruction = machine.code[at.index];
        if (instruction.waits) __syncthreads();
        block.run(instruction, at.step);
    }
}

}  // namespace trtrnn::cuda
