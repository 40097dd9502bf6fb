// One CPU task takes a block of a column cell's columns through time. Within a step the block's
// vectors are independent, which hides the latency of the recurrence. They are also adjacent in
// memory, which lets the hardware prefetch them.
#pragma once

#include "cells/column_contract.h"
#include "cpu/pair.h"
#include "cpu/prefetcher.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// A task keeps this many bytes of constants, states and sums on its stack. The first size fits in
// L1. A memory-bound cell gains more from longer runs of addresses than it loses by spilling to L2.
constexpr int64_t kBlockBytes = 24 << 10, kMemoryBoundBlockBytes = 64 << 10;

struct Extent {
    int direction;
    int64_t first_row, end_row, first_column, end_column;
};

// These join the states of two neighbouring vectors into one, and split it again.
template <class S>
TRTRNN_INLINE Pair<S> join(Vec<S> low, Vec<S> high) {
    return {low, high};
}

template <class S>
TRTRNN_INLINE Compensated<Pair<S>> join(Compensated<Vec<S>> low, Compensated<Vec<S>> high) {
    return {join(low.value, high.value), join(low.error, high.error)};
}

template <class S>
TRTRNN_INLINE void split(Pair<S> both, Vec<S>& low, Vec<S>& high) {
    low = both.low, high = both.high;
}

template <class S>
TRTRNN_INLINE void split(Compensated<Pair<S>> both, Compensated<Vec<S>>& low,
                         Compensated<Vec<S>>& high) {
    split(both.value, low.value, high.value);
    split(both.error, low.error, high.error);
}

template <class Cell>
class ColumnBlock {
    using S = typename Cell::Scalar;
    using FullLanes = Lanes<S, true>;
    using Traits = ColumnTraits<Cell, FullLanes>;

public:
    using ColumnState = typename Traits::State;

private:
    struct Slot {
        [[no_unique_address]] typename Traits::Constants constants;
        ColumnState state;
        [[no_unique_address]] typename Traits::Sums sums;
    };

    // A cell with little arithmetic and nothing but its state steps two vectors at once. That
    // halves the cost of its addresses and its prefetches, and gives the CPU two chains to overlap.
    static constexpr bool kInPairs = Cell::kMemoryBound && Cell::kPackable &&
                                     Cell::kParameterGradients == 0 &&
                                     std::same_as<typename Traits::Constants, NoConstants<Vec<S>>>;
    // On Zen 4, a memory-bound cell's long steps push each other out of L1 before they are used.
    static constexpr int kCache = Cell::kMemoryBound && kVectorBytes == 64 ? kIntoL2 : kIntoL1;

public:
    static constexpr int64_t kMaxVectors =
        (Cell::kMemoryBound ? kMemoryBoundBlockBytes : kBlockBytes) / sizeof(Slot);

    ColumnBlock(const Cell& cell, Extent extent) : cell_(cell), extent_(extent) {
        for_all([&](auto lanes, Coord coord, Slot& slot) {
            slot = {cell.constants(lanes, coord), cell.initial_state(lanes, coord), {}};
        });
    }

