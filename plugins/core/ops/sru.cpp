// This file declares the ports, attributes and shapes of the Simple Recurrent Unit.
#include "cells/sru.h"

#include "core/ops/recurrence.h"

namespace trtrnn {
namespace {

constexpr trtrnn_attribute_spec kAttributes[] = {
    {"hidden_size", false, 1, 1 << 30},
    {"direction", false, 0, int(Direction::both)},
    {"activation", false, 0, int(Activation::relu)},
    {"skip", false, 0, int(SruSkip::projected)},
    {"per_step_v", false, 0, 1},
};

constexpr trtrnn_port kInputs[] = {
    {"u", kData},   {"x", kData},   {"v", kState},     {"v_step", kData},        {"bias", kState},
    {"c0", kState}, {"pad", kMask}, {"scale", kState}, {"dropout_mask", kState},
};

// Training also keeps the state that enters each step.
constexpr trtrnn_port kOutputs[] = {{"h", kData}, {"c", kState}, {"entering", kState}};

constexpr trtrnn_port kBackwardInputs[] = {
    {"u", kData},         {"x", kData},   {"v", kState},     {"v_step", kData},
    {"bias", kState},     {"pad", kMask}, {"scale", kState}, {"dropout_mask", kState},
    {"entering", kState}, {"d_h", kData}, {"d_c", kState},
};

constexpr trtrnn_port kBackwardOutputs[] = {
    {"d_u", kData},      {"d_x", kData},     {"d_v", kState},
    {"d_v_step", kData}, {"d_bias", kState}, {"d_c0", kState},
};

void shapes(Rules& rules) {
    const auto skip = SruSkip(rules.attribute("skip"));
    const int64_t columns = column_width(rules);
    const Axis time = rules.axis("time", "u", 0), batch = rules.axis("batch", "u", 1);
    const Axis width = Axis::fixed("directions * hidden_size", columns);
    const Axis gates = Axis::fixed("2 * directions * hidden_size", 2 * columns);
    const Axis planes = skip == SruSkip::projected
                            ? Axis::fixed("4 * directions * hidden_size", 4 * columns)
                            : Axis::fixed("3 * directions * hidden_size", 3 * columns);

    rules.tensor("u", {time, batch, planes});
    rules.sequence_if(skip == SruSkip::input, "x", time, batch, width);
    rules.tensor("v", {gates});
    rules.sequence_if(rules.attribute("per_step_v"), "v_step", time, batch, gates);
    rules.tensor("bias", {gates});
    rules.optional("c0", {batch.or_one(), width});
    rules.optional("pad", {time.or_one(), batch.or_one()});
    rules.optional("scale", {Axis::fixed("one", 1)}, 1);
    rules.optional("dropout_mask", {batch.or_one(), width}, 1);
    rules.tensor("h", {time, batch, width});
    rules.tensor("c", {batch, width});
    rules.tensor("entering", {time, batch, width});
}

}  // namespace

extern constexpr Recurrence kSru = recurrence_of<SruForwardKernel, SruBackwardKernel>({
    .names = {"SruRecurrence", "SruTraining", "SruBackward"},
    .inputs = kInputs,
    .outputs = kOutputs,
    .backward_inputs = kBackwardInputs,
    .backward_outputs = kBackwardOutputs,
    .attributes = kAttributes,
    .shapes = shapes,
});

}  // namespace trtrnn
