// This file declares the ports, attributes and shapes of LSTM, GRU and Elman.

#include "cells/elman.h"
#include "cells/gru.h"
#include "cells/lstm.h"
#include "core/ops/recurrence.h"

namespace trtrnn {
namespace {

constexpr trtrnn_attribute_spec kHiddenSize{"hidden_size", false, 1, 1 << 24};
constexpr trtrnn_attribute_spec kDirection{"direction", false, 0, int(Direction::both)};

// Declares the shapes that the three cells share, and returns the axes of a (time, batch,
// directions * hidden_size) tensor.
std::array<Axis, 3> dense_shapes(Rules& rules, int gates, const char* gates_label,
                                 int64_t output_size) {
    const int64_t directions = direction_count(rules), hidden_size = rules.attribute("hidden_size");
    const SequenceAxes axes(rules, rules.first_input(), false);
    const Axis direction_axis = Axis::fixed("directions", directions),
               output = Axis::fixed("output size", output_size);
    const Axis all_gates = Axis::fixed(gates_label, directions * gates * hidden_size);
    const Axis outputs = Axis::fixed("directions * output size", directions * output_size);

    for (Name name : Names{"gates", "activated"}) rules.tensor(name, axes.with(all_gates));
    for (Name name : Names{"y", "entering_h"}) rules.tensor(name, axes.with(outputs));
    for (Name name : Names{"bias_ih", "bias_hh"}) rules.optional(name, {all_gates});
    rules.tensor("weight_hh", {all_gates, output});
    rules.optional("h0", {direction_axis, axes.batch.or_one(), output});
    rules.optional("pad", {axes.time.or_one(), axes.batch.or_one()});
    rules.tensor("h", {direction_axis, axes.batch, output});
    return axes.with(Axis::fixed("directions * hidden_size", directions * hidden_size));
}

namespace lstm {

constexpr trtrnn_attribute_spec kAttributes[] = {
    kHiddenSize, kDirection, {"proj_size", false, 0, 1 << 24}};
constexpr trtrnn_port kInputs[] = {
    {"gates", kData}, {"weight_hh", kData}, {"bias_ih", kState}, {"bias_hh", kState},
    {"h0", kState},   {"pad", kMask},       {"c0", kState},      {"weight_hr", kData},
};
constexpr trtrnn_port kOutputs[] = {
    {"y", kData},         {"h", kState},         {"c", kState},
    {"activated", kData}, {"entering_h", kData}, {"entering_c", kState},
};
constexpr trtrnn_port kBackwardInputs[] = {
    {"activated", kData},   {"weight_hh", kData}, {"pad", kMask},  {"weight_hr", kData},
    {"entering_c", kState}, {"d_y", kData},       {"d_h", kState}, {"d_c", kState},
};
constexpr trtrnn_port kBackwardOutputs[] = {
    {"d_gates", kData},
    {"d_h0", kState},
    {"d_c0", kState},
    {"d_projected", kData},
};

void shapes(Rules& rules) {
    const int64_t hidden_size = rules.attribute("hidden_size"),
                  proj_size = rules.attribute("proj_size");
    require(proj_size < hidden_size,
            "attribute proj_size must be below hidden_size = ", hidden_size, ", got ", proj_size);
    const auto sequence = dense_shapes(rules, kLstmGates, "directions * 4 * hidden_size",
                                       proj_size ? proj_size : hidden_size);
    const Axis direction_axis = Axis::fixed("directions", direction_count(rules)),
               batch = sequence[1];
    const Axis hidden = Axis::fixed("hidden_size", hidden_size);
    const Axis projected = Axis::fixed("directions * proj_size", direction_axis.factor * proj_size);

    rules.optional("c0", {direction_axis, batch.or_one(), hidden});
    rules.tensor("c", {direction_axis, batch, hidden});
    rules.tensor("entering_c", sequence);
    rules.tensor("d_projected", {sequence[0], batch, projected});
    if (proj_size) {
        rules.tensor("weight_hr", {projected, hidden});
    } else {
        rules.optional("weight_hr", {Axis::fixed("unused", 1), hidden});
    }
}

}  // namespace lstm

// GRU and Elman take the LSTM's inputs up to the mask.
constexpr auto kCommonInputs = std::span(lstm::kInputs).first(6);

namespace gru {

constexpr trtrnn_attribute_spec kAttributes[] = {
    kHiddenSize, kDirection, {"linear_before_reset", false, 0, 1}};
constexpr trtrnn_port kOutputs[] = {
    {"y", kData},          {"h", kState},          {"activated", kData},
    {"entering_h", kData}, {"recurrent_n", kData},
};
constexpr trtrnn_port kBackwardInputs[] = {
    {"activated", kData},   {"weight_hh", kData}, {"pad", kMask},  {"entering_h", kData},
    {"recurrent_n", kData}, {"d_y", kData},       {"d_h", kState},
};
constexpr trtrnn_port kBackwardOutputs[] = {
    {"d_gates", kData}, {"d_h0", kState}, {"d_product_n", kData}};

void shapes(Rules& rules) {
    const auto sequence = dense_shapes(rules, kGruGates, "directions * 3 * hidden_size",
                                       rules.attribute("hidden_size"));
    for (Name name : Names{"recurrent_n", "d_product_n"}) rules.tensor(name, sequence);
}

}  // namespace gru

namespace elman {

constexpr trtrnn_attribute_spec kAttributes[] = {
    kHiddenSize, kDirection, {"activation", false, 0, int(Activation::relu)}};
constexpr trtrnn_port kOutputs[] = {{"y", kData}, {"h", kState}, {"entering_h", kData}};
constexpr trtrnn_port kBackwardInputs[] = {
    {"y", kData}, {"weight_hh", kData}, {"pad", kMask}, {"d_y", kData}, {"d_h", kState},
};
constexpr trtrnn_port kBackwardOutputs[] = {{"d_gates", kData}, {"d_h0", kState}};

void shapes(Rules& rules) {
    dense_shapes(rules, 1, "directions * hidden_size", rules.attribute("hidden_size"));
}

}  // namespace elman

}  // namespace

extern constexpr Recurrence kLstm = recurrence_of<LstmForwardKernel, LstmBackwardKernel>({
    .names = {"LstmRecurrence", "LstmTraining", "LstmBackward"},
    .inputs = lstm::kInputs,
    .outputs = lstm::kOutputs,
    .node_outputs = 3,
    .backward_inputs = lstm::kBackwardInputs,
    .backward_outputs = lstm::kBackwardOutputs,
    .attributes = lstm::kAttributes,
    .shapes = lstm::shapes,
});

extern constexpr Recurrence kGru = recurrence_of<GruForwardKernel, GruBackwardKernel>({
    .names = {"GruRecurrence", "GruTraining", "GruBackward"},
    .inputs = kCommonInputs,
    .outputs = gru::kOutputs,
    .backward_inputs = gru::kBackwardInputs,
    .backward_outputs = gru::kBackwardOutputs,
    .attributes = gru::kAttributes,
    .shapes = gru::shapes,
});

extern constexpr Recurrence kElman = recurrence_of<ElmanForwardKernel, ElmanBackwardKernel>({
    .names = {"ElmanRecurrence", "ElmanTraining", "ElmanBackward"},
    .inputs = kCommonInputs,
    .outputs = elman::kOutputs,
    .backward_inputs = elman::kBackwardInputs,
    .backward_outputs = elman::kBackwardOutputs,
    .attributes = elman::kAttributes,
    .shapes = elman::shapes,
});

}  // namespace trtrnn
