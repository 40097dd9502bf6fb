// For linear cells: a one-pass scan. A block owns kLanes packs of N columns and walks time in
// tiles of kChunks * kSteps. Each thread keeps its steps in registers, folds their drives into
// one, and replays them once it knows the value that enters its chunk.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

template <class Cell, int N, int kLanes, int kChunks>
struct ScanShared {
    typename Column<Cell, N>::Drive folded[kChunks][kLanes];
    typename Column<Cell, N>::Carried passed[kChunks][kLanes];
};

// `row_sums` is (batch, Cell::kSums, width). Left to choose how many blocks share a multiprocessor,
// which a bound of 0 lets it, ptxas spills SRU's registers to fit one more.
template <class Cell, int N, int kLanes, int kChunks, int kSteps>
__global__ void __launch_bounds__(kLanes* kChunks, Cell::kPackable ? 0 : 1)
    scan(const Cell cell, typename Cell::Scalar* row_sums) {
    using C = Column<Cell, N>;
    auto& [folded, passed] = shared_memory<ScanShared<Cell, N, kLanes, kChunks>>();
    const int lane = threadIdx.x % kLanes, chunk = threadIdx.x / kLanes;
    C column(cell, (int64_t(blockIdx.x) * kLanes + lane) * N);
    auto carried = column.initial();

    for (int64_t tile = 0; tile < cell.steps; tile += kChunks * kSteps) {
        const int64_t first = tile + chunk * kSteps;
        typename C::Fetched fetched[kSteps];
        typename C::Step steps[kSteps];
        auto whole = C::Drive::identity();
        TRTRNN_UNROLL
        for (int s = 0; s < kSteps; ++s) fetched[s] = column.fetch(first + s);
        TRTRNN_UNROLL
        for (int s = 0; s < kSteps; ++s) {
            steps[s] = column.prepare(fetched[s]);
            if (column.holds(first + s, fetched[s].padded)) steps[s].drive = C::Drive::identity();
            whole = s == 0 ? steps[s].drive : whole.then(steps[s].drive);
        }
        folded[chunk][lane] = whole;
        __syncthreads();
        if (chunk == 0) {
            // Unrolled 8 at a time: enough to load ahead, and far quicker to compile than all.
            TRTRNN_KEEP_LOOP
            for (int group = 0; group < kChunks; group += 8) {
                TRTRNN_UNROLL
                for (int c = group; c < group + (kChunks < 8 ? kChunks : 8); ++c) {
                    passed[c][lane] = carried;
                    carried = folded[c][lane].apply(carried);
                }
            }
        }
        __syncthreads();
        auto before = passed[chunk][lane];
        TRTRNN_UNROLL
        for (int s = 0; s < kSteps; ++s) {
            const auto after = steps[s].drive.apply(before);
            column.emit(first + s, fetched[s].padded, steps[s], before, after);
            before = after;
        }
    }
    if (chunk == 0) column.finish(carried);

    if constexpr (Cell::kSums > 0) {
        TRTRNN_UNROLL
        for (int k = 0; k < Cell::kSums; ++k) {
            folded[chunk][lane].offset = column.sums.values[k];  // free by now, and of this type
            __syncthreads();
            if (chunk == 0 && column.exists) {
                typename C::R sum = 0;
                TRTRNN_KEEP_LOOP
                for (int c = 0; c < kChunks; ++c) sum = sum + folded[c][lane].offset;
                const int64_t row = column.site.row, at = column.site.column;
                typename C::L{}.store(row_sums + (row * Cell::kSums + k) * cell.width + at, sum);
            }
            __syncthreads();
        }
    }
}

constexpr int kTotalThreads = 128;

// Adds up the rows' sums. The grid runs over columns in x and sums in y.
template <class Cell>
__global__ void __launch_bounds__(kTotalThreads)
    total(const Cell cell, const typename Cell::Scalar* row_sums) {
    const int64_t column = int64_t(blockIdx.x) * kTotalThreads + threadIdx.x;
    if (column >= cell.width) return;
    typename Cell::Scalar sum = 0;
    for (int64_t row = 0; row < cell.batch; ++row)
        sum += row_sums[(row * Cell::kSums + blockIdx.y) * cell.width + column];
    if (auto* const result = cell.total(blockIdx.y, column)) *result = sum;
}

}  // namespace trtrnn::cuda
