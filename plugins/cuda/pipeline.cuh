// The pipeline schedule runs a column cell that is not linear, when columns are few and so the
// latency from one state to the next sets the time. A block owns 32 columns, and goes through time
// in tiles of steps. Its first warp only applies transitions, which it reads from shared memory.
// Meanwhile the helper warps prepare the next tile, and store the outputs of the previous one.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

constexpr int kPipelineHelpers = 8;
constexpr int kPipelineThreads = kWarp * (kPipelineHelpers + 1);

template <class Cell, int kTile>
struct PipelineShared {
    // This is aligned so that the first warp reads a step with one instruction.
    struct alignas(16) Prepared {
        typename Column<Cell>::Transition transition;
        int32_t skips;
    };
    Prepared prepared[2][kTile][kWarp];
    typename Column<Cell>::R states[2][kTile + 1][kWarp];
};

// Each helper warp takes this many steps of a tile: four, or as many as shared memory has room for.
template <class Cell>
struct PipelineSteps {
    template <int kSteps>
    static constexpr bool kFits =
        sizeof(PipelineShared<Cell, kPipelineHelpers * kSteps>) <= kMostSharedBytes;
    static constexpr int kValue = kFits<4> ? 4 : kFits<2> ? 2 : 1;
};

// The sequence must have at least one step. `row_sums` is (batch, kParameterGradients, width).
template <class Cell>
__global__ void __launch_bounds__(kPipelineThreads)
    pipeline(const Cell cell, typename Cell::Scalar* row_sums) {
    constexpr int kSteps = PipelineSteps<Cell>::kValue, kTile = kPipelineHelpers * kSteps;
    auto& [prepared, states] = shared_memory<PipelineShared<Cell, kTile>>();
    const int lane = threadIdx.x % kWarp, own_first = (int(threadIdx.x) / kWarp - 1) * kSteps;
    const bool helper = threadIdx.x >= kWarp;
    const int64_t tiles = (cell.steps + kTile - 1) / kTile;
    Column<Cell> column(cell, kWarp, lane);
    auto state = column.initial_state();

    // A step is fetched twice: `ahead` for its transition, and `behind` for its outputs. Each time,
    // the compiler drops the loads that go unused.
    typename Column<Cell>::Fetched ahead[kSteps] = {}, behind[kSteps] = {};
    for (int64_t tile = -2; tile <= tiles; ++tile) {
        const int now = tile & 1, other = 1 - now;
        if (helper) {
            const int64_t first = tile * kTile + own_first;
            TRTRNN_UNROLL
            for (int s = 0; s < kSteps; ++s) {
                prepared[other][own_first + s][lane] = {
                    column.prepare(ahead[s]).transition,
                    column.skips(first + kTile + s, ahead[s].padded)};
                if (tile > 0)
                    column.store(first - kTile + s, behind[s].padded, column.prepare(behind[s]),
                                 states[other][own_first + s][lane],
                                 states[other][own_first + s + 1][lane]);
            }
            TRTRNN_UNROLL
            for (int s = 0; s < kSteps; ++s) {
                ahead[s] = column.fetch(first + 2 * kTile + s);
                behind[s] = column.fetch(tile < 0 ? 0 : first + s);
            }
        } else if (tile >= 0 && tile < tiles) {
            states[now][0][lane] = value_of(state);
            // Each step is read one step early, so that the state never waits for shared memory.
            auto next = prepared[now][0][lane];
            TRTRNN_UNROLL
            for (int s = 0; s < kTile; ++s) {
                const auto step = next;
                if (s + 1 < kTile) next = prepared[now][s + 1][lane];
                const auto after = step.transition.apply(state);
                state = step.skips ? state : after;
                states[now][s + 1][lane] = value_of(state);
            }
        }
        __syncthreads();
    }
    if (!helper) column.store_final_state(state);

    if constexpr (Cell::kParameterGradients > 0) {
        // Each helper has the sums of its own steps. The states' memory is free to collect them.
        auto& partial = states[0];
        TRTRNN_UNROLL
        for (int k = 0; k < Cell::kParameterGradients; ++k) {
            if (helper) partial[threadIdx.x / kWarp - 1][lane] = column.sums.values[k];
            __syncthreads();
            if (!helper && column.exists) {
                typename Cell::Scalar sum = 0;
                for (int i = 0; i < kPipelineHelpers; ++i) sum += partial[i][lane][0];
                *column.row_sum(row_sums, k) = sum;
            }
            __syncthreads();
        }
    }
}

}  // namespace trtrnn::cuda
