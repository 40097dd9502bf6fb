// For cells that cannot be split over time, when there are columns enough to fill the device: a
// thread for each, with the inputs of the next kDepth steps in flight while it computes kDepth.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

constexpr int kPrefetchThreads = 64;

template <int kDepth, class Index, class C>
TRTRNN_INLINE void walk_prefetching(C column) {
    if (!column.exists) return;
    auto carried = column.initial();

    using Stage = typename C::Fetched[kDepth];
    const auto fetch = [&](Stage& stage, Index first) {
        TRTRNN_UNROLL
        for (int s = 0; s < kDepth; ++s) stage[s] = column.fetch(first + s);
    };
    const auto advance = [&](const Stage& stage, Index first) {
        TRTRNN_UNROLL
        for (int s = 0; s < kDepth; ++s) {
            const auto step = column.prepare(stage[s]);
            const auto after = step.drive.apply(carried);
            column.emit(first + s, stage[s].padded, step, value_of(carried), value_of(after));
            carried = column.holds(first + s, stage[s].padded) ? carried : after;
        }
    };
    if (column.steps > 0) {
        Stage even, odd;
        fetch(even, 0);
        for (Index first = 0; first < column.steps; first += 2 * kDepth) {
            fetch(odd, first + kDepth);
            advance(even, first);
            fetch(even, first + 2 * kDepth);
            advance(odd, first + kDepth);
        }
    }
    column.finish(carried);
}

template <class Cell, class Index, int kDepth>
__global__ void __launch_bounds__(kPrefetchThreads) prefetch(const Cell cell) {
    // The kernel decides, since whether a mask of one element pads anything is known only here.
    if constexpr (sizeof(Index) == 4)
        if (cell.is_plain())
            return walk_prefetching<kDepth, Index>(
                Column<Cell, 1, Index, true>(cell, kPrefetchThreads, threadIdx.x));
    walk_prefetching<kDepth, Index>(Column<Cell, 1, Index>(cell, kPrefetchThreads, threadIdx.x));
}

}  // namespace trtrnn::cuda
