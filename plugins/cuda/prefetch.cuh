// For cells that cannot be split over time, when there are columns enough to fill the device: a
// thread for each, with the inputs of the next kDepth steps in flight while it computes kDepth.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

constexpr int kPrefetchThreads = 64;

template <class Cell, int kDepth>
__global__ void __launch_bounds__(kPrefetchThreads) prefetch(const Cell cell) {
    Column<Cell> column(cell, int64_t(blockIdx.x) * kPrefetchThreads + threadIdx.x);
    if (!column.exists) return;
    auto carried = column.initial();

    using Stage = typename Column<Cell>::Fetched[kDepth];
    const auto fetch = [&](Stage& stage, int64_t first) {
        TRTRNN_UNROLL
        for (int s = 0; s < kDepth; ++s) stage[s] = column.fetch(first + s);
    };
    const auto advance = [&](const Stage& stage, int64_t first) {
        TRTRNN_UNROLL
        for (int s = 0; s < kDepth; ++s) {
            const auto step = column.prepare(stage[s]);
            const auto after = step.drive.apply(carried);
            column.emit(first + s, stage[s].padded, step, carried, after);
            carried = column.holds(first + s, stage[s].padded) ? carried : after;
        }
    };
    if (cell.steps > 0) {
        Stage even, odd;
        fetch(even, 0);
        for (int64_t first = 0; first < cell.steps; first += 2 * kDepth) {
            fetch(odd, first + kDepth);
            advance(even, first);
            fetch(even, first + 2 * kDepth);
            advance(odd, first + kDepth);
        }
    }
    column.finish(carried);
}

}  // namespace trtrnn::cuda
