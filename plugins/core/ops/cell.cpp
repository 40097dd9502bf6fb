// This file declares the ports, attributes and shapes of the ops that run a program.
#include "core/program/cell.h"

#include "cells/layer.h"

namespace trtrnn {
namespace {

using namespace program;

// A sum of products of bytes fits in 32 bits up to this many terms.
constexpr int64_t kMostInt8Inputs = 1 << 16;

constexpr trtrnn_attribute_spec kLayerAttributes[] = {
    {"program", TRTRNN_LONG_LIST, INT32_MIN, INT32_MAX},
    {"direction", false, 0, int(Direction::reverse)},
    {"weight_type", false, 0, int(WeightType::int8)},
};
constexpr auto kAttributes = std::span(kLayerAttributes).first(2);

// Decodes and lowers the program, once for the life of a handle.
const Lowered& keep_cell(Rules& rules, int slots, bool is_int8 = false) {
    const Program decoded = decode(rules.list("program"));
    Lowered for_cpu = lower(decoded, Target::cpu, slots);
    CpuProfile profile(for_cpu, is_int8);
    const bool is_reverse = Direction(rules.attribute("direction")) == Direction::reverse;
    return rules
        .keep(Cell{slots, is_reverse, std::move(for_cpu),
                   gpu::Layout(lower(decoded, Target::gpu, slots)), std::move(profile)})
        .for_cpu;
}

// No tensor is empty for want of items, because TensorRT needs a constant in its place.
void flat_input(Rules& rules, Name name, const char* label, int64_t size, int fill = 0) {
    if (size > 0) return rules.tensor(name, {Axis::fixed(label, size)});
    rules.optional(name, {Axis::fixed("unused", 1)}, fill);
}

// Declares the constants and the states, and returns the axes of the sequences.
SequenceAxes state_shapes(Rules& rules, const Lowered& program) {
    const SequenceAxes axes(rules, rules.first_input(), false);
    const Axis states = Axis::fixed("width of the states", program.states_width);
    if (program.constants_width > 0) {
        rules.tensor("constants", {axes.batch.or_one(),
                                   Axis::fixed("width of the constants", program.constants_width)});
    } else {
        rules.optional("constants", {axes.batch.or_one(), Axis::fixed("unused", 1)});
    }
    rules.tensor("h0", {axes.batch.or_one(), states});
    rules.tensor("h", {axes.batch, states});
    return axes;
}

void slot_shapes(Rules& rules, const Lowered& program, SequenceAxes axes, int slot, Name x,
                 Name weight, Name y) {
    const Axis width = Axis::fixed("width of the sequences", program.sequence_widths[slot]);
    if (width.factor > 0) {
        rules.tensor(x, axes.with(width));
    } else {
        rules.optional(x, {axes.time, axes.batch, width});
    }
    flat_input(rules, weight, "number of weights", program.weight_sizes[slot]);
    rules.tensor(y, axes.with(Axis::fixed("width of the outputs", program.output_widths[slot])));
}

constexpr trtrnn_port kNodeInputs[] = {
    {"x", kData}, {"weight", kData}, {"constants", kState}, {"h0", kState}};
constexpr trtrnn_port kNodeOutputs[] = {{"y", kData}, {"h", kState}};

void recurrence_shapes(Rules& rules) {
    const Lowered& program = keep_cell(rules, 1);
    slot_shapes(rules, program, state_shapes(rules, program), 0, "x", "weight", "y");
}

constexpr trtrnn_port kLayerInputs[] = {
    {"input", kData},      {"weight_flat", kWeight}, {"scale_flat", kState},
    {"constants", kState}, {"h0", kState},
};

void layer_shapes(Rules& rules) {
    const auto type = WeightType(rules.attribute("weight_type"));
    const bool is_int8 = type == WeightType::int8;
    const Lowered& program = keep_cell(rules, 1, is_int8);
    for (const StoredMatrix& matrix : program.matrices)
        require(!is_int8 || matrix.inputs <= kMostInt8Inputs,
                "in int8, a matrix must have at most ", kMostInt8Inputs, " inputs, got ",
                matrix.inputs);
    rules.weight_type(dtype_of(type));
    slot_shapes(rules, program, state_shapes(rules, program), 0, "input", "weight_flat", "y");
    flat_input(rules, "scale_flat", "number of scales", is_int8 ? program.scale_count : 0, 1);
}

constexpr trtrnn_port kSequencesInputs[] = {
    {"x0", kData},         {"x1", kData},      {"x2", kData},      {"x3", kData},
    {"x4", kData},         {"x5", kData},      {"weight0", kData}, {"weight1", kData},
    {"weight2", kData},    {"weight3", kData}, {"weight4", kData}, {"weight5", kData},
    {"constants", kState}, {"h0", kState},
};
constexpr trtrnn_port kSequencesOutputs[] = {
    {"y0", kData}, {"y1", kData}, {"y2", kData}, {"y3", kData},
    {"y4", kData}, {"y5", kData}, {"h", kState},
};

void sequences_shapes(Rules& rules) {
    constexpr Name kSlots[kMostSlots][3] = {
        {"x0", "weight0", "y0"}, {"x1", "weight1", "y1"}, {"x2", "weight2", "y2"},
        {"x3", "weight3", "y3"}, {"x4", "weight4", "y4"}, {"x5", "weight5", "y5"},
    };
    const Lowered& program = keep_cell(rules, kMostSlots);
    const SequenceAxes axes = state_shapes(rules, program);
    for (int slot = 0; const auto& [x, weight, y] : kSlots)
        slot_shapes(rules, program, axes, slot++, x, weight, y);
}

void remember_layout(Plan& plan) {
    const Cell& cell = Cell::of(plan);
    if (plan.device() == TRTRNN_CPU)
        return plan.remember(CpuLayout(cell.for_cpu, cell.profile, plan));
    require(plan.op().is_node != TRTRNN_LAYER_NODE,
            "a layer runs only on the CPU. On a GPU, run a matrix product and its recurrence.");
}

size_t workspace_bytes(const Plan& plan) {
    if (plan.device() == TRTRNN_CUDA)
        return Cell::of(plan).for_gpu.workspace_bytes(Cell::batch(plan), plan.dtype());
    return plan.memo<CpuLayout>().workspace_bytes;
}

size_t packed_bytes(const Plan& plan) {
    if (plan.device() == TRTRNN_CUDA || plan.op().prepared_inputs == 0) return 0;
    return plan.memo<CpuLayout>().packed_bytes;
}

consteval Op program_op(OpSpec spec) {
    spec.remember = remember_layout;
    spec.workspace = workspace_bytes;
    spec.prepared_bytes = packed_bytes;
    spec.run = launch<ProgramKernel>;
    return make_op(spec);
}

}  // namespace

extern constexpr Op kCellRecurrence = program_op({
    .name = "CellRecurrence",
    .is_node = TRTRNN_PLUGIN_NODE,
    .inputs = kNodeInputs,
    .outputs = kNodeOutputs,
    .attributes = kAttributes,
    .shapes = recurrence_shapes,
    .prepared_inputs = 0b10,
});

extern constexpr Op kCellLayer = program_op({
    .name = "CellLayer",
    .is_node = TRTRNN_LAYER_NODE,
    .inputs = kLayerInputs,
    .outputs = kNodeOutputs,
    .attributes = kLayerAttributes,
    .shapes = layer_shapes,
    .prepared_inputs = 0b110,
});

extern constexpr Op kCellSequences = program_op({
    .name = "CellSequences",
    .inputs = kSequencesInputs,
    .outputs = kSequencesOutputs,
    .attributes = kAttributes,
    .shapes = sequences_shapes,
});

}  // namespace trtrnn
