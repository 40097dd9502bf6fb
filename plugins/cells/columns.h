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
// A cell with kLinear has a drive that composes (`then`, `identity`), so time can be split. Its
// `refine(carried, applied)` gives what to carry on, from the result of plain arithmetic. One
// with kSums > 0 adds to `sums` in emit; the schedule totals each over time and batch into
// total(k, column), in a fixed order. One with kPackable interleaves no planes, so a GPU thread
// can load several units at once. One with kMemoryBound does too little arithmetic to hide its
// loads.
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

// The time and batch axes of an op's sequences, which are those of its input `lead`.
struct SequenceAxes {
    bool batch_first;
    Axis time, batch;

    SequenceAxes(const Rules& rules, Name lead, bool is_batch_first)
        : batch_first(is_batch_first),
          time(rules.axis("time", lead, batch_first)),
          batch(rules.axis("batch", lead, !batch_first)) {}

    std::array<Axis, 3> with(Axis width) const {
        return {batch_first ? batch : time, batch_first ? time : batch, width};
    }
};

// The workspace of a cell with sums: (batch, sums, width), where `state` is (batch, width).
inline size_t row_sums_bytes(const Plan& plan, Name state, int sums) {
    const trtrnn_tensor& tensor = plan.shape_of(state);
    return tensor.shape[0] * sums * tensor.shape[1] * size_of(tensor.dtype);
}

// What lanes of type L give for elements of type T. It converts to their R.
template <class L, class T>
using LoadedBy = decltype(std::declval<L>().load(std::declval<const T*>()));

// Offsets from a site are worked out in its Index type. A GPU needs three or four instructions for
// each operation on 64 bits, so its schedules use 32 wherever the tensors are small enough.
template <class Index>
struct SiteOf {
    Index row, column;  // column = direction * hidden + unit
    int direction;
};

using Site = SiteOf<int64_t>;

// A tensor whose first two axes are time and batch, in the order that its rule gives. Either
// broadcasts if its size is 1. The last axis is (width, planes), with the planes fastest.
template <class T>
struct Sequence {
    T* data;
    int64_t time_stride, row_stride;
    int planes;

    Sequence(const Call& call, Name name, int plane_count = 1)
        : data(call.data<T>(name)),
          time_stride(call.stride(name, "time")),
          row_stride(call.stride(name, "batch")),
          planes(plane_count) {}

    template <class I>
    TRTRNN_INLINE T* at(int64_t t, SiteOf<I> site) const {
        return data + (I(t) * I(time_stride) + (site.row * I(row_stride) + site.column * planes));
    }

    template <class L>
    TRTRNN_INLINE LoadedBy<L, T> load_or_zero(L lanes, int64_t t, auto site) const {
        return data ? lanes.load(at(t, site)) : LoadedBy<L, T>{};
    }

    template <class L>
    TRTRNN_INLINE void store_if_present(L lanes, int64_t t, auto site,
                                        typename L::Real value) const {
        if (data) lanes.store(at(t, site), value);
    }
};

// A (batch, width) tensor, perhaps absent. A batch of 1 broadcasts.
template <class T>
struct Rows {
    T* data;
    int64_t stride;

    Rows(const Call& call, Name name)
        : data(call.data<T>(name)), stride(call.stride(name, "batch")) {}

    TRTRNN_INLINE T* at(auto site) const { return data + site.row * stride + site.column; }

    template <class L>
    TRTRNN_INLINE typename L::Real load_or(L lanes, auto site, int fill) const {
        using R = typename L::Real;
        return data ? R(lanes.load(at(site))) : R(fill);
    }
};

// What every column cell starts from: its extent, its order in time, and its padding.
struct Columns {
    static constexpr bool kLinear = false, kPackable = false, kMemoryBound = false;
    static constexpr int kSums = 0;

    int directions;
    int64_t steps, batch, width, hidden;
    bool first_descends;  // a second direction runs the other way
    Sequence<const int32_t> pad;

