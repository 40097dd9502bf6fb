// In a column cell, such as SRU or QRNN, each unit of each batch row is a recurrence of its own,
// called a column. Its state is one number, and no matrix mixes the columns.
//
// A cell derives from `Columns`, names its arithmetic type `Scalar`, and provides these functions.
// `lanes` loads and stores a few neighbouring columns, and `coord` says which.
//
//   constants(lanes, coord)        loads what does not change over time, such as biases
//   initial_state(lanes, coord)    loads the state before the first step
//   fetch(lanes, coord, t)         loads a step's inputs and computes nothing, so that a schedule
//                                  can call it many steps early
//   prepare(constants, fetched)    computes all that does not depend on the state, and returns a
//                                  step, whose `transition.apply(state)` gives the next state
//   store(lanes, coord, t, constants, step, before, after, sums)
//                                  stores a step's outputs, given the states before and after it
//   store_zeros(lanes, coord, t)   takes the place of `store` at a padded step
//   store_final_state(lanes, coord, state)
//
// `ColumnTraits` in column_contract.h refuses to compile a cell that breaks this contract.
#pragma once

#include "cells/sequence.h"
#include "cells/transitions.h"
#include "core/error.h"

namespace trtrnn {

// A cell redeclares any of these constants whose default does not suit it.
struct Columns : TimeLoop {
    // A linear cell's transitions compose, as `Affine` and `Leaky` do, so a GPU can split time.
    static constexpr bool kLinear = false;
    // A packable cell interleaves no planes, so a GPU thread can load several columns at once.
    static constexpr bool kPackable = false;
    // A memory-bound cell does too little arithmetic to hide its loads.
    static constexpr bool kMemoryBound = false;
    // `store` adds to this many `sums` for each column. The schedule totals sum k over time and
    // batch, in a fixed order, and writes it to `parameter_gradient(k, column)` unless that is
    // null.
    static constexpr int kParameterGradients = 0;

    // `sequence` must be (time, batch, width) or (batch, time, width), and must not broadcast.
    Columns(const Call& call, Name sequence, bool against_time)
        : TimeLoop(call, sequence, call.shape_of(sequence).shape[2], against_time) {}

    // Tells whether a GPU may use the loop that it compiles for the common case, in which no step
    // is padded. The mask is then absent, or is the single zero that an ONNX node has in its place.
    // A cell may add conditions, which the compiler can then assume in that loop.
    TRTRNN_INLINE bool is_common_case() const {
        return !pad.data || (pad.time_stride == 0 && pad.row_stride == 0 && *pad.data == 0);
    }
};

// These are one column's parameter gradients, summed over the steps so far.
template <class R, int N>
struct GradientSums {
    R values[N];

    template <int kTerms>
    TRTRNN_INLINE void add(const R (&terms)[kTerms]) {
        static_assert(kTerms == N, "sums.add takes one term for each of kParameterGradients");
        TRTRNN_UNROLL
        for (int i = 0; i < N; ++i) values[i] = values[i] + terms[i];
    }
};

template <class R>
struct GradientSums<R, 0> {};

// The workspace holds each batch row's sums, as (batch, kParameterGradients, width).
template <std::derived_from<Columns> Cell>
size_t workspace_bytes(CellType<Cell>, const Plan& plan) {
    if constexpr (Cell::kParameterGradients == 0) return 0;
    return plan.size(plan.first_input(), "batch") * Cell::kParameterGradients * column_width(plan) *
           sizeof(typename Cell::Scalar);
}

template <std::derived_from<Columns> Cell>
size_t prepared_bytes(CellType<Cell>, const Plan&) {
    return 0;
}

// Returns the workspace as the rows' sums, after checking that it was sized for this cell.
template <class Cell>
typename Cell::Scalar* row_sums_of(const Cell& cell, const Call& call) {
    if constexpr (Cell::kParameterGradients > 0)
        if (cell.width != column_width(call) ||
            cell.batch != call.size(call.first_input(), "batch"))
            fail(TRTRNN_FAILED, "a cell with parameter gradients must have the batch of its first ",
                 "input, and directions * hidden_size columns");
    return static_cast<typename Cell::Scalar*>(call.workspace);
}

}  // namespace trtrnn
