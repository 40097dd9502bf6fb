// For cells that cannot be split over time, when columns are few and the chain through the state
// sets the time. A block owns 32 columns. Its first warp runs that chain and nothing else, out of
// shared memory; the helper warps prepare the next tile of steps and emit the previous one.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

constexpr int kPipelineHelpers = 8;
constexpr int kPipelineThreads = kWarp * (kPipelineHelpers + 1);

template <class Cell, int kTile>
struct PipelineShared {
    // Aligned so that the chain reads a step with one instruction.
    struct alignas(16) Link {
        typename Column<Cell>::Drive drive;
        int32_t holds;
    };
    Link links[2][kTile][kWarp];
    typename Column<Cell>::Carried states[2][kTile + 1][kWarp];
};

// Each helper takes kSteps steps of a tile. Needs a sequence of at least one step.
template <class Cell, int kSteps>
__global__ void __launch_bounds__(kPipelineThreads) pipeline(const Cell cell) {
    constexpr int kTile = kPipelineHelpers * kSteps;
    auto& [links, states] = shared_memory<PipelineShared<Cell, kTile>>();
    const int lane = threadIdx.x % kWarp, mine = (int(threadIdx.x) / kWarp - 1) * kSteps;
    const bool helper = threadIdx.x >= kWarp;
    const int64_t tiles = (cell.steps + kTile - 1) / kTile;
    Column<Cell> column(cell, kWarp, lane);
    auto carried = column.initial();

    // A step is fetched twice, and each time the compiler drops the loads that go unused.
    typename Column<Cell>::Fetched ahead[kSteps] = {}, behind[kSteps] = {};
    for (int64_t tile = -2; tile <= tiles; ++tile) {
        const int now = tile & 1, other = 1 - now;
        if (helper) {
            const int64_t first = tile * kTile + mine;
            TRTRNN_UNROLL
            for (int s = 0; s < kSteps; ++s) {
                links[other][mine + s][lane] = {column.prepare(ahead[s]).drive,
                                                column.holds(first + kTile + s, ahead[s].padded)};
                if (tile > 0)
                    column.emit(first - kTile + s, behind[s].padded, column.prepare(behind[s]),
                                states[other][mine + s][lane], states[other][mine + s + 1][lane]);
            }
            TRTRNN_UNROLL
            for (int s = 0; s < kSteps; ++s) {
                ahead[s] = column.fetch(first + 2 * kTile + s);
                behind[s] = column.fetch(tile < 0 ? 0 : first + s);
            }
        } else if (tile >= 0 && tile < tiles) {
            states[now][0][lane] = carried;
            // Read a step early, so that the chain never waits for shared memory.
            auto next = links[now][0][lane];
            TRTRNN_UNROLL
            for (int s = 0; s < kTile; ++s) {
                const auto link = next;
                if (s + 1 < kTile) next = links[now][s + 1][lane];
                const auto after = link.drive.apply(carried);
                carried = link.holds ? carried : after;
                states[now][s + 1][lane] = carried;
            }
        }
        __syncthreads();
    }
    if (!helper) column.finish(carried);
}

}  // namespace trtrnn::cuda
