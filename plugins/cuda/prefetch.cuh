// The prefetch schedule runs a column cell that is not linear, when there are enough columns to
// fill the device. Each column has a thread, which computes kDepth steps while the inputs of the
// next kDepth are in flight.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

constexpr int kPrefetchThreads = 64;

template <int kDepth, class Cell, class Index, bool kCommonCase>
TRTRNN_INLINE void walk_prefetching(Column<Cell, 1, Index, kCommonCase> column,
                                    typename Cell::Scalar* row_sums) {
    using C = decltype(column);
    if (!column.exists) return;
    auto state = column.initial_state();

    using Stage = typename C::Fetched[kDepth];
    const auto fetch = [&](Stage& stage, Index first) {
        TRTRNN_UNROLL
        for (int s = 0; s < kDepth; ++s) stage[s] = column.fetch(first + s);
    };
    const auto advance = [&](const Stage& stage, Index first) {
        TRTRNN_UNROLL
        for (int s = 0; s < kDepth; ++s) {
            const auto step = column.prepare(stage[s]);
            const auto after = step.transition.apply(state);
            column.store(first + s, stage[s].padded, step, value_of(state), value_of(after));
            state = column.skips(first + s, stage[s].padded) ? state : after;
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
    column.store_final_state(state);
    if constexpr (Cell::kParameterGradients > 0) {
        TRTRNN_UNROLL
        for (int k = 0; k < Cell::kParameterGradients; ++k)
            *column.row_sum(row_sums, k) = column.sums.values[k][0];
    }
}

template <class Cell, class Index, int kDepth>
__global__ void __launch_bounds__(kPrefetchThreads)
    prefetch(const Cell cell, typename Cell::Scalar* row_sums) {
    // The host cannot choose the loop, because that depends on the mask's value in device memory.
    if constexpr (sizeof(Index) == 4)
        if (cell.is_common_case())
            return walk_prefetching<kDepth>(
                Column<Cell, 1, Index, true>(cell, kPrefetchThreads, threadIdx.x), row_sums);
    walk_prefetching<kDepth>(Column<Cell, 1, Index>(cell, kPrefetchThreads, threadIdx.x), row_sums);
}

}  // namespace trtrnn::cuda
