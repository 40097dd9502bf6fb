// This op table holds the test-only cells. It replaces the library's table when linked ahead of it.
#include <vector>

#include "core/ops/recurrence.h"
#include "cpu/launch.h"
#include "cuda/launch.cuh"
#include "dense.h"
#include "indrnn.h"

namespace trtrnn {
namespace {

// Each cell is compiled for one element type, which keeps the build short.
template <class Cell>
struct Only {
    static void with_cell(const Plan&, auto&& visit) { visit(CellType<Cell>{}); }
};

constexpr trtrnn_attribute_spec kAttributes[] = {{"hidden_size", false, 1, 1 << 24},
                                                 {"direction", false, 0, int(Direction::both)}};

namespace dense {

constexpr trtrnn_port kInputs[] = {
    {"gates", kData}, {"weight_hh", kData}, {"h0", kState}, {"pad", kMask}};
constexpr trtrnn_port kOutputs[] = {{"y", kData}, {"h", kState}, {"activated", kData}};
constexpr trtrnn_port kBackwardInputs[] = {
    {"activated", kData}, {"weight_hh", kData}, {"pad", kMask}, {"d_y", kData}, {"d_h", kState}};
constexpr trtrnn_port kBackwardOutputs[] = {{"d_gates", kData}, {"d_h0", kState}};

template <int kGates>
void shapes(Rules& rules) {
    const SequenceAxes axes(rules, rules.first_input(), false);
    const Axis directions = Axis::fixed("directions", direction_count(rules));
    const Axis hidden = Axis::fixed("hidden", rules.attribute("hidden_size"));
    const Axis width = Axis::fixed("width", column_width(rules));
    for (Name name : Names{"gates", "activated"})
        rules.tensor(name, axes.with(width.times(kGates)));
    for (Name name : Names{"h0", "h"}) rules.tensor(name, {directions, axes.batch, hidden});
    rules.tensor("weight_hh", {width.times(kGates), hidden});
    rules.tensor("pad", {axes.time, axes.batch});
    rules.tensor("y", axes.with(width));
}

template <int kGates, class Forward, class Backward>
consteval Recurrence entry(const char* node, const char* training, const char* backward) {
    return recurrence_of<Only<Forward>, Only<Backward>>({.names = {node, training, backward},
                                                         .inputs = kInputs,
                                                         .outputs = kOutputs,
                                                         .backward_inputs = kBackwardInputs,
                                                         .backward_outputs = kBackwardOutputs,
                                                         .attributes = kAttributes,
                                                         .shapes = shapes<kGates>});
}

template <class T, int kGates>
consteval Recurrence many_gates(const char* node, const char* training, const char* backward) {
    return entry<kGates, Phases<ManyGatesForward<T, kGates>>, Phases<ManyGatesBackward<T, kGates>>>(
        node, training, backward);
}

}  // namespace dense

namespace indrnn {

constexpr trtrnn_port kInputs[] = {
    {"x", kData}, {"v", kState}, {"bias", kState}, {"c0", kState}, {"pad", kMask}};
constexpr trtrnn_port kOutputs[] = {{"h", kData}, {"c", kState}, {"entering", kState}};
constexpr trtrnn_port kBackwardInputs[] = {{"h", kData},        {"v", kState},  {"bias", kState},
                                           {"pad", kMask},      {"d_h", kData}, {"d_c", kState},
                                           {"entering", kState}};
constexpr trtrnn_port kBackwardOutputs[] = {
    {"d_x", kData}, {"d_v", kState}, {"d_bias", kState}, {"d_c0", kState}};

void shapes(Rules& rules) {
    const SequenceAxes axes(rules, rules.first_input(), false);
    const Axis width = Axis::fixed("width", column_width(rules));
    for (Name name : Names{"x", "h", "entering"}) rules.tensor(name, axes.with(width));
    for (Name name : Names{"v", "bias"}) rules.tensor(name, {width});
    for (Name name : Names{"c0", "c"}) rules.tensor(name, {axes.batch, width});
    rules.optional("pad", {axes.time, axes.batch});
}

}  // namespace indrnn

constexpr Recurrence kCells[] = {
    dense::many_gates<float, 5>("Gates5", "Gates5Training", "Gates5Backward"),
    dense::many_gates<double, 6>("Gates6", "Gates6Training", "Gates6Backward"),
    dense::many_gates<Half, 8>("Gates8", "Gates8Training", "Gates8Backward"),
    dense::entry<3, Phases<LayerForward<0>, LayerForward<1>, LayerForward<2>>,
                 Phases<LayerBackward<2>, LayerBackward<1>, LayerBackward<0>>>(
        "Phases3", "Phases3Training", "Phases3Backward"),
    recurrence_of<Only<IndRnnForward>, Only<IndRnnBackward>>({
        .names = {"IndRnn", "IndRnnTraining", "IndRnnBackward"},
        .inputs = indrnn::kInputs,
        .outputs = indrnn::kOutputs,
        .backward_inputs = indrnn::kBackwardInputs,
        .backward_outputs = indrnn::kBackwardOutputs,
        .attributes = kAttributes,
        .shapes = indrnn::shapes,
    }),
};

}  // namespace

std::span<const Op* const> op_table() {
    static const auto table = [] {
        std::vector<const Op*> ops;
        for (const Recurrence& cell : kCells)
            ops.insert(ops.end(), {&cell.training, &cell.backward});
        return ops;
    }();
    return table;
}

}  // namespace trtrnn
