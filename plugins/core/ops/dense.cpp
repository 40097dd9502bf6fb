// The table entries of LSTM, GRU and Elman. docs/export.md describes the tensors.
#include "cells/dense_workspace.h"
#include "cells/elman.h"
#include "cells/gru.h"
#include "cells/lstm.h"
#include "core/op.h"

namespace trtrnn {
namespace {

constexpr trtrnn_attribute_spec kHiddenSize{"hidden_size", false, 1, 1 << 24};
constexpr trtrnn_attribute_spec kDirection{"direction", false, 0, int(Direction::both)};

// The rules that the three share. Returns the axes of a sequence of hidden units.
std::array<Axis, 3> dense_shapes(Rules& rules, int gates, int64_t output_size) {
    const int64_t directions = direction_count(rules), hidden_size = rules.attribute("hidden_size");
    const SequenceAxes axes(rules, rules.op().inputs[0].name, false);
    const Axis ways = Axis::fixed("directions", directions),
               output = Axis::fixed("output size", output_size);
    const Axis all_gates =
        Axis::fixed("directions * gates * hidden_size", directions * gates * hidden_size);
    const Axis outputs = Axis::fixed("directions * output size", directions * output_size);

    for (const char* name : {"gates", "activated"}) rules.tensor(name, axes.with(all_gates));
    for (const char* name : {"y", "entering_h"}) rules.tensor(name, axes.with(outputs));
    for (const char* name : {"bias_ih", "bias_hh"}) rules.optional(name, {all_gates});
    rules.tensor("weight_hh", {all_gates, output});
    rules.optional("h0", {ways, axes.batch.or_one(), output});
    rules.optional("pad", {axes.time.or_one(), axes.batch.or_one()});
    rules.tensor("h", {ways, axes.batch, output});
    return axes.with(Axis::fixed("directions * hidden_size", directions * hidden_size));
}

size_t workspace(const Plan& plan) { return DenseWorkspace(plan).end; }

size_t packed_weights(const Plan& plan) {
    const DenseWorkspace layout(plan);
    return plan.device() == TRTRNN_CPU ? layout.messages - layout.matrices + layout.kAlignment : 0;
}

// A cell's three entries. The training op's outputs begin with the node's.
struct DenseOps {
    Op node, training, backward;
};

struct DenseSpec {
    const char* names[3];
    std::span<const trtrnn_port> inputs, outputs;
    size_t node_outputs;
    std::span<const trtrnn_port> backward_inputs, backward_outputs;
    std::span<const trtrnn_attribute_spec> attributes;
    void (*shapes)(Rules&);
    void (*forward)(const Call&);
    void (*backward)(const Call&);
};

consteval DenseOps make_dense(const DenseSpec& cell) {
    OpSpec training{.name = cell.names[1],
                    .inputs = cell.inputs,
                    .outputs = cell.outputs,
                    .attributes = cell.attributes,
                    .shapes = cell.shapes,
                    .workspace = workspace,
                    .run = cell.forward};
    OpSpec node = training, backward = training;
    node.name = cell.names[0];
    node.is_node = true;
    node.outputs = cell.outputs.first(cell.node_outputs);
    node.prepared_bytes = packed_weights;
    for (size_t i = 0; i < cell.inputs.size(); ++i)
        node.prepared_inputs |= std::string_view(cell.inputs[i].name).starts_with("weight") << i;
    backward.name = cell.names[2];
    backward.inputs = cell.backward_inputs;
    backward.outputs = cell.backward_outputs;
    backward.run = cell.backward;
    return {make_op(node), make_op(training), make_op(backward)};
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
    const auto sequence = dense_shapes(rules, kLstmGates, proj_size ? proj_size : hidden_size);
    const Axis ways = Axis::fixed("directions", direction_count(rules)), batch = sequence[1];
    const Axis hidden = Axis::fixed("hidden_size", hidden_size);
    const Axis projected = Axis::fixed("directions * proj_size", ways.factor * proj_size);

    rules.optional("c0", {ways, batch.or_one(), hidden});
    rules.tensor("c", {ways, batch, hidden});
    rules.tensor("entering_c", sequence);
    rules.tensor("d_projected", {sequence[0], batch, projected});
    if (proj_size) {
        rules.tensor("weight_hr", {projected, hidden});
    } else {
        rules.optional("weight_hr", {Axis::fixed("unused", 1), hidden});
    }
}

constexpr DenseOps kOps = make_dense({{"LstmRecurrence", "LstmTraining", "LstmBackward"},
                                      kInputs,
                                      kOutputs,
                                      3,
                                      kBackwardInputs,
                                      kBackwardOutputs,
                                      kAttributes,
                                      shapes,
                                      launch<LstmForwardKernel>,
                                      launch<LstmBackwardKernel>});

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
    const auto sequence = dense_shapes(rules, kGruGates, rules.attribute("hidden_size"));
    for (const char* name : {"recurrent_n", "d_product_n"}) rules.tensor(name, sequence);
}

constexpr DenseOps kOps = make_dense({{"GruRecurrence", "GruTraining", "GruBackward"},
                                      kCommonInputs,
                                      kOutputs,
                                      2,
                                      kBackwardInputs,
                                      kBackwardOutputs,
                                      kAttributes,
                                      shapes,
                                      launch<GruForwardKernel>,
                                      launch<GruBackwardKernel>});

}  // namespace gru

namespace elman {

constexpr trtrnn_attribute_spec kAttributes[] = {
    kHiddenSize, kDirection, {"activation", false, 0, int(Activation::relu)}};
constexpr trtrnn_port kOutputs[] = {{"y", kData}, {"h", kState}, {"entering_h", kData}};
constexpr trtrnn_port kBackwardInputs[] = {
    {"y", kData}, {"weight_hh", kData}, {"pad", kMask}, {"d_y", kData}, {"d_h", kState},
};
constexpr trtrnn_port kBackwardOutputs[] = {{"d_gates", kData}, {"d_h0", kState}};

void shapes(Rules& rules) { dense_shapes(rules, 1, rules.attribute("hidden_size")); }

constexpr DenseOps kOps = make_dense({{"ElmanRecurrence", "ElmanTraining", "ElmanBackward"},
                                      kCommonInputs,
                                      kOutputs,
                                      2,
                                      kBackwardInputs,
                                      kBackwardOutputs,
                                      kAttributes,
                                      shapes,
                                      launch<ElmanForwardKernel>,
                                      launch<ElmanBackwardKernel>});

}  // namespace elman

}  // namespace

extern constexpr Op kLstmRecurrence = lstm::kOps.node, kLstmTraining = lstm::kOps.training,
                    kLstmBackward = lstm::kOps.backward;
extern constexpr Op kGruRecurrence = gru::kOps.node, kGruTraining = gru::kOps.training,
                    kGruBackward = gru::kOps.backward;
extern constexpr Op kElmanRecurrence = elman::kOps.node, kElmanTraining = elman::kOps.training,
                    kElmanBackward = elman::kOps.backward;

}  // namespace trtrnn
