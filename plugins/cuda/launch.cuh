// This file connects kernels to the GPU schedules. The build instantiates `run_on_cuda` for each
// kernel.
#pragma once

#include "core/op.h"
#include "cuda/columns.cuh"
#include "cuda/dense.cuh"
#include "cuda/tile.cuh"

namespace trtrnn {

template <class Kernel>
void run_on_cuda(const Call& call) {
    Kernel::with_cell(call, [&]<class Cell>(CellType<Cell>) { cuda::run(Cell(call), call); });
}

}  // namespace trtrnn
