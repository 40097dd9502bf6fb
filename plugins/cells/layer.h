// A layer is a whole recurrent layer in one node: the input product, the biases, the recurrence,
// the padding and the layout. Layers run forward only, in float32, on the CPU. Their weights may be
// float32, float16 or int8.
//
// Like a dense cell, a layer is a list of phases. The schedule does the products and keeps the
// states, so a phase is little more than a call of its cell's equations. It derives from
// `LayerPhase`, is constructed from a Call, and provides
//
//   update(lanes, coord, t, unit)    updates `unit.carried`, and returns the unit's new value
//
// The values of the last phase are h and the layer's output. Those of a phase before it are what
// the next one multiplies. `lanes`, `coord` and `t` serve to load any further inputs.
#pragma once

#include <tuple>

#include "cells/dense_tensors.h"

namespace trtrnn {

enum class WeightType { float32, float16, int8 };

constexpr int32_t dtype_of(WeightType type) {
    constexpr int32_t kTypes[] = {TRTRNN_FLOAT32, TRTRNN_FLOAT16, TRTRNN_INT8};
    return kTypes[int(type)];
}

// This says what the input `padding` holds. With `onnx_lengths`, a row of length 0 ends in a zero
// state, as it does in ONNX Runtime's own operators.
enum class PaddingForm { mask, lengths, onnx_lengths };

// The last of these is (time, directions, batch, size), as in ONNX's own operators.
enum class OutputLayout { time_first, batch_first, by_direction };

constexpr int kMostCarried = 2, kMostLayerPhases = 2;

// This holds what a phase knows of one unit at one step. The products include their biases.
template <class R, int kGates>
struct LayerUnit {
    Values<R, kGates> input, recurrent;
    R h;
    // These pass from phase to phase and from step to step. The first is c, if the layer has one.
    Values<R, kMostCarried> carried;
};

// A phase redeclares any of these members whose default does not suit it.
template <int kGateCount>
struct LayerPhase {
    // The phase has kGates of the layer's kLayerGates gates, from kFirstGate on.
    static constexpr int kGates = kGateCount, kLayerGates = kGateCount, kFirstGate = 0;
    static constexpr int kCarried = 0;
    // These tell which of the two products the phase has.
    static constexpr bool kTakesInput = true, kRecurrent = true;
    // The rows of the weights are ordered (direction, gate, unit), or with this (direction, unit,
    // gate).
    static constexpr bool kInterleaved = false;
    static constexpr Name kWeight = "weight_hh", kScale = "scale_hh", kBias = "bias_hh";
    // This attribute holds the number of units in one direction.
    static constexpr Name kUnits = "hidden_size";
};

template <class... P>
struct Layer {
    static constexpr int kCount = sizeof...(P);
    static constexpr bool kRecurrent = (P::kRecurrent && ...),
                          kCarries = ((P::kCarried > 0) || ...);
    static_assert(kCount <= kMostLayerPhases && ((P::kCarried <= kMostCarried) && ...));
    static_assert(kRecurrent || kCount == 1, "only recurrent products connect phases");

    std::tuple<P...> phases;

    explicit Layer(const Call& call) : phases{P(call)...} {}

    // Calls visit(phase, index) for each phase in order. The index is a std::integral_constant.
    template <class Visit>
    TRTRNN_INLINE void each(Visit&& visit) const {
        [&]<int... I>(std::integer_sequence<int, I...>) {
            (visit(std::get<I>(phases), std::integral_constant<int, I>{}), ...);
        }(std::make_integer_sequence<int, kCount>{});
    }
};

}  // namespace trtrnn
