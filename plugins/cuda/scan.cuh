// The scan schedule runs a linear column cell in parallel over time, in one pass. A block owns
// kLanes * N columns, and goes through time in tiles of kChunks chunks of kSteps steps.
//
// For each tile, every thread first combines the transitions of its chunk into one. Then one thread
// for each column applies those in order, which gives the state that enters each chunk. Finally
// every thread runs its own steps, which are still in its registers, from that state.
//
// Only the state that passes from tile to tile is compensated, since rounding errors can accumulate
// only there.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

template <class Cell, int kWidth, int kChunks>
struct ScanShared {
    alignas(16) typename Column<Cell>::Transition folded[kChunks][kWidth];
    alignas(16) typename Cell::Scalar entering[kChunks][kWidth];
};

// `row_sums` is (batch, kParameterGradients, width). A bound of 0 blocks lets ptxas choose how many
// share a multiprocessor. For SRU and QRNN it would spill registers to fit one more.
template <class Cell, class Index, int N, int kLanes, int kChunks, int kSteps>
__global__ void __launch_bounds__(kLanes* kChunks, Cell::kMemoryBound ? 0 : 1)
    scan(const Cell cell, typename Cell::Scalar* row_sums) {
    using C = Column<Cell, N, Index>;
    using Single = Column<Cell, 1, Index>;
    constexpr int kWidth = kLanes * N;
    auto& [folded, entering] = shared_memory<ScanShared<Cell, kWidth, kChunks>>();
    const int own = threadIdx.x % kLanes * N, chunk = threadIdx.x / kLanes;
    C column(cell, kWidth, own);
    const bool is_serial = threadIdx.x < kWidth;
    const Single single(cell, kWidth, threadIdx.x % kWidth);
    auto state = single.initial_state();

    for (Index tile = 0; tile < column.steps; tile += kChunks * kSteps) {
        const auto first = tile + chunk * kSteps;
        typename C::Fetched fetched[kSteps];
        typename C::Step steps[kSteps];
        auto combined = C::Transition::identity();
        TRTRNN_UNROLL
        for (int s = 0; s < kSteps; ++s) fetched[s] = column.fetch(first + s);
        TRTRNN_UNROLL
        for (int s = 0; s < kSteps; ++s) {
            steps[s] = column.prepare(fetched[s]);
            if (column.skips(first + s, fetched[s].padded))
                steps[s].transition = C::Transition::identity();
            combined = s == 0 ? steps[s].transition : combined.then(steps[s].transition);
        }
        const auto [factor, offset] = combined;
        TRTRNN_UNROLL
        for (int i = 0; i < N; ++i) folded[chunk][own + i] = {factor[i], offset[i]};
        __syncthreads();

        auto value = value_of(state);
        auto over_tile = Single::Transition::identity();
        if (is_serial) {
            TRTRNN_UNROLL_16
            for (int c = 0; c < kChunks; ++c) {
                const auto transition = folded[c][threadIdx.x];
                entering[c][threadIdx.x] = value[0];
                value = transition.apply(value);
                over_tile = over_tile.then(transition);
            }
        }
        __syncthreads();
        state = over_tile.compensate(state, value);

        typename C::R before = typename C::L{}.load(&entering[chunk][own]);
        TRTRNN_UNROLL
        for (int s = 0; s < kSteps; ++s) {
            const auto after = steps[s].transition.apply(before);
            column.store(first + s, fetched[s].padded, steps[s], before, after);
            before = after;
        }
    }
    if (is_serial) single.store_final_state(state);

    if constexpr (Cell::kParameterGradients > 0) {
        TRTRNN_UNROLL
        for (int k = 0; k < Cell::kParameterGradients; ++k) {
            // `entering` is free by now, so it collects the chunks' sums.
            typename C::L{}.store(&entering[chunk][own], column.sums.values[k]);
            __syncthreads();
            if (is_serial && single.exists) {
                typename Cell::Scalar sum = 0;
                TRTRNN_KEEP_LOOP
                for (int c = 0; c < kChunks; ++c) sum += entering[c][threadIdx.x];
                *single.row_sum(row_sums, k) = sum;
            }
            __syncthreads();
        }
    }
}

}  // namespace trtrnn::cuda
