// Every GPU schedule of column cells calls the cell through `Column`, which binds it to one
// thread's N columns. The grid runs over (row, unit) in x, and over directions in y.
#pragma once

#include "cells/column_contract.h"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

// Index is the type of steps and offsets. With kCommonCase, the cell's `is_common_case` must hold.
template <class Cell, int N = 1, class Index = int64_t, bool kCommonCase = false>
struct Column {
    using L = Lanes<typename Cell::Scalar, N>;
    using R = typename L::Real;
    using Traits = ColumnTraits<Cell, L>;
    using Constants = typename Traits::Constants;
    using ColumnState = typename Traits::State;
    using Step = typename Traits::Step;
    using Transition = typename Traits::Transition;

    struct Fetched {
        typename Traits::Fetched inputs;
        int32_t padded;
    };

    const Cell& cell;
    const Index steps;
    // Threads past the last column must still reach every barrier. They read column 0 and write
    // nothing.
    const bool exists;
    const CoordOf<Index> coord;
    const Constants constants;
    typename Traits::Sums sums = {};

    // `offset` counts from the block's first column, and a block has `width` of them.
    TRTRNN_INLINE Column(const Cell& of, int width, int offset)
        : cell(of),
          steps(of.steps),
          exists(Index(blockIdx.x) * width + offset < Index(of.batch * of.hidden)),
          coord(locate(of.hidden, exists ? Index(blockIdx.x) * width + offset : 0)),
          constants(of.constants(L{}, coord)) {}

    TRTRNN_INLINE ColumnState initial_state() const { return cell.initial_state(L{}, coord); }

    // Loads a step's inputs, or the last step's if it is past the end. That keeps the loads free of
    // branches, so they issue back to back. The sequence must have at least one step.
    TRTRNN_INLINE Fetched fetch(Index step) const {
        const Index t = cell.time(step < steps - 1 ? step : steps - 1, blockIdx.y);
        return {cell.fetch(L{}, coord, t), kCommonCase ? 0 : cell.padded(t, coord.row)};
    }

    TRTRNN_INLINE Step prepare(const Fetched& fetched) const {
        return cell.prepare(constants, fetched.inputs);
    }

    // Tells whether the state passes through this step unchanged.
    TRTRNN_INLINE bool skips(Index step, int32_t padded) const {
        return (!kCommonCase && padded) || step >= steps;
    }

    TRTRNN_INLINE void store(Index step, int32_t padded, const Step& values, R before, R after) {
        if (!exists || step >= steps) return;
        const Index t = cell.time(step, blockIdx.y);
        if (!kCommonCase && padded) return cell.store_zeros(L{}, coord, t);
        cell.store(L{}, coord, t, constants, values, before, after, sums);
    }

    TRTRNN_INLINE void store_final_state(ColumnState state) const {
        if (exists) cell.store_final_state(L{}, coord, state);
    }

    // Returns the place of this column's kth sum in `row_sums`, which is (batch, sums, width).
    TRTRNN_INLINE typename Cell::Scalar* row_sum(typename Cell::Scalar* row_sums, int k) const {
        return &row_sums[(int64_t(coord.row) * Cell::kParameterGradients + k) * cell.width +
                         coord.column];
    }

private:
    static TRTRNN_INLINE CoordOf<Index> locate(Index hidden, Index index) {
        return {index / hidden, blockIdx.y * hidden + index % hidden, int(blockIdx.y)};
    }
};

}  // namespace trtrnn::cuda
