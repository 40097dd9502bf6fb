// These are the CPU schedules of column cells. They decide how threads share the work.
#pragma once

#include <cstring>
#include <numeric>

#include "cpu/column_block.h"
#include "cpu/parallel.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// A narrower block has too few independent vectors to hide the recurrence's latency.
constexpr int64_t kMinBlockVectors = 4;
// Waking a thread pays off from this many elements.
constexpr int64_t kColumnGrain = 8 << 10;
// After this many steps, gates of ordinary size have erased every bit of an earlier state.
constexpr int64_t kWarmUpSteps = 96;
// These limit `split_time`'s use of the stack, and the work that it loses when a guess is wrong.
constexpr int64_t kMaxSegments = 4, kMaxSegmentBytes = 16 << 10;

// Gives each task a block of columns. Rows are split before units, since whole rows make the
// longest runs in memory.
template <class Cell>
void split_columns(const Cell& cell, const Call& call, int64_t threads,
                   typename Cell::Scalar* row_sums) {
    constexpr int64_t N = Vec<typename Cell::Scalar>::kLanes,
                      kMost = ColumnBlock<Cell>::kMaxVectors;
    const int64_t wanted = divide_up(threads, cell.directions), vectors = divide_up(cell.hidden, N);
    // If a few rows do not divide evenly among the threads, their units are split until they do.
    const int64_t to_even_out = cell.batch < 4 * wanted ? wanted / std::gcd(wanted, cell.batch) : 1;
    const int64_t multiple = std::min(to_even_out, divide_up(vectors, kMinBlockVectors));
    const int64_t unit_ranges = divide_up(divide_up(vectors, kMost), multiple) * multiple;
    const int64_t rows_that_fit = kMost / divide_up(vectors, unit_ranges);
    const int64_t row_ranges =
        std::min(cell.batch, divide_up(divide_up(cell.batch, rows_that_fit), wanted) * wanted);

    parallel_for(call.executor, threads, row_ranges * cell.directions * unit_ranges,
                 [&](int64_t task) {
                     const int64_t unit_range = task % unit_ranges,
                                   row_range = task / unit_ranges / cell.directions;
                     const int direction = int(task / unit_ranges % cell.directions);
                     const auto row = [&](int64_t i) { return share(cell.batch, row_ranges, i); };
                     const auto column = [&](int64_t i) {
                         return direction * cell.hidden +
                                std::min(share(vectors, unit_ranges, i) * N, cell.hidden);
                     };
                     ColumnBlock<Cell> block(cell, {direction, row(row_range), row(row_range + 1),
                                                    column(unit_range), column(unit_range + 1)});
                     block.advance(0, cell.steps);
                     block.finish(row_sums);
                 });
}

// Gives each thread a segment of time, or returns false if the problem does not suit that. It
// serves memory-bound cells with short steps, where threads that shared a step would prefetch each
// other's cache lines and run no faster than one.
//
// A thread guesses the state that enters its segment by running the steps just before it. A guess
// is valid only if it equals, bit for bit, the final state of the segment before. Everything from
// the first wrong guess on is run again.
template <class Cell>
bool split_time(const Cell& cell, const Call& call, int64_t threads) {
    using ColumnState = typename ColumnBlock<Cell>::ColumnState;
    constexpr int64_t kMost =
        std::min<int64_t>(kMaxSegmentBytes / sizeof(ColumnState), ColumnBlock<Cell>::kMaxVectors);
    const int64_t vectors = cell.batch * divide_up(cell.width, Vec<typename Cell::Scalar>::kLanes);
    const int64_t segments = std::min({threads, kMaxSegments, cell.steps / (3 * kWarmUpSteps)});
    if (segments < 2 || vectors > kMost || cell.directions > 1) return false;

    const Extent all{0, 0, cell.batch, 0, cell.width};
    // The first segment needs no warming up, so it is longer by as much.
    const auto start = [&](int64_t i) {
        return i == 0 ? 0 : kWarmUpSteps + share(cell.steps - kWarmUpSteps, segments, i);
    };
    ColumnState guesses[kMaxSegments][kMost], ends[kMaxSegments][kMost];
    parallel_for(call.executor, threads, segments, [&](int64_t i) {
        ColumnBlock<Cell> block(cell, all);
        if (i > 0) block.template advance<false>(start(i) - kWarmUpSteps, start(i));
        block.save(guesses[i]);
        block.advance(start(i), start(i + 1));
        block.save(ends[i]);
    });

    int64_t valid = 1;
    while (valid < segments &&
           !std::memcmp(guesses[valid], ends[valid - 1], vectors * sizeof(ColumnState)))
        ++valid;
    [[maybe_unused]] const FlushDenormals scope;
    ColumnBlock<Cell> block(cell, all);
    block.restore(ends[valid - 1]);
    block.advance(start(valid), cell.steps);
    block.finish(nullptr);
    return true;
}

// Sums the parameter gradients over the batch. `row_sums` is (batch, kParameterGradients, width).
template <class Cell>
void sum_rows(const Cell& cell, typename Cell::Scalar* row_sums) {
    const int64_t length = Cell::kParameterGradients * cell.width;
    for (int64_t row = 1; row < cell.batch; ++row)
        for (int64_t i = 0; i < length; ++i) row_sums[i] += row_sums[row * length + i];
    for (int k = 0; k < Cell::kParameterGradients; ++k)
        for (int64_t column = 0; column < cell.width; ++column)
            if (auto* const sum = cell.parameter_gradient(k, column))
                *sum = cell.batch > 0 ? row_sums[k * cell.width + column] : 0;
}

template <class Cell>
void run(const Cell& cell, const Call& call) {
    static_assert(check_column_cell<Cell>());
    static_assert(ColumnTraits<Cell, Lanes<typename Cell::Scalar, true>>::kChecked);
    const int64_t columns = cell.batch * cell.width;
    const int64_t threads = useful_threads(call.executor, cell.steps * columns, kColumnGrain);
    // Parameter gradients are summed in the order of time, which splitting it would change.
    if constexpr (Cell::kMemoryBound && Cell::kParameterGradients == 0)
        if (split_time(cell, call, threads)) return;
    auto* const row_sums = row_sums_of(cell, call);
    if (columns > 0) split_columns(cell, call, threads, row_sums);
    if constexpr (Cell::kParameterGradients > 0) sum_rows(cell, row_sums);
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
