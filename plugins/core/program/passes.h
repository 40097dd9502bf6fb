// Lowering has three passes. Staging orders the work, placing gives each value its memory, and
// lowering.cpp then writes the instructions.
#pragma once

#include <optional>

#include "core/program/lowered.h"

namespace trtrnn::program {

// A node is a value of the program, or a move that staging has added. Views name nodes.
struct Node : Value {
    // The odd stages are products on whole chunks. Constants and numbers belong to no stage.
    int stage = -1;
    std::optional<Place> place = {};
};

struct Graph {
    // The program's values come first, and keep their numbers.
    std::vector<Node> nodes;
    // These nodes run, in this order.
    std::vector<int32_t> order;
    int loop_stage = 0;
};

// Places the inputs and the outputs, and records their widths in `lowered`.
Graph stage(const Program& program, Target target, int slots, Lowered& lowered);

// Places every other node that runs, and records the widths of the regions in `lowered`.
void place(Graph& graph, const Program& program, Target target, Lowered& lowered);

// Returns the room that a value takes in a region.
constexpr int32_t room_for(Target target, Opcode op, int32_t width) {
    const int32_t unit = target == Target::gpu   ? 1
                         : op == Opcode::product ? kPanelRoom
                                                 : kVectorRoom;
    return (width + unit - 1) / unit * unit;
}

}  // namespace trtrnn::program