    // Runs the steps from `begin` to `end`. Without kStores it updates the states but stores no
    // outputs.
    template <bool kStores = true>
    TRTRNN_FLATTEN void advance(int64_t begin, int64_t end) {
        // These are copies, so that the compiler knows that no store changes them.
        const Cell cell = cell_;
        const Extent extent = extent_;
        const int64_t rows = extent.end_row - extent.first_row;
        // Visiting a step's columns in the direction of time makes all steps one stream of
        // addresses.
        const bool descends = cell.descends(extent.direction);
        for (int64_t i = begin; i < end; ++i) {
            const int64_t t = cell.time(i, extent.direction);
            // The hardware prefetcher stops at each page's end, which most steps cross.
            const int64_t next = cell.time(std::min(i + 1, cell.steps - 1), extent.direction);
            const auto store_zeros = [&](auto lanes, Coord coord, Slot&) {
                if constexpr (kStores) cell.store_zeros(lanes, coord, t);
            };
            const auto step_from = [&]<class L>(L lanes, Coord coord, auto before,
                                                const auto& constants, auto& sums) {
                const Prefetcher<S, sizeof(typename L::Real) / kVectorBytes, kCache> prefetcher;
                cell.fetch(prefetcher, coord, next);
                if constexpr (kStores) cell.store_zeros(prefetcher, coord, next);
                const auto step = cell.prepare(constants, cell.fetch(lanes, coord, t));
                const auto after = step.transition.apply(before);
                if constexpr (kStores)
                    cell.store(lanes, coord, t, constants, step, value_of(before), value_of(after),
                               sums);
                return after;
            };
            const auto compute = [&]<class L>(L lanes, Coord coord, Slot& slot) {
                if constexpr (std::same_as<L, PairLanes<S>>) {
                    ColumnState &low = slot.state, &high = (&slot)[1].state;
                    GradientSums<Pair<S>, 0> none;
                    split(step_from(lanes, coord, join(low, high), NoConstants<Pair<S>>{}, none),
                          low, high);
                } else {
                    slot.state = step_from(lanes, coord, slot.state, slot.constants, slot.sums);
                }
            };
            for (int64_t r = 0; r < rows; ++r) {
                const int64_t row = descends ? extent.end_row - 1 - r : extent.first_row + r;
                cell.padded(t, row) ? for_row(extent, row, descends, store_zeros)
                                    : for_row<kInPairs>(extent, row, descends, compute);
            }
        }
    }

    // Stores the final states, and the sums into `row_sums`, which is (batch, kParameterGradients,
    // width).
    void finish([[maybe_unused]] S* row_sums) {
        for_all([&](auto lanes, Coord coord, Slot& slot) {
            cell_.store_final_state(lanes, coord, slot.state);
            if constexpr (Cell::kParameterGradients > 0)
                for (int k = 0; k < Cell::kParameterGradients; ++k)
                    lanes.store(row_sums +
                                    (coord.row * Cell::kParameterGradients + k) * cell_.width +
                                    coord.column,
                                slot.sums.values[k]);
        });
    }

    void save(ColumnState* to) {
        for_all([&](auto, Coord, Slot& slot) { *to++ = slot.state; });
    }

    void restore(const ColumnState* from) {
        for_all([&](auto, Coord, Slot& slot) { slot.state = *from++; });
    }

private:
    // Calls visit(lanes, coord, slot) for each vector of one row, or for each pair and the rest.
    template <bool kPairs = false, class Visit>
    TRTRNN_INLINE void for_row(const Extent& extent, int64_t row, bool descends, Visit visit) {
        constexpr int64_t N = FullLanes::N;
        const int64_t size = extent.end_column - extent.first_column, full = size / N;
        Slot* const slots = slots_ + (row - extent.first_row) * divide_up(size, N);
        const auto coord = [&](int64_t i) {
            return Coord{row, extent.first_column + i * N, extent.direction};
        };
        using Whole = std::conditional_t<kPairs, PairLanes<S>, FullLanes>;
        constexpr int64_t kWidth = kPairs ? 2 : 1;
        const int64_t whole = full - full % kWidth;
        const int64_t stride = descends ? -kWidth : kWidth, end = descends ? -kWidth : whole;
        for (int64_t i = descends ? whole - kWidth : 0; i != end; i += stride)
            visit(Whole{}, coord(i), slots[i]);
        if (kPairs && whole < full) visit(FullLanes{}, coord(whole), slots[whole]);
        if (size % N) visit(Lanes<S, false>{int(size % N)}, coord(full), slots[full]);
    }

    template <class Visit>
    TRTRNN_INLINE void for_all(Visit visit) {
        for (int64_t row = extent_.first_row; row < extent_.end_row; ++row)
            for_row(extent_, row, false, visit);
    }

    const Cell& cell_;
    const Extent extent_;
    Slot slots_[kMaxVectors];
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
