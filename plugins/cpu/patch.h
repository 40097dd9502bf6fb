// A patch of a column cell's columns, which one task takes through time. Within a step its vectors
// are independent, which hides the latency of the recurrence, and they are neighbours in memory,
// which lets the hardware prefetch.
#pragma once

#include "cells/columns.h"
#include "cpu/lanes.h"
#include "cpu/prefetcher.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// What a task keeps for its columns, on its stack. The first size stays in L1. A cell that memory
// bounds gains more from longer runs of addresses than it loses by going to L2.
constexpr int64_t kPatchBytes = 24 << 10, kMemoryBoundPatchBytes = 64 << 10;

struct Extent {
    int direction;
    int64_t first_row, end_row, first_column, end_column;
};

template <class Cell>
class Patch {
    using S = typename Cell::Scalar;
    using Whole = Lanes<S, true>;

public:
    using Carried = decltype(std::declval<Cell>().initial(Whole{}, Site{}));

private:
    struct Slot {
        [[no_unique_address]] decltype(std::declval<Cell>().constants(Whole{}, Site{})) constants;
        Carried carried;
        [[no_unique_address]] Sums<Vec<S>, Cell::kSums> sums;
    };

public:
    static constexpr int64_t kMaxVectors =
        (Cell::kMemoryBound ? kMemoryBoundPatchBytes : kPatchBytes) / sizeof(Slot);

    Patch(const Cell& cell, Extent extent) : cell_(cell), extent_(extent) {
        across([&](auto lanes, Site site, Slot& slot) {
            slot = {cell.constants(lanes, site), cell.initial(lanes, site), {}};
        });
    }

    // Unless kEmit, it writes nothing.
    template <bool kEmit = true>
    TRTRNN_FLATTEN void advance(int64_t begin, int64_t end) {
        // Copies, so that the compiler knows that no store changes them.
        const Cell cell = cell_;
        const Extent extent = extent_;
        const int64_t rows = extent.end_row - extent.first_row;
        // Walking a step the way that time goes makes one stream of addresses out of all the steps.
        const bool descends = cell.descends(extent.direction);
        for (int64_t i = begin; i < end; ++i) {
            const int64_t t = cell.time(i, extent.direction);
            // The hardware prefetcher stops at each page's end, which most steps cross.
            const int64_t next = cell.time(std::min(i + 1, cell.steps - 1), extent.direction);
            const auto blank = [&](auto lanes, Site site, Slot&) {
                if constexpr (kEmit) cell.blank(lanes, site, t);
            };
            const auto live = [&](auto lanes, Site site, Slot& slot) {
                cell.fetch(Prefetcher<S>{}, site, next);
                if constexpr (kEmit) cell.blank(Prefetcher<S>{}, site, next);
                const auto step = cell.prepare(slot.constants, cell.fetch(lanes, site, t));
                const auto before = slot.carried, after = step.drive.apply(before);
                slot.carried = after;
                if constexpr (kEmit)
                    cell.emit(lanes, site, t, slot.constants, step, value_of(before),
                              value_of(after), slot.sums);
            };
            for (int64_t r = 0; r < rows; ++r) {
                const int64_t row = descends ? extent.end_row - 1 - r : extent.first_row + r;
                cell.padded(t, row) ? along(extent, row, descends, blank)
                                    : along(extent, row, descends, live);
            }
        }
    }

    // `row_sums` is (batch, Cell::kSums, width).
    void finish([[maybe_unused]] S* row_sums) {
        across([&](auto lanes, Site site, Slot& slot) {
            cell_.finish(lanes, site, slot.carried);
            if constexpr (Cell::kSums > 0)
                for (int k = 0; k < Cell::kSums; ++k)
                    lanes.store(row_sums + (site.row * Cell::kSums + k) * cell_.width + site.column,
                                slot.sums.values[k]);
        });
    }

    void save(Carried* to) {
        across([&](auto, Site, Slot& slot) { *to++ = slot.carried; });
    }

    void restore(const Carried* from) {
        across([&](auto, Site, Slot& slot) { slot.carried = *from++; });
    }

private:
    // Calls visit(lanes, site, slot) for each vector of one row.
    template <class Visit>
    TRTRNN_INLINE void along(const Extent& extent, int64_t row, bool descends, Visit visit) {
        constexpr int64_t N = Whole::N;
        const int64_t size = extent.end_column - extent.first_column, whole = size / N;
        Slot* const slots = slots_ + (row - extent.first_row) * divide_up(size, N);
        const auto site = [&](int64_t i) {
            return Site{row, extent.first_column + i * N, extent.direction};
        };
        const int64_t stride = descends ? -1 : 1, end = descends ? -1 : whole;
        for (int64_t i = descends ? whole - 1 : 0; i != end; i += stride)
            visit(Whole{}, site(i), slots[i]);
        if (size % N) visit(Lanes<S, false>{int(size % N)}, site(whole), slots[whole]);
    }

    template <class Visit>
    TRTRNN_INLINE void across(Visit visit) {
        for (int64_t row = extent_.first_row; row < extent_.end_row; ++row)
            along(extent_, row, false, visit);
    }

    const Cell& cell_;
    const Extent extent_;
    Slot slots_[kMaxVectors];
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
