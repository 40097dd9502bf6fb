// Joins kernels to the GPU schedules. Each kernel's file instantiates this.
#pragma once

#include "core/op.h"
#include "cuda/columns.cuh"
#include "cuda/dense.cuh"
#include "cuda/tile.cuh"

namespace trtrnn {

template <class Kernel>
void run_on_cuda(const Call& call) {
    Kernel::with_cell(call, [&](const auto& cell) { cuda::run(cell, call); });
}

}  // namespace trtrnn
