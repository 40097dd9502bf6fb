// One thread's view of a column cell. The grid runs over (row, unit) in x and directions in y.
#pragma once

#include "cells/columns.h"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

// With kPlain the cell must be in its plain case, and its tensors small enough for 32-bit offsets.
template <class Cell, int N = 1, bool kPlain = false>
struct Column {
    using L = Lanes<typename Cell::Scalar, N>;
    using R = typename L::Real;
    using Index = std::conditional_t<kPlain, uint32_t, int64_t>;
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

// float64 is for checking gradients, and slow on most GPUs whatever the schedule. It gets only the
// most general code, which shortens the build.
template <class Cell>
constexpr bool kTuned = sizeof(typename Cell::Scalar) == 4;

// Calls walk(std::bool_constant<kPlain>), the same way in every thread. The kernel decides, since
// whether a mask of one element pads anything is known only on the device.
template <class Cell, class Walk>
TRTRNN_INLINE void walk_plain_or_general(const Cell& cell, bool fits_32_bits, Walk walk) {
    if constexpr (kTuned<Cell>)
        if (fits_32_bits && cell.is_plain()) return walk(std::true_type{});
    walk(std::false_type{});
}

}  // namespace trtrnn::cuda
