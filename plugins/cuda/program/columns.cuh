// In this schedule a thread takes one column of one row through all of time, and waits for no
// other.
#pragma once

#include "cuda/program/machine.cuh"

namespace trtrnn::cuda {

// Small blocks spread a few thousand columns over all the multiprocessors.
constexpr int kProgramColumnThreads = 64;

// The threads' frames are interleaved in shared memory, so that a warp's accesses never conflict.
// A value of width 1 is stored by all the threads of its row, which agree on it.
template <class S>
__global__ void __launch_bounds__(kProgramColumnThreads)
    program_columns(const __grid_constant__ Machine machine, int32_t width, Cursor end) {
    const int64_t thread = int64_t(blockIdx.x) * kProgramColumnThreads + threadIdx.x;
    const Row<S, kProgramColumnThreads> row{machine, thread / width,
                                            dynamic_shared_memory<S>() + threadIdx.x};
    if (row.row >= machine.batch) return;
    const int32_t column = int32_t(thread - row.row * width);
    for (Cursor at{}; at != end; machine.advance(at)) {
        const gpu::Instruction instruction = machine.code[at.index];
        row.compute(instruction, at.step, 0, column);
    }
}

}  // namespace trtrnn::cuda
