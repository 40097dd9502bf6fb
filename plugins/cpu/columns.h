// The CPU schedule of column cells. A task takes a patch of columns through all of time. Within a
// step its vectors are independent, which hides the latency of the recurrence, and they are
// neighbours in memory, which lets the hardware prefetch.
#pragma once

#include <concepts>
#include <numeric>

#include "cells/columns.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// What a task keeps for its columns. Larger patches stream better; this much stays in L1.
constexpr int64_t kPatchBytes = 24 << 10;
// A narrower patch has too few independent vectors to hide the recurrence's latency.
constexpr int64_t kMinPatchVectors = 4;
// Elements that repay waking a thread.
constexpr int64_t kColumnGrain = 8 << 10;

template <class Cell>
class ColumnSchedule {
    using S = typename Cell::Scalar;
    using R = Vec<S>;
    using Whole = Lanes<S, true>;
    static constexpr int64_t N = R::kLanes;

    struct Slot {
        [[no_unique_address]] decltype(std::declval<Cell>().constants(Whole{}, Site{})) constants;
        decltype(std::declval<Cell>().initial(Whole{}, Site{})) carried;
        [[no_unique_address]] Sums<R, Cell::kSums> sums;
    };
    static constexpr int64_t kSlots = kPatchBytes / sizeof(Slot);

    struct Patch {
        int direction;
        int64_t first_row, end_row, first_column, end_column;
    };

public:
    static void run(const Cell& cell, const Call& call) {
        S* const row_sums = static_cast<S*>(call.workspace);
        if (cell.batch * cell.width > 0) sweep_all(cell, row_sums, call.executor);
        if constexpr (Cell::kSums > 0) total(cell, row_sums);
    }

private:
    // Rows are split before units, since whole rows make the longest runs in memory.
    static void sweep_all(const Cell& cell, S* row_sums, const trtrnn_executor& executor) {
        const int64_t threads =
            useful_threads(executor, cell.steps * cell.batch * cell.width, kColumnGrain);
        const int64_t wanted = divide_up(threads, cell.directions);
        const int64_t vectors = divide_up(cell.hidden, N);
        const int64_t to_share =
            std::min(cell.batch < 4 * wanted ? wanted / std::gcd(wanted, cell.batch) : 1,
                     divide_up(vectors, kMinPatchVectors));
        const int64_t strips = divide_up(divide_up(vectors, kSlots), to_share) * to_share;
        const int64_t rows_that_fit = kSlots / divide_up(vectors, strips);
        const int64_t bands =
            std::min(cell.batch, divide_up(divide_up(cell.batch, rows_that_fit), wanted) * wanted);

        parallel_for(executor, threads, bands * cell.directions * strips, [&](int64_t task) {
            const int64_t strip = task % strips, band = task / strips / cell.directions;
            const int direction = int(task / strips % cell.directions);
            const auto row = [&](int64_t i) { return share(cell.batch, bands, i); };
            const auto column = [&](int64_t i) {
                return direction * cell.hidden +
                       std::min(share(vectors, strips, i) * N, cell.hidden);
            };
            sweep(cell, {direction, row(band), row(band + 1), column(strip), column(strip + 1)},
                  row_sums);
        });
    }

    // Calls visit(lanes, site, slot) along one row of the patch, and returns the next row's slots.
    template <class Visit>
    static TRTRNN_INLINE Slot* along(const Patch& patch, int64_t row, Slot* slot, Visit visit) {
        for_vectors<S>(patch.first_column, patch.end_column, [&](auto lanes, int64_t column) {
            visit(lanes, Site{row, column, patch.direction}, *slot++);
        });
        return slot;
    }

    template <class Visit>
    static TRTRNN_INLINE void across(const Patch& patch, Slot* slot, Visit visit) {
        for (int64_t row = patch.first_row; row < patch.end_row; ++row)
            slot = along(patch, row, slot, visit);
    }

    // The cell comes by value, so that the compiler knows that no store changes it.
    TRTRNN_FLATTEN static void sweep(const Cell cell, const Patch patch, S* row_sums) {
        Slot slots[kSlots];
        across(patch, slots, [&](auto lanes, Site site, Slot& slot) {
            slot = {cell.constants(lanes, site), cell.initial(lanes, site), {}};
        });
        for (int64_t i = 0; i < cell.steps; ++i) {
            const int64_t t = cell.time(i, patch.direction);
            const auto blank = [&](auto lanes, Site site, Slot&) { cell.blank(lanes, site, t); };
            const auto advance = [&](auto lanes, Site site, Slot& slot) {
                const auto step = cell.prepare(slot.constants, cell.fetch(lanes, site, t));
                const auto before = slot.carried, after = step.drive.apply(before);
                slot.carried = after;
                cell.emit(lanes, site, t, slot.constants, step, before, after, slot.sums);
            };
            Slot* slot = slots;
            for (int64_t row = patch.first_row; row < patch.end_row; ++row)
                slot = cell.padded(t, row) ? along(patch, row, slot, blank)
                                           : along(patch, row, slot, advance);
        }
        across(patch, slots, [&](auto lanes, Site site, Slot& slot) {
            cell.finish(lanes, site, slot.carried);
            if constexpr (Cell::kSums > 0)
                for (int k = 0; k < Cell::kSums; ++k)
                    lanes.store(row_sums + (site.row * Cell::kSums + k) * cell.width + site.column,
                                slot.sums.values[k]);
        });
    }

    static void total(const Cell& cell, S* row_sums) {
        const int64_t length = Cell::kSums * cell.width;
        for (int64_t row = 1; row < cell.batch; ++row)
            for (int64_t i = 0; i < length; ++i) row_sums[i] += row_sums[row * length + i];
        for (int k = 0; k < Cell::kSums; ++k)
            for (int64_t column = 0; column < cell.width; ++column)
                if (S* const sum = cell.total(k, column))
                    *sum = cell.batch > 0 ? row_sums[k * cell.width + column] : 0;
    }
};

template <std::derived_from<Columns> Cell>
void run(const Cell& cell, const Call& call) {
    ColumnSchedule<Cell>::run(cell, call);
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
