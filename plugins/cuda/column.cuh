// One thread's view of a column cell. The grid runs over (row, unit) in x and directions in y.
#pragma once

#include "cells/columns.h"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

// Index is the type of steps and offsets. With kPlain the cell must be in its plain case.
template <class Cell, int N = 1, class Index = int64_t, bool kPlain = false>
struct Column {
    using L = Lanes<typename Cell::Scalar, N>;
    using R = typename L::Real;
    using Constants = decltype(std::declval<Cell>().constants(L{}, Site{}));
    using Carried = decltype(std::declval<Cell>().initial(L{}, Site{}));
    using Inputs = decltype(std::declval<Cell>().fetch(L{}, Site{}, 0));
    using Step = decltype(std::declval<Cell>().prepare(Constants{}, Inputs{}));
    using Drive = decltype(Step::drive);

    struct Fetched {
        Inputs inputs;
        int32_t padded;
    };

    const Cell& cell;
    const Index steps;
    // Threads past the last column still have barriers to keep. They read column 0 and write
    // nothing.
    const bool exists;
    const SiteOf<Index> site;
    const Constants constants;
    Sums<R, Cell::kSums> sums = {};

    // `offset` counts from the block's first column, and a block has `width` of them.
    TRTRNN_INLINE Column(const Cell& of, int width, int offset)
        : cell(of),
          steps(of.steps),
          exists(Index(blockIdx.x) * width + offset < Index(of.batch * of.hidden)),
          site(locate(of.hidden, exists ? Index(blockIdx.x) * width + offset : 0)),
          constants(of.constants(L{}, site)) {}

    TRTRNN_INLINE Carried initial() const { return cell.initial(L{}, site); }

    // Clamping the step keeps the loads free of branches, so that they issue back to back. It
    // needs a sequence of at least one step.
    TRTRNN_INLINE Fetched fetch(Index step) const {
        const Index t = cell.time(step < steps - 1 ? step : steps - 1, blockIdx.y);
        return {cell.fetch(L{}, site, t), kPlain ? 0 : cell.padded(t, site.row)};
    }

    TRTRNN_INLINE Step prepare(const Fetched& fetched) const {
        return cell.prepare(constants, fetched.inputs);
    }

    // Whether the state passes this step unchanged.
    TRTRNN_INLINE bool holds(Index step, int32_t padded) const {
        return (!kPlain && padded) || step >= steps;
    }

    TRTRNN_INLINE void emit(Index step, int32_t padded, const Step& values, R before, R after) {
        if (!exists || step >= steps) return;
        const Index t = cell.time(step, blockIdx.y);
        if (!kPlain && padded) return cell.blank(L{}, site, t);
        cell.emit(L{}, site, t, constants, values, before, after, sums);
    }

    TRTRNN_INLINE void finish(Carried carried) const {
        if (exists) cell.finish(L{}, site, carried);
    }

private:
    static TRTRNN_INLINE SiteOf<Index> locate(Index hidden, Index index) {
        return {index / hidden, blockIdx.y * hidden + index % hidden, int(blockIdx.y)};
    }
};

}  // namespace trtrnn::cuda
