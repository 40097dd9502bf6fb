// For linear cells: a one-pass scan. A block owns kLanes packs of N columns and walks time in
// tiles of kChunks * kSteps. Each thread keeps its steps in registers, and folds their drives into
// one. A thread for each column then passes its value down the chunks, and all replay their steps.
// Only what goes from tile to tile is compensated, since only there can rounding errors pile up.
#pragma once

#include "cuda/column.cuh"

namespace trtrnn::cuda {

template <class Cell, int kWidth, int kChunks>
struct ScanShared {
    alignas(16) typename Column<Cell>::Drive folded[kChunks][kWidth];
    alignas(16) typename Cell::Scalar entering[kChunks][kWidth];
};

// `row_sums` is (batch, Cell::kSums, width). Left to choose how many blocks share a multiprocessor,
// which a bound of 0 lets it, ptxas spills SRU's and QRNN's registers to fit one more.
template <class Cell, class Index, int N, int kLanes, int kChunks, int kSteps>
__global__ void __launch_bounds__(kLanes* kChunks, Cell::kMemoryBound ? 0 : 1)
    scan(const Cell cell, typename Cell::Scalar* row_sums) {
    using C = Column<Cell, N, Index>;
    using Single = Column<Cell, 1, Index>;
    constexpr int kWidth = kLanes * N;
    auto& [folded, entering] = shared_memory<ScanShared<Cell, kWidth, kChunks>>();
    const int own = threadIdx.x % kLanes * N, chunk = threadIdx.x / kLanes;
    C column(cell, kWidth, own);
    const bool passes = threadIdx.x < kWidth;
    const Single single(cell, kWidth, threadIdx.x % kWidth);
    auto carried = single.initial();

    for (Index tile = 0; tile < column.steps; tile += kChunks * kSteps) {
        const auto first = tile + chunk * kSteps;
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
        const auto [factor, offset] = whole;
        TRTRNN_UNROLL
        for (int i = 0; i < N; ++i) folded[chunk][own + i] = {factor[i], offset[i]};
        __syncthreads();

        auto value = value_of(carried);
        auto across = Single::Drive::identity();
        if (passes) {
            TRTRNN_UNROLL_16
            for (int c = 0; c < kChunks; ++c) {
                const auto drive = folded[c][threadIdx.x];
                entering[c][threadIdx.x] = value[0];
                value = drive.apply(value);
                across = across.then(drive);
            }
        }
        __syncthreads();
        carried = across.refine(carried, value);

        typename C::R before = typename C::L{}.load(&entering[chunk][own]);
        TRTRNN_UNROLL
        for (int s = 0; s < kSteps; ++s) {
            const auto after = steps[s].drive.apply(before);
            column.emit(first + s, fetched[s].padded, steps[s], before, after);
            before = after;
        }
    }
    if (passes) single.finish(carried);

    if constexpr (Cell::kSums > 0) {
        TRTRNN_UNROLL
        for (int k = 0; k < Cell::kSums; ++k) {
            typename C::L{}.store(&entering[chunk][own], column.sums.values[k]);  // free by now
            __syncthreads();
            if (passes && single.exists) {
                typename Cell::Scalar sum = 0;
                TRTRNN_KEEP_LOOP
                for (int c = 0; c < kChunks; ++c) sum += entering[c][threadIdx.x];
                const int64_t row = single.site.row;
                row_sums[(row * Cell::kSums + k) * cell.width + single.site.column] = sum;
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
