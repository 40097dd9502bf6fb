// This file declares the ports, attributes and shapes of QRNN's pooling.
#include "cells/qrnn.h"

#include "core/ops/recurrence.h"

namespace trtrnn {
namespace {

constexpr trtrnn_attribute_spec kAttributes[] = {
    {"hidden_size", false, 1, 1 << 30},
    {"direction", false, 0, int(Direction::both)},
    {"output_gate", false, 0, 1},
    {"batch_first", false, 0, 1},
};

constexpr trtrnn_port kInputs[] = {
    {"gates", kData}, {"bias", kState}, {"c0", kState}, {"pad", kMask}, {"forget_scale", kState},
};

constexpr trtrnn_port kOutputs[] = {{"h", kData}, {"c", kState}, {"entering", kState}};

constexpr trtrnn_port kBackwardInputs[] = {
    {"gates", kData},     {"bias", kState}, {"pad", kMask},  {"forget_scale", kState},
    {"entering", kState}, {"d_h", kData},   {"d_c", kState},
};

constexpr trtrnn_port kBackwardOutputs[] = {
    {"d_gates", kData}, {"d_bias", kState}, {"d_c0", kState}};

void shapes(Rules& rules) {
    const SequenceAxes axes(rules, "gates", rules.attribute("batch_first"));
    const int64_t columns = column_width(rules);
    const Axis width = Axis::fixed("directions * hidden_size", columns);
    const Axis gates = rules.attribute("output_gate")
                           ? Axis::fixed("directions * 3 * hidden_size", 3 * columns)
                           : Axis::fixed("directions * 2 * hidden_size", 2 * columns);

    rules.tensor("gates", axes.with(gates));
    rules.tensor("bias", {gates});
    rules.optional("c0", {axes.batch.or_one(), width});
    rules.optional("pad", {axes.time.or_one(), axes.batch.or_one()});
    const auto [first, second, _] = axes.with(width);
    rules.optional("forget_scale", {first.or_one(), second.or_one(), width}, 1);
    rules.tensor("h", axes.with(width));
    rules.tensor("c", {axes.batch, width});
    rules.tensor("entering", axes.with(width));
}

}  // namespace

extern constexpr Recurrence kQrnn = recurrence_of<QrnnForwardKernel, QrnnBackwardKernel>({
    .names = {"QrnnRecurrence", "QrnnTraining", "QrnnBackward"},
    .inputs = kInputs,
    .outputs = kOutputs,
    .backward_inputs = kBackwardInputs,
    .backward_outputs = kBackwardOutputs,
    .attributes = kAttributes,
    .shapes = shapes,
});

}  // namespace trtrnn
