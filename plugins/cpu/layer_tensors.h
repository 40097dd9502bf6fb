// The schedules of layers read and write a node's tensors through these views.
#pragma once

#include "cells/layer_layout.h"
#include "cpu/vec.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// This views a tensor that has `size` floats for each direction, step and batch row. It may lack
// any of these axes, and its directions may be side by side in its last axis.
template <class T>
struct LayerTensor {
    T* data;
    int64_t direction_stride = 0, time_stride = 0, row_stride = 0;

    LayerTensor(const Call& call, Name name, int64_t size) : data(call.data<T>(name)) {
        if (!data) return;
        direction_stride = call.stride_or(name, "directions", size);
        time_stride = call.stride_or(name, "time", 0);
        row_stride = call.stride_or(name, "batch", 0);
    }

    TRTRNN_INLINE T* at(int direction, int64_t t, int64_t row) const {
        return data + direction * direction_stride + t * time_stride + row * row_stride;
    }
};

// This views the initial and the final value of h or c. A layer may lack either state.
struct LayerState {
    int64_t size;
    LayerTensor<const float> initial;
    LayerTensor<float> final;

    LayerState(const Call& call, Name from, Name to, int64_t units)
        : size(units), initial(call, from, units), final(call, to, units) {}

    // Copies a row's initial state to `to`, with `stride` floats from one unit to the next.
    TRTRNN_INLINE void load(int direction, int64_t row, float* to, int64_t stride = 1) const {
        const float* const from = initial.at(direction, 0, row);
        for (int64_t i = 0; i < size; ++i) to[i * stride] = initial.data ? from[i] : 0;
    }

    TRTRNN_INLINE void store(int direction, int64_t row, const float* from, bool zero,
                             int64_t stride = 1) const {
        if (!final.data) return;
        float* const to = final.at(direction, 0, row);
        for (int64_t i = 0; i < size; ++i) to[i] = zero ? 0 : from[i * stride];
    }
};

struct LayerTensors {
    int64_t steps;
    bool first_descends;
    PaddingForm padding_form;
    LayerTensor<const int32_t> padding;
    LayerTensor<const float> input;
    // A column layer calls its output h, and has no state of that name.
    LayerTensor<float> output;
    LayerState h, c;

    LayerTensors(const Call& call, const LayerLayout& layout, int phases, bool is_recurrent)
        : steps(layout.steps),
          first_descends(Direction(call.attribute("direction")) == Direction::reverse),
          padding_form(PaddingForm(call.attribute("padding_form"))),
          padding(call, "padding", 0),
          input(call, "input", 0),
          output(call, is_recurrent ? Name("y") : Name("h"), layout.phases[phases - 1].units),
          h(call, "h0", is_recurrent ? Name("h") : Name("none"), layout.phases[phases - 1].units),
          c(call, "c0", "c", layout.phases[0].units) {}

    // Returns the index along the time axis of the step that runs after `step` others.
    TRTRNN_INLINE int64_t time(int64_t step, int direction) const {
        return first_descends != (direction == 1) ? steps - 1 - step : step;
    }

    TRTRNN_INLINE bool is_padded(int64_t t, int64_t row) const {
        if (!padding.data) return false;
        const int32_t value = *padding.at(0, t, row);
        return padding_form == PaddingForm::mask ? value != 0 : t >= value;
    }

    TRTRNN_INLINE bool ends_in_zeros(int64_t row) const {
        return padding_form == PaddingForm::onnx_lengths && *padding.at(0, 0, row) == 0;
    }
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
