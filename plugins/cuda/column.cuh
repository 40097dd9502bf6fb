// One thread's view of a column cell. The grid runs over (row, unit) in x and directions in y.
#pragma once

#include "cells/columns.h"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

template <class Cell, int N = 1>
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
    // Threads past the last column still have barriers to keep. They read column 0 and write
    // nothing.
    const bool exists;
    const Site site;
    const Constants constants;
    Sums<R, Cell::kSums> sums = {};

    TRTRNN_INLINE Column(const Cell& of, int64_t index)
        : cell(of),
          exists(index < of.batch * of.hidden),
          site(locate(of, exists ? index : 0)),
          constants(of.constants(L{}, site)) {}

    TRTRNN_INLINE Carried initial() const { return cell.initial(L{}, site); }

    // Clamping the step keeps the loads free of branches, so that they issue back to back. It
    // needs a sequence of at least one step.
    TRTRNN_INLINE Fetched fetch(int64_t step) const {
        const int64_t t = cell.time(step < cell.steps ? step : cell.steps - 1, blockIdx.y);
        return {cell.fetch(L{}, site, t), cell.padded(t, site.row)};
    }

    TRTRNN_INLINE Step prepare(const Fetched& fetched) const {
        return cell.prepare(constants, fetched.inputs);
    }

    // Whether the state passes this step unchanged.
    TRTRNN_INLINE bool holds(int64_t step, int32_t padded) const {
        return padded || step >= cell.steps;
    }

    TRTRNN_INLINE void emit(int64_t step, int32_t padded, const Step& values, Carried before,
                            Carried after) {
        if (!exists || step >= cell.steps) return;
        const int64_t t = cell.time(step, blockIdx.y);
        if (padded) return cell.blank(L{}, site, t);
        cell.emit(L{}, site, t, constants, values, before, after, sums);
    }

    TRTRNN_INLINE void finish(Carried carried) const {
        if (exists) cell.finish(L{}, site, carried);
    }

private:
    static TRTRNN_INLINE Site locate(const Cell& of, int64_t index) {
        return {index / of.hidden, blockIdx.y * of.hidden + index % of.hidden, int(blockIdx.y)};
    }
};

}  // namespace trtrnn::cuda