    // `whole` is a sequence of one plane that does not broadcast. A gradient runs `against_time`.
    Columns(const Call& call, Name whole, bool against_time)
        : Columns(call, whole, call.shape_of(whole).shape[2], against_time) {}

    Columns(const Call& call, Name whole, int64_t columns, bool against_time)
        : directions(direction_count(call)),
          steps(call.size(whole, "time")),
          batch(call.size(whole, "batch")),
          width(columns),
          hidden(width / directions),
          first_descends((Direction(call.attribute("direction")) == Direction::reverse) !=
                         against_time),
          pad(call, "pad") {}

    TRTRNN_INLINE bool descends(int direction) const { return first_descends != (direction == 1); }

    template <class I>
    TRTRNN_INLINE I time(I step, int direction) const {
        return descends(direction) ? I(steps) - 1 - step : step;
    }

    // Left as the integer that was loaded, so that a GPU does not wait for it here.
    template <class I>
    TRTRNN_INLINE int32_t padded(int64_t t, I row) const {
        return pad.data ? *pad.at(t, SiteOf<I>{row, 0, 0}) : 0;
    }

    // Whether this is the common case, for which cuda/prefetch.cuh has a loop of its own. Nothing
    // is padded in it: the mask is absent, or is the single zero that an ONNX node has in its
    // place.
    TRTRNN_INLINE bool is_plain() const {
        return !pad.data || (pad.time_stride == 0 && pad.row_stride == 0 && *pad.data == 0);
    }
};

template <class R>
struct NoConstants {};

// The drive carried -> gain * carried + offset.
template <class R>
struct Affine {
    R gain, offset;

    static TRTRNN_INLINE Affine identity() { return {1, 0}; }
    TRTRNN_INLINE R apply(R carried) const { return gain * carried + offset; }
    TRTRNN_INLINE R refine(R, R applied) const { return applied; }
    TRTRNN_INLINE Affine then(Affine next) const { return {next.gain * gain, next.apply(offset)}; }
};

// A number, and what rounding has dropped from it.
template <class R>
struct Compensated {
    R value, error;
};

template <class R>
TRTRNN_INLINE R value_of(R carried) {
    return carried;
}

template <class R>
TRTRNN_INLINE R value_of(Compensated<R> carried) {
    return carried.value;
}

// The drive carried -> (1 - leak) * carried + offset, for a leak that may be tiny. Rounding then
// swallows a fixed share of each small step, which would add up to 1e-3 at a leak of 1e-4; so the
// leak is never subtracted from 1, and the rounding error is carried along.
template <class R>
struct Leaky {
    R leak, offset;

    static TRTRNN_INLINE Leaky identity() { return {0, 0}; }

    // Without compensation, which is accurate enough for a few hundred steps.
    TRTRNN_INLINE R apply(R value) const { return (1 - leak) * value + offset; }

    TRTRNN_INLINE Compensated<R> apply(Compensated<R> carried) const {
        return refine(carried, apply(carried.value));
    }

    TRTRNN_INLINE Compensated<R> refine(Compensated<R> carried, R applied) const {
        const R old = carried.value, change = (offset - leak * old) + (1 - leak) * carried.error;
        const R sum = old + change, taken = sum - old;
        const R error = (old - (sum - taken)) + (change - taken);
        // From a leak of 1/2 the plain form loses nothing, and it is exact at 1.
        return {if_less(leak, R(0.5), sum, applied), if_less(leak, R(0.5), error, R(0))};
    }

    TRTRNN_INLINE Leaky then(Leaky next) const {
        return {(1 - next.leak) * leak + next.leak, next.apply(offset)};
    }
};

template <class R, int N>
struct Sums {
    R values[N];

    TRTRNN_INLINE void add(const R (&terms)[N]) {
        TRTRNN_UNROLL
        for (int i = 0; i < N; ++i) values[i] = values[i] + terms[i];
    }
};

template <class R>
struct Sums<R, 0> {};

}  // namespace trtrnn
