// Column cells and dense cells share these views of sequence tensors, and the loop over time.
//
// A cell never reads or writes memory itself. A schedule passes it `lanes`, an object whose
// `load(address)` and `store(address, value)` move a few neighbouring units at once, as one value
// of type `L::Real`. That is a SIMD vector on the CPU, and one to four scalars on a GPU.
#pragma once

#include <concepts>

#include "cells/kernel.h"
#include "cells/math.h"

namespace trtrnn {

enum class Direction { forward, reverse, both };

inline int direction_count(const Rules& rules) {
    return Direction(rules.attribute("direction")) == Direction::both ? 2 : 1;
}

// Returns the number of units in all directions together.
inline int64_t column_width(const Rules& rules) {
    return direction_count(rules) * rules.attribute("hidden_size");
}

// An op's sequences take their time and batch axes from one of its inputs.
struct SequenceAxes {
    bool batch_first;
    Axis time, batch;

    SequenceAxes(const Rules& rules, Name input, bool is_batch_first)
        : batch_first(is_batch_first),
          time(rules.axis("time", input, batch_first)),
          batch(rules.axis("batch", input, !batch_first)) {}

    std::array<Axis, 3> with(Axis width) const {
        return {batch_first ? batch : time, batch_first ? time : batch, width};
    }
};

// Lanes of type L return this type when they load elements of type T. It converts to `L::Real`.
template <class L, class T>
using LoadedBy = decltype(std::declval<L>().load(std::declval<const T*>()));

// A coordinate names one unit of one batch row, and offsets from it are computed in its Index type.
// A GPU needs three or four instructions for each 64-bit operation, so its schedules use 32 bits
// wherever the tensors are small enough.
template <class Index>
struct CoordOf {
    Index row, column;  // column = direction * hidden + unit
    int direction;
};

using Coord = CoordOf<int64_t>;

// This views a tensor whose first two axes are time and batch, in the order that its shape rule
// gives. Either axis broadcasts if its size is 1. The last axis holds `planes` interleaved values
// for each column.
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
    TRTRNN_INLINE T* at(int64_t t, CoordOf<I> coord) const {
        return data + (I(t) * I(time_stride) + (coord.row * I(row_stride) + coord.column * planes));
    }

    template <class L>
    TRTRNN_INLINE LoadedBy<L, T> load_or_zero(L lanes, int64_t t, auto coord) const {
        return data ? lanes.load(at(t, coord)) : LoadedBy<L, T>{};
    }

    template <class L>
    TRTRNN_INLINE void store_if_present(L lanes, int64_t t, auto coord,
                                        typename L::Real value) const {
        if (data) lanes.store(at(t, coord), value);
    }
};

// This views a (batch, width) tensor, which may be absent. A batch of 1 broadcasts.
template <class T>
struct Rows {
    T* data;
    int64_t stride;

    Rows(const Call& call, Name name)
        : data(call.data<T>(name)), stride(call.stride(name, "batch")) {}

    TRTRNN_INLINE T* at(auto coord) const { return data + coord.row * stride + coord.column; }

    template <class L>
    TRTRNN_INLINE typename L::Real load_or(L lanes, auto coord, int fill) const {
        using R = typename L::Real;
        return data ? R(lanes.load(at(coord))) : R(fill);
    }
};

// This base of every cell holds the recurrence's sizes, its order in time and its padding mask.
struct TimeLoop {
    int directions;
    int64_t steps, batch, width, hidden;  // width = directions * hidden
    // This tells whether direction 0 runs from the last step to the first. Direction 1 does the
    // opposite.
    bool first_descends;
    Sequence<const int32_t> pad;

    // `sequence` gives the sizes of time and batch, so it must not broadcast. A backward pass runs
    // `against_time`.
    TimeLoop(const Call& call, Name sequence, int64_t columns, bool against_time)
        : directions(direction_count(call)),
          steps(call.size(sequence, "time")),
          batch(call.size(sequence, "batch")),
          width(columns),
          hidden(width / directions),
          first_descends((Direction(call.attribute("direction")) == Direction::reverse) !=
                         against_time),
          pad(call, "pad") {}

    TRTRNN_INLINE bool descends(int direction) const { return first_descends != (direction == 1); }

    // Returns the index along the time axis of the step that runs after `step` others.
    template <class I>
    TRTRNN_INLINE I time(I step, int direction) const {
        return descends(direction) ? I(steps) - 1 - step : step;
    }

    // Returns non-zero where a row is padded. Converting it to bool would make a GPU wait here for
    // the load.
    template <class I>
    TRTRNN_INLINE int32_t padded(int64_t t, I row) const {
        return pad.data ? *pad.at(t, CoordOf<I>{row, 0, 0}) : 0;
    }
};

// `constants` returns this for a cell that has none.
template <class R>
struct NoConstants {};

// A cell travels to a GPU by value, among kernel parameters that may take 4 KB in all.
template <class Cell>
concept FitsKernelParameters = std::is_trivially_copyable_v<Cell> && (sizeof(Cell) <= 3 << 10);

template <class Cell, class L>
using ConstantsOf = decltype(std::declval<const Cell&>().constants(L{}, Coord{}));

template <class Cell, class L>
concept HasConstants = std::default_initializable<ConstantsOf<Cell, L>>;

}  // namespace trtrnn
