// This file declares the ports, attributes and shapes of ForgetMult.
#include "cells/forget_mult.h"

#include "core/ops/recurrence.h"

namespace trtrnn {
namespace {

constexpr trtrnn_attribute_spec kAttributes[] = {
    {"direction", false, 0, int(Direction::reverse)},
    {"batch_first", false, 0, 1},
};

constexpr trtrnn_port kInputs[] = {{"x", kData}, {"f", kData}, {"h0", kState}, {"pad", kMask}};

constexpr trtrnn_port kOutputs[] = {{"h", kData}, {"state", kState}, {"entering", kState}};

constexpr trtrnn_port kBackwardInputs[] = {
    {"x", kData},         {"f", kData},   {"pad", kMask},
    {"entering", kState}, {"d_h", kData}, {"d_state", kState},
};

constexpr trtrnn_port kBackwardOutputs[] = {{"d_x", kData}, {"d_f", kData}, {"d_h0", kState}};

void shapes(Rules& rules) {
    const SequenceAxes axes(rules, "x", rules.attribute("batch_first"));
    const Axis width = rules.axis("width", "x", 2);

    for (Name name : Names{"x", "f", "h", "entering"}) rules.tensor(name, axes.with(width));
    rules.optional("h0", {axes.batch.or_one(), width});
    rules.optional("pad", {axes.time.or_one(), axes.batch.or_one()});
    rules.tensor("state", {axes.batch, width});
}

}  // namespace

extern constexpr Recurrence kForgetMult =
    recurrence_of<ForgetMultForwardKernel, ForgetMultBackwardKernel>({
        .names = {"ForgetMultRecurrence", "ForgetMultTraining", "ForgetMultBackward"},
        .inputs = kInputs,
        .outputs = kOutputs,
        .backward_inputs = kBackwardInputs,
        .backward_outputs = kBackwardOutputs,
        .attributes = kAttributes,
        .shapes = shapes,
    });

}  // namespace trtrnn
