// Chooses the GPU schedule of a column cell. The thresholds come from measurements of prototype
// kernels on an H200, scaled by the number of multiprocessors.
#pragma once

#include "cuda/device.cuh"
#include "cuda/pipeline.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/scan.cuh"

namespace trtrnn::cuda {

// With this many columns to a multiprocessor, bandwidth matters more than the chain's latency.
constexpr int64_t kPrefetchFromColumns = 120;
// A shorter sequence does not repay filling and draining the pipeline.
constexpr int64_t kPipelineFromSteps = 32;
// With fewer loads than this across a step for each multiprocessor, a scan needs more of its
// threads along time: one figure for loads of one unit, and one for those of a pack.
constexpr int64_t kWideScanFromUnits = 64, kWideScanFromPacks = 4;

// float64 is for checking gradients, and slow on most GPUs whatever the schedule. It gets only the
// most general kernels, which shortens the build. So do tensors too large for 32-bit offsets.
template <class Cell>
constexpr bool kTuned = sizeof(typename Cell::Scalar) == 4;

template <class Cell>
Grid column_grid(const Cell& cell, int columns_in_block) {
    return {divide_up(cell.batch * cell.hidden, columns_in_block), cell.directions};
}

template <class Cell>
void run_chain(const Cell& cell, const Call& call) {
    auto kernel = prefetch<Cell, int64_t, 2>;
    if constexpr (kTuned<Cell>) {
        if (cell.steps >= kPipelineFromSteps &&
            cell.batch * cell.width < kPrefetchFromColumns * multiprocessors()) {
            if (call.only_asks("pipeline")) return;
            return enqueue(pipeline<Cell, 4>, column_grid(cell, kWarp), kPipelineThreads, call,
                           cell);
        }
        if (call.most_elements() <= kMost32BitElements) kernel = prefetch<Cell, uint32_t, 8>;
    }
    if (call.only_asks("prefetch")) return;
    enqueue(kernel, column_grid(cell, kPrefetchThreads), kPrefetchThreads, call, cell);
}

template <class Index, int N, int kLanes, int kChunks, class Cell>
void enqueue_scan(const Cell& cell, const Call& call) {
    constexpr int kSteps = 16 / sizeof(typename Cell::Scalar);
    enqueue(scan<Cell, Index, N, kLanes, kChunks, kSteps>, column_grid(cell, kLanes * N),
            kLanes * kChunks, call, cell, static_cast<typename Cell::Scalar*>(call.workspace));
}

template <class Cell>
void choose_tuned_scan(const Cell& cell, const Call& call) {
    const int64_t columns = cell.batch * cell.width;
    if constexpr (Cell::kPackable) {
        constexpr int N = 16 / sizeof(typename Cell::Scalar);
        if (cell.hidden % N == 0 && call.is_aligned_to(16)) {
            if (columns < N * kWideScanFromPacks * multiprocessors())
                return enqueue_scan<uint32_t, N, 2, 64>(cell, call);
            return enqueue_scan<uint32_t, N, 8, 16>(cell, call);
        }
    } else {
        if (columns >= kWideScanFromUnits * multiprocessors())
            return enqueue_scan<uint32_t, 1, 32, 4>(cell, call);
    }
    enqueue_scan<uint32_t, 1, 8, 32>(cell, call);
}

template <class Cell>
void choose_scan(const Cell& cell, const Call& call) {
    if constexpr (kTuned<Cell>)
        if (call.most_elements() <= kMost32BitElements) return choose_tuned_scan(cell, call);
    enqueue_scan<int64_t, 1, 32, 4>(cell, call);
}

template <class Cell>
void run_scan(const Cell& cell, const Call& call) {
    if (call.only_asks("scan")) return;
    choose_scan(cell, call);
    if constexpr (Cell::kSums > 0)
        enqueue(total<Cell>, {divide_up(cell.width, kTotalThreads), Cell::kSums}, kTotalThreads,
                call, cell, static_cast<const typename Cell::Scalar*>(call.workspace));
}

template <std::derived_from<Columns> Cell>
void run(const Cell& cell, const Call& call) {
    if constexpr (Cell::kLinear) {
        run_scan(cell, call);
    } else {
        run_chain(cell, call);
    }
}

}  // namespace trtrnn::cuda
