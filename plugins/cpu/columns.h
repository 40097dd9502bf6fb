// The CPU schedules of column cells: how the work is shared between threads.
#pragma once

#include <concepts>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/patch.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// A narrower patch has too few independent vectors to hide the recurrence's latency.
constexpr int64_t kMinPatchVectors = 4;
// Elements that repay waking a thread.
constexpr int64_t kColumnGrain = 8 << 10;
// Steps after which gates of ordinary size have forgotten a state to the last bit.
constexpr int64_t kWarmUpSteps = 96;
// Bounds the stack, and the work that is lost when guesses fail.
constexpr int64_t kMaxSegments = 4, kMaxSegmentBytes = 16 << 10;

// Rows are split before units, since whole rows make the longest runs in memory.
template <class Cell>
void split_columns(const Cell& cell, const Call& call, int64_t threads) {
    constexpr int64_t N = Vec<typename Cell::Scalar>::kLanes, kMost = Patch<Cell>::kMaxVectors;
    const int64_t wanted = divide_up(threads, cell.directions), vectors = divide_up(cell.hidden, N);
    // A few rows that do not divide among the threads are cut into strips that do.
    const int64_t to_even_out = cell.batch < 4 * wanted ? wanted / std::gcd(wanted, cell.batch) : 1;
    const int64_t multiple = std::min(to_even_out, divide_up(vectors, kMinPatchVectors));
    const int64_t strips = divide_up(divide_up(vectors, kMost), multiple) * multiple;
    const int64_t rows_that_fit = kMost / divide_up(vectors, strips);
    const int64_t bands =
        std::min(cell.batch, divide_up(divide_up(cell.batch, rows_that_fit), wanted) * wanted);

    parallel_for(call.executor, threads, bands * cell.directions * strips, [&](int64_t task) {
        const int64_t strip = task % strips, band = task / strips / cell.directions;
        const int direction = int(task / strips % cell.directions);
        const auto row = [&](int64_t i) { return share(cell.batch, bands, i); };
        const auto column = [&](int64_t i) {
            return direction * cell.hidden + std::min(share(vectors, strips, i) * N, cell.hidden);
        };
        Patch<Cell> patch(cell,
                          {direction, row(band), row(band + 1), column(strip), column(strip + 1)});
        patch.advance(0, cell.steps);
        patch.finish(static_cast<typename Cell::Scalar*>(call.workspace));
    });
}

// For a cell that memory bounds, when a step is short. Threads that shared such steps would
// prefetch each other's cache lines, and run no faster than one. So each takes a segment of time,
// and guesses the state that enters it by running through the steps just before. A guess counts
// only if it equals, bit for bit, the state that the segment before ends with; from the first that
// does not, the rest is run again. Returns false if the problem does not suit.
template <class Cell>
bool split_time(const Cell& cell, const Call& call, int64_t threads) {
    using Carried = typename Patch<Cell>::Carried;
    constexpr int64_t kMost = kMaxSegmentBytes / sizeof(Carried);
    static_assert(Cell::kSums == 0 && kMost <= Patch<Cell>::kMaxVectors);
    const int64_t vectors = cell.batch * divide_up(cell.width, Vec<typename Cell::Scalar>::kLanes);
    const int64_t segments = std::min({threads, kMaxSegments, cell.steps / (3 * kWarmUpSteps)});
    if (segments < 2 || vectors > kMost || cell.directions > 1) return false;

    const Extent all{0, 0, cell.batch, 0, cell.width};
    // The first segment needs no warming up, so it is longer by as much.
    const auto start = [&](int64_t i) {
        return i == 0 ? 0 : kWarmUpSteps + share(cell.steps - kWarmUpSteps, segments, i);
    };
    Carried guesses[kMaxSegments][kMost], ends[kMaxSegments][kMost];
    parallel_for(call.executor, threads, segments, [&](int64_t i) {
        Patch<Cell> patch(cell, all);
        if (i > 0) patch.template advance<false>(start(i) - kWarmUpSteps, start(i));
        patch.save(guesses[i]);
        patch.advance(start(i), start(i + 1));
        patch.save(ends[i]);
    });

    int64_t right = 1;
    while (right < segments &&
           !std::memcmp(guesses[right], ends[right - 1], vectors * sizeof(Carried)))
        ++right;
    [[maybe_unused]] const FlushDenormals scope;
    Patch<Cell> patch(cell, all);
    patch.restore(ends[right - 1]);
    patch.advance(start(right), cell.steps);
    patch.finish(nullptr);
    return true;
}

template <class Cell>
void total_rows(const Cell& cell, typename Cell::Scalar* row_sums) {
    const int64_t length = Cell::kSums * cell.width;
    for (int64_t row = 1; row < cell.batch; ++row)
        for (int64_t i = 0; i < length; ++i) row_sums[i] += row_sums[row * length + i];
    for (int k = 0; k < Cell::kSums; ++k)
        for (int64_t column = 0; column < cell.width; ++column)
            if (auto* const sum = cell.total(k, column))
                *sum = cell.batch > 0 ? row_sums[k * cell.width + column] : 0;
}

template <std::derived_from<Columns> Cell>
void run(const Cell& cell, const Call& call) {
    const int64_t columns = cell.batch * cell.width;
    const int64_t threads = useful_threads(call.executor, cell.steps * columns, kColumnGrain);
    if constexpr (Cell::kMemoryBound)
        if (split_time(cell, call, threads)) return;
    if (columns > 0) split_columns(cell, call, threads);
    if constexpr (Cell::kSums > 0)
        total_rows(cell, static_cast<typename Cell::Scalar*>(call.workspace));
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
