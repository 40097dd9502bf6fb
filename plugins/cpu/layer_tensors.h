// The schedules of layers read and write a node's tensors through these views.
#pragma once

#include "cells/layer_layout.h"
#include "cpu/vec.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <class T>
struct LayerTensor : TensorLayout {
    T* data;

    LayerTensor(const Call& call, const TensorLayout& layout)
        : TensorLayout(layout), data(call.data_at<T>(layout.port)) {}

    TRTRNN_INLINE T* at(int direction, int64_t t, int64_t row) const {
        return data + direction * direction_stride + t * time_stride + row * row_stride;
    }
};

// This views the initial and the final value of h or c. A layer may lack either state.
struct LayerState {
    int64_t size;
    LayerTensor<const float> initial;
    LayerTensor<float> final;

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
    LayerTensor<float> output;
    LayerState h, c;

    LayerTensors(const Call& call, const LayerLayout& layout)
        : steps(layout.steps),
          first_descends(layout.first_descends),
          padding_form(layout.padding_form),
          padding(call, layout.padding),
          input(call, layout.input),
          output(call, layout.output),
          h{layout.output_size, {call, layout.h0}, {call, layout.h}},
          c{layout.hidden_size, {call, layout.c0}, {call, layout.c}} {}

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
