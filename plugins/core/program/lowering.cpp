// This file turns a graph whose nodes all have places into instructions.
#include <algorithm>
#include <utility>

#include "core/program/passes.h"

namespace trtrnn::program {
namespace {

// Makes the lines of a copy or an elementwise instruction as long as its strides allow.
void lengthen_lines(Instruction& instruction) {
    const std::span operands(instruction.operands, arity(instruction.op));
    const bool takes_any_stride = instruction.op == Opcode::copy;
    if (instruction.inner == 1 && std::ranges::all_of(operands, [&](const Operand& operand) {
            return takes_any_stride || operand.outer_stride <= 1;
        })) {
        std::swap(instruction.outer, instruction.inner);
        for (Operand& operand : operands) std::swap(operand.outer_stride, operand.inner_stride);
    } else if (std::ranges::all_of(operands, [&](const Operand& operand) {
                   return operand.outer_stride == int64_t(instruction.inner) * operand.inner_stride;
               })) {
        instruction.inner *= std::exchange(instruction.outer, 1);
    }
}

Instruction instruction_of(const Graph& graph, Opcode op, std::span<const View> views, Place to) {
    Instruction made{op, 0, 0, views[0].outer, views[0].inner, to, {}};
    for (size_t i = 0; i < views.size(); ++i) {
        const View& view = views[i];
        made.operands[i] = {*graph.nodes[view.value].place, view.outer_stride, view.inner_stride};
        made.operands[i].offset += view.offset;
    }
    if ((op == Opcode::sum || op == Opcode::max) && made.inner == 1) made.op = Opcode::copy;
    if (is_elementwise(made.op)) lengthen_lines(made);
    const int32_t stride = made.operands[0].inner_stride;
    if (made.op == Opcode::copy && stride != 0 && stride != 1) made.op = Opcode::gather;
    for (size_t i = 0; i < views.size(); ++i)
        made.broadcasts |= (made.operands[i].inner_stride == 0) << i;
    return made;
}

void add_instructions(const Graph& graph, const Node& node, std::vector<Instruction>& list) {
    if (node.op != Opcode::join) {
        list.push_back(instruction_of(graph, node.op, node.views, *node.place));
        list.back().matrix = int16_t(node.matrix);
        return;
    }
    Place to = *node.place;
    for (const View& view : node.views) {
        const Instruction copy = instruction_of(graph, Opcode::copy, {&view, 1}, to);
        const bool is_in_place = copy.operands[0] == to;
        if (!is_in_place) list.push_back(copy);
        to.offset += view.size();
    }
}

void list_matrices(const Program& program, int slots, Lowered& lowered) {
    for (const Matrix& matrix : program.matrices) {
        const int32_t slot = std::min(int(lowered.matrices.size()), slots - 1);
        lowered.matrices.push_back(
            {matrix, slot, lowered.weight_sizes[slot], lowered.scale_count, false});
        lowered.weight_sizes[slot] += matrix.size();
        lowered.scale_count += matrix.blocks * matrix.outputs;
    }
}

}  // namespace

Lowered lower(const Program& program, Target target, int slots) {
    Lowered lowered;
    lowered.numbers = program.number_values;
    list_matrices(program, slots, lowered);
    Graph graph = stage(program, target, slots, lowered);
    place(graph, program, target, lowered);

    int current = -1;
    for (const int32_t index : graph.order) {
        const Node& node = graph.nodes[index];
        if (std::exchange(current, node.stage) != node.stage)
            lowered.stages.emplace_back().kind = current == graph.loop_stage ? Stage::loop
                                                 : current % 2               ? Stage::product
                                                                             : Stage::steps;
        add_instructions(graph, node, lowered.stages.back().instructions);
        if (node.op == Opcode::product) lowered.matrices[node.matrix].is_used = true;
    }
    return lowered;
}

}  // namespace trtrnn::program
