// Column recurrences: each (batch row, unit) carries one number through time, on its own.
//
// A schedule runs a cell on a few neighbouring units at once, its `lanes`, which load and store
// them as one value of type R. For each site it calls
//
//   constants(lanes, site)         what stays the same through time
//   initial(lanes, site)           the number carried into the first step
//   fetch(lanes, site, t)          loads alone, so that they can be issued far ahead
//   prepare(constants, fetched)    all that does not depend on the carried number: a Step
//   step.drive.apply(carried)      the recurrence itself
//   emit(lanes, site, t, constants, step, before, after, sums)    or blank(...) where padded
//   finish(lanes, site, carried)
//
// A cell with kLinear has a drive that composes (`then`, `identity`), so time can be split. One
// with kSums > 0 adds to `sums` in emit; the schedule totals each over time and batch into
// total(k), in a fixed order.
#pragma once

#include "cells/math.h"
#include "core/plan.h"

namespace trtrnn {

enum class Direction { forward, reverse, both };

inline int direction_count(const Rules& rules) {
    return Direction(rules.attribute("direction")) == Direction::both ? 2 : 1;
}

inline int64_t column_width(const Rules& rules) {
    return direction_count(rules) * rules.attribute("hidden_size");
}

// The workspace of a cell with sums: (batch, sums, width), where `state` is (batch, width).
inline size_t row_sums_bytes(const Plan& plan, const char* state, int sums) {
    const trtrnn_tensor& tensor = plan.shape_of(state);
    return tensor.shape[0] * sums * tensor.shape[1] * size_of(tensor.dtype);
}

struct Site {
    int64_t row, column;  // column = direction * hidden + unit
};

// A (time, batch, width * planes) tensor with the planes fastest. An axis of size 1 broadcasts.
template <class T>
struct Sequence {
    T* data;
    int64_t time_stride, row_stride;
    int planes;

    Sequence(const Call& call, const char* name, int plane_count = 1)
        : data(call.data<T>(name)), planes(plane_count) {
        const trtrnn_tensor& tensor = call.shape_of(name);
        const int64_t row = tensor.rank == 3 ? tensor.shape[2] : 1;
        time_stride = tensor.shape[0] == 1 ? 0 : tensor.shape[1] * row;
        row_stride = tensor.shape[1] == 1 ? 0 : row;
    }

    TRTRNN_INLINE T* at(int64_t t, Site site) const {
        return data + t * time_stride + (site.row * row_stride + site.column * planes);
    }
};

// A (batch, width) tensor, perhaps absent. A batch of 1 broadcasts.
template <class T>
struct Rows {
    T* data;
    int64_t stride;

    Rows(const Call& call, const char* name) : data(call.data<T>(name)) {
        const trtrnn_tensor& tensor = call.shape_of(name);
        stride = tensor.shape[0] == 1 ? 0 : tensor.shape[1];
    }

    TRTRNN_INLINE T* at(Site site) const { return data + site.row * stride + site.column; }

    template <class L>
    TRTRNN_INLINE typename L::Real load_or(L lanes, Site site, int fill) const {
        using R = typename L::Real;
        return data ? R(lanes.load(at(site))) : R(fill);
    }
};

// What every column cell starts from: its extent, its order in time, and its padding.
struct Columns {
    int64_t steps, batch, hidden, width;
    int directions;
    bool first_descends;  // a second direction runs the other way
    Sequence<const int32_t> pad;

    // `lead` is a sequence that does not broadcast. A gradient runs `against_time`.
    Columns(const Call& call, const char* lead, bool against_time)
        : steps(call.shape_of(lead).shape[0]),
          batch(call.shape_of(lead).shape[1]),
          hidden(call.attribute("hidden_size")),
          width(column_width(call)),
          directions(direction_count(call)),
          first_descends((Direction(call.attribute("direction")) == Direction::reverse) !=
                         against_time),
          pad(call, "pad") {}

    TRTRNN_INLINE int64_t time(int64_t step, int direction) const {
        return first_descends != (direction == 1) ? steps - 1 - step : step;
    }

    // Left as the integer that was loaded, so that a GPU does not wait for it here.
    TRTRNN_INLINE int32_t padded(int64_t t, int64_t row) const {
        return pad.data ? *pad.at(t, {row, 0}) : 0;
    }
};

// The drive carried -> gain * carried + offset.
template <class R>
struct Affine {
    R gain, offset;

    static TRTRNN_INLINE Affine identity() { return {1, 0}; }
    TRTRNN_INLINE R apply(R carried) const { return gain * carried + offset; }
    TRTRNN_INLINE Affine then(Affine next) const { return {next.gain * gain, next.apply(offset)}; }
};

template <class R, int N>
struct Sums {
    R values[N > 0 ? N : 1];
};

}  // namespace trtrnn
