// This file declares the ports, attributes and shapes of the layers. A port or an attribute that
// has the name of one of the layer's recurrence means the same as that one.
#include "cells/column_layers.h"
#include "cells/dense_layers.h"
#include "core/op.h"

namespace trtrnn {
namespace {

// A sum of products of bytes fits in 32 bits up to this many terms.
constexpr int64_t kMostInt8Inputs = 1 << 16;

// Returns the attributes of a layer: those of all layers, with its own after the direction.
template <size_t kCount>
consteval auto layer_attributes(OutputLayout last, const trtrnn_attribute_spec (&own)[kCount]) {
    std::array<trtrnn_attribute_spec, kCount + 7> all{
        {{"input_size", false, 1, 1 << 24},
         {"hidden_size", false, 1, 1 << 24},
         {"direction", false, 0, int(Direction::both)}}};
    const trtrnn_attribute_spec rest[] = {
        {"weight_type", false, 0, int(WeightType::int8)},
        {"padding_form", false, 0,
         int(last == OutputLayout::by_direction ? PaddingForm::onnx_lengths
                                                : PaddingForm::lengths)},
        {"batch_first", false, 0, 1},
        {"output_layout", false, 0, int(last)}};
    std::ranges::copy(rest, std::ranges::copy(own, all.begin() + 3).out);
    return all;
}

// Declares a matrix and the scales of its rows, which only int8 has.
void matrix(Rules& rules, Name weight, Name scale, Axis rows, Axis inputs) {
    rules.tensor(weight, {rows, inputs});
    if (WeightType(rules.attribute("weight_type")) != WeightType::int8)
        return rules.optional(scale, {Axis::fixed("one", 1)}, 1);
    require(inputs.factor <= kMostInt8Inputs, "in int8, ", weight, " must have at most ",
            kMostInt8Inputs, " columns, got ", inputs.factor);
    rules.tensor(scale, {rows});
}

// Declares what all layers have: the input, its weights, the padding and the output.
SequenceAxes layer_shapes(Rules& rules, Axis all_gates, Name output, Axis size,
                          const char* width_label) {
    const SequenceAxes axes(rules, "input", rules.attribute("batch_first"));
    const Axis input_size = Axis::fixed("input_size", rules.attribute("input_size"));
    const Axis directions = Axis::fixed("directions", direction_count(rules));
    const Axis width = Axis::fixed(width_label, directions.factor * size.factor);

    rules.weight_type(dtype_of(WeightType(rules.attribute("weight_type"))));
    rules.tensor("input", axes.with(input_size));
    matrix(rules, "weight_ih", "scale_ih", all_gates, input_size);
    if (PaddingForm(rules.attribute("padding_form")) == PaddingForm::mask) {
        rules.optional("padding", {axes.time.or_one(), axes.batch.or_one()});
    } else {
        rules.tensor("padding", {axes.batch});
    }
    switch (OutputLayout(rules.attribute("output_layout"))) {
        case OutputLayout::time_first: rules.tensor(output, {axes.time, axes.batch, width}); break;
        case OutputLayout::batch_first: rules.tensor(output, {axes.batch, axes.time, width}); break;
        case OutputLayout::by_direction:
            rules.tensor(output, {axes.time, directions, axes.batch, size});
    }
    return axes;
}

void dense_shapes(Rules& rules, int gates, const char* gates_label, int64_t output_size) {
    const Axis directions = Axis::fixed("directions", direction_count(rules));
    const Axis hidden = Axis::fixed("hidden_size", rules.attribute("hidden_size"));
    const Axis output = Axis::fixed("output size", output_size);
    const Axis all_gates = Axis::fixed(gates_label, directions.factor * gates * hidden.factor);
    const Axis batch =
        layer_shapes(rules, all_gates, "y", output, "directions * output size").batch;

    matrix(rules, "weight_hh", "scale_hh", all_gates, output);
    for (Name name : Names{"bias_ih", "bias_hh"}) rules.optional(name, {all_gates});
    rules.optional("h0", {directions, batch.or_one(), output});
    rules.tensor("h", {directions, batch, output});
    rules.optional("c0", {directions, batch.or_one(), hidden});
    rules.tensor("c", {directions, batch, hidden});
}

// Returns the axes of the input.
SequenceAxes column_shapes(Rules& rules, Axis all_gates, Axis width) {
    const Axis hidden = Axis::fixed("hidden_size", rules.attribute("hidden_size"));
    const SequenceAxes axes = layer_shapes(rules, all_gates, "h", hidden, width.name);
    rules.optional("c0", {axes.batch.or_one(), width});
    rules.tensor("c", {axes.batch, width});
    return axes;
}

constexpr trtrnn_port kLstmInputs[] = {
    {"input", kData},     {"weight_ih", kWeight}, {"scale_ih", kState},   {"weight_hh", kWeight},
    {"scale_hh", kState}, {"bias_ih", kState},    {"bias_hh", kState},    {"h0", kState},
    {"padding", kMask},   {"c0", kState},         {"weight_hr", kWeight}, {"scale_hr", kState},
};
constexpr trtrnn_port kLstmOutputs[] = {{"y", kData}, {"h", kState}, {"c", kState}};
constexpr auto kLstmAttributes =
    layer_attributes(OutputLayout::by_direction, {{"proj_size", false, 0, 1 << 24}});

void lstm_shapes(Rules& rules) {
    const int64_t hidden_size = rules.attribute("hidden_size"),
                  proj_size = rules.attribute("proj_size");
    require(proj_size < hidden_size,
            "attribute proj_size must be below hidden_size = ", hidden_size, ", got ", proj_size);
    dense_shapes(rules, kLstmGates, "directions * 4 * hidden_size",
                 proj_size ? proj_size : hidden_size);
    const Axis hidden = Axis::fixed("hidden_size", hidden_size);
    if (proj_size)
        return matrix(rules, "weight_hr", "scale_hr",
                      Axis::fixed("directions * proj_size", direction_count(rules) * proj_size),
                      hidden);
    rules.optional("weight_hr", {Axis::fixed("unused", 1), hidden});
    rules.optional("scale_hr", {Axis::fixed("one", 1)}, 1);
}

// GRU and Elman take the LSTM's ports up to the padding, and return no c.
constexpr auto kDenseInputs = std::span(kLstmInputs).first(9);
constexpr auto kDenseOutputs = std::span(kLstmOutputs).first(2);
constexpr auto kGruAttributes =
    layer_attributes(OutputLayout::by_direction, {{"linear_before_reset", false, 0, 1}});
constexpr auto kElmanAttributes =
    layer_attributes(OutputLayout::by_direction, {{"activation", false, 0, int(Activation::relu)}});

void gru_shapes(Rules& rules) {
    dense_shapes(rules, kGruGates, "directions * 3 * hidden_size", rules.attribute("hidden_size"));
}

void elman_shapes(Rules& rules) {
    dense_shapes(rules, 1, "directions * hidden_size", rules.attribute("hidden_size"));
}

constexpr trtrnn_port kColumnOutputs[] = {{"h", kData}, {"c", kState}};

constexpr trtrnn_port kSruInputs[] = {
    {"input", kData}, {"weight_ih", kWeight}, {"scale_ih", kState},
    {"x", kData},     {"v", kState},          {"bias", kState},
    {"c0", kState},   {"padding", kMask},     {"scale", kState},
};
constexpr auto kSruAttributes = layer_attributes(
    OutputLayout::batch_first,
    {{"activation", false, 0, int(Activation::relu)}, {"skip", false, 0, int(SruSkip::projected)}});

void sru_shapes(Rules& rules) {
    const auto skip = SruSkip(rules.attribute("skip"));
    const int64_t columns = column_width(rules);
    const Axis width = Axis::fixed("directions * hidden_size", columns);
    const Axis planes = skip == SruSkip::projected
                            ? Axis::fixed("4 * directions * hidden_size", 4 * columns)
                            : Axis::fixed("3 * directions * hidden_size", 3 * columns);
    const auto [first, second, _] = column_shapes(rules, planes, width).with(width);

    rules.sequence_if(skip == SruSkip::input, "x", first, second, width);
    for (Name name : Names{"v", "bias"})
        rules.tensor(name, {Axis::fixed("2 * directions * hidden_size", 2 * columns)});
    rules.optional("scale", {Axis::fixed("one", 1)}, 1);
}

constexpr trtrnn_port kQrnnInputs[] = {
    {"input", kData}, {"weight_ih", kWeight}, {"scale_ih", kState},     {"bias", kState},
    {"c0", kState},   {"padding", kMask},     {"forget_scale", kState},
};
constexpr auto kQrnnAttributes =
    layer_attributes(OutputLayout::batch_first, {{"output_gate", false, 0, 1}});

void qrnn_shapes(Rules& rules) {
    const int64_t columns = column_width(rules);
    const Axis width = Axis::fixed("directions * hidden_size", columns);
    const Axis gates = rules.attribute("output_gate")
                           ? Axis::fixed("directions * 3 * hidden_size", 3 * columns)
                           : Axis::fixed("directions * 2 * hidden_size", 2 * columns);
    const auto [first, second, _] = column_shapes(rules, gates, width).with(width);

    rules.tensor("bias", {gates});
    rules.optional("forget_scale", {first.or_one(), second.or_one(), width}, 1);
}

template <class Kernel>
void remember_layout(Plan& plan) {
    require(plan.device() == TRTRNN_CPU,
            "a layer runs only on the CPU. On a GPU, run a matrix product and its recurrence.");
    Kernel::with_cell(plan, [&](auto layer) { plan.remember(LayerLayout(layer, plan)); });
}

// The weights are packed together with their scales and with the biases of their products.
template <class Kernel>
consteval Op layer_of(OpSpec spec) {
    spec.is_node = TRTRNN_LAYER_NODE;
    spec.remember = remember_layout<Kernel>;
    spec.workspace = [](const Plan& plan) -> size_t {
        return plan.memo<LayerLayout>().workspace_bytes;
    };
    spec.prepared_bytes = [](const Plan& plan) -> size_t {
        return plan.memo<LayerLayout>().packed_bytes();
    };
    spec.run = launch_on_cpu<Kernel>;
    for (size_t i = 0; i < spec.inputs.size(); ++i)
        for (const char* start : {"weight_", "scale_", "bias_"})
            spec.prepared_inputs |= std::string_view(spec.inputs[i].name).starts_with(start) << i;
    return make_op(spec);
}

}  // namespace

extern constexpr Op kLstmLayer = layer_of<LstmLayerKernel>({
    .name = "LstmLayer",
    .inputs = kLstmInputs,
    .outputs = kLstmOutputs,
    .attributes = kLstmAttributes,
    .shapes = lstm_shapes,
});

extern constexpr Op kGruLayer = layer_of<GruLayerKernel>({
    .name = "GruLayer",
    .inputs = kDenseInputs,
    .outputs = kDenseOutputs,
    .attributes = kGruAttributes,
    .shapes = gru_shapes,
});

extern constexpr Op kElmanLayer = layer_of<ElmanLayerKernel>({
    .name = "ElmanLayer",
    .inputs = kDenseInputs,
    .outputs = kDenseOutputs,
    .attributes = kElmanAttributes,
    .shapes = elman_shapes,
});

extern constexpr Op kSruLayer = layer_of<SruLayerKernel>({
    .name = "SruLayer",
    .inputs = kSruInputs,
    .outputs = kColumnOutputs,
    .attributes = kSruAttributes,
    .shapes = sru_shapes,
});

extern constexpr Op kQrnnLayer = layer_of<QrnnLayerKernel>({
    .name = "QrnnLayer",
    .inputs = kQrnnInputs,
    .outputs = kColumnOutputs,
    .attributes = kQrnnAttributes,
    .shapes = qrnn_shapes,
});

}  // namespace trtrnn
