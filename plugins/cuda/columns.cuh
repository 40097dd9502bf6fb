// This file chooses the GPU schedule of a column cell. The thresholds come from measurements of
// prototype kernels on an H200, scaled by the number of multiprocessors.
#pragma once

#include "cuda/device.cuh"
#include "cuda/pipeline.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/scan.cuh"

namespace trtrnn::cuda {

// From this many columns for each multiprocessor, bandwidth matters more than the latency of a
// step.
constexpr int64_t kPrefetchFromColumns = 120;
// A shorter sequence does not repay filling and draining the pipeline.
constexpr int64_t kPipelineFromSteps = 32;
// If one step has fewer loads than this for each multiprocessor, a scan spreads more of its threads
// along time. The first number applies to loads of one unit, and the second to loads of several.
constexpr int64_t kWideScanFromUnits = 64, kWideScanFromPacks = 4;

// float64 is for checking gradients, and slow on most GPUs whatever the schedule. It gets only the
// most general kernels, which shortens the build. So do tensors too large for 32-bit offsets.
template <class Cell>
constexpr bool kTuned = sizeof(typename Cell::Scalar) == 4;

template <class Cell>
Grid column_grid(const Cell& cell, int columns_in_block) {
    return {divide_up(cell.batch * cell.hidden, columns_in_block), cell.directions};
}

// Runs the steps in order, as a cell that is not linear requires. Returns false if the call only
// asked which schedule it would get.
template <class Cell>
bool run_serial(const Cell& cell, const Call& call) {
    auto kernel = prefetch<Cell, int64_t, 2>;
    if constexpr (kTuned<Cell>) {
        if (cell.steps >= kPipelineFromSteps &&
            cell.batch * cell.width < kPrefetchFromColumns * multiprocessors()) {
            if (call.only_asks("pipeline")) return false;
            enqueue(pipeline<Cell>, column_grid(cell, kWarp), kPipelineThreads, call, cell,
                    row_sums_of(cell, call));
            return true;
        }
        if (call.most_elements() <= kMost32BitElements) kernel = prefetch<Cell, uint32_t, 8>;
    }
    if (call.only_asks("prefetch")) return false;
    enqueue(kernel, column_grid(cell, kPrefetchThreads), kPrefetchThreads, call, cell,
            row_sums_of(cell, call));
    return true;
}

template <class Index, int N, int kLanes, int kChunks, class Cell>
void enqueue_scan(const Cell& cell, const Call& call) {
    constexpr int kSteps = 16 / sizeof(typename Cell::Scalar);
    enqueue(scan<Cell, Index, N, kLanes, kChunks, kSteps>, column_grid(cell, kLanes * N),
            kLanes * kChunks, call, cell, row_sums_of(cell, call));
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

constexpr int kSumRowsThreads = 128;

// Sums the parameter gradients over the batch. The grid is (blocks of columns, gradients).
template <class Cell>
__global__ void __launch_bounds__(kSumRowsThreads)
    sum_rows(const Cell cell, const typename Cell::Scalar* row_sums) {
    const int64_t column = int64_t(blockIdx.x) * kSumRowsThreads + threadIdx.x;
    if (column >= cell.width) return;
    typename Cell::Scalar sum = 0;
    for (int64_t row = 0; row < cell.batch; ++row)
        sum += row_sums[(row * Cell::kParameterGradients + blockIdx.y) * cell.width + column];
    if (auto* const result = cell.parameter_gradient(blockIdx.y, column)) *result = sum;
}

template <class Cell>
void run(const Cell& cell, const Call& call) {
    static_assert(check_column_cell<Cell>());
    if constexpr (Cell::kLinear) {
        if (call.only_asks("scan")) return;
        choose_scan(cell, call);
    } else {
        if (!run_serial(cell, call)) return;
    }
    if constexpr (Cell::kParameterGradients > 0)
        enqueue(sum_rows<Cell>, {divide_up(cell.width, kSumRowsThreads), Cell::kParameterGradients},
                kSumRowsThreads, call, cell, row_sums_of(cell, call));
}

}  // namespace trtrnn::cuda
