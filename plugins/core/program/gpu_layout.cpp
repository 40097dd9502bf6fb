#include "core/program/gpu_layout.h"

#include <algorithm>
#include <bit>

#include "core/plan.h"

namespace trtrnn::program::gpu {
namespace {

// The numbers lie in the frame, after the values.
Operand operand_at(const Lowered& program, Place place, int32_t outer_stride,
                   int32_t inner_stride) {
    const int32_t memory = place.region == Region::constants   ? kConstants
                           : place.region == Region::sequences ? kSequences + place.slot
                           : place.region == Region::outputs   ? kOutputs + place.slot
                                                               : kFrame;
    const int32_t start = place.region == Region::numbers ? program.frame_width : 0;
    return {memory, start + place.offset, outer_stride, inner_stride};
}

// Returns an instruction that writes one line, and has no operands yet.
Instruction line_to(Opcode op, int32_t memory, int32_t offset, int32_t width) {
    return {op, false, 1, 1, width, 1, {memory, offset, width, 1}, {}};
}

Instruction copy(int32_t to, int32_t to_offset, int32_t from, int32_t from_offset, int32_t width) {
    Instruction made = line_to(Opcode::copy, to, to_offset, width);
    made.operands[0] = {from, from_offset, 0, 1};
    return made;
}

Instruction translated(const Lowered& program, const program::Instruction& lowered) {
    Instruction made{lowered.op == Opcode::gather ? Opcode::copy : lowered.op,
                     false,
                     1,
                     lowered.outer,
                     lowered.inner,
                     1,
                     {},
                     {}};
    for (int i = 0; i < arity(made.op); ++i) {
        const program::Operand& from = lowered.operands[i];
        made.operands[i] = operand_at(program, from, from.outer_stride, from.inner_stride);
    }
    int32_t line_width = made.folds() ? 1 : made.inner, most_lanes = made.folds() ? 32 : 1;
    if (made.op == Opcode::product) {
        const StoredMatrix& matrix = program.matrices[lowered.matrix];
        made.operands[1] = {kWeights + matrix.slot, matrix.offset,
                            matrix.transposed ? 1 : matrix.inputs,
                            matrix.transposed ? matrix.outputs : 1};
        made.lines_in_block = made.outer / matrix.blocks;
        line_width = matrix.outputs;
        // Either way, a warp reads its weights in runs of eight.
        most_lanes = matrix.transposed ? 4 : 8;
    }
    // A lane takes at least four terms, since each doubling of the lanes costs a shuffle.
    made.lanes = uint8_t(std::bit_floor(uint32_t(std::clamp(made.inner / 4, 1, most_lanes))));
    made.result = operand_at(program, lowered.result, line_width, 1);
    return made;
}

// This is the stretch of memory that an instruction reads through one operand, or writes.
struct Access {
    int32_t memory;
    int64_t first, end;
    // If this is set, the thread that computes element i touches only element first + i.
    bool is_in_order;
    bool writes;

    // An output may overwrite any sequence, so they all count as one memory.
    Access(const Instruction& instruction, const Operand& operand, bool is_result)
        : memory(std::min<int32_t>(operand.memory, kSequences)), writes(is_result) {
        const int64_t inner = is_result ? instruction.line_width() : instruction.inner;
        const int64_t down = int64_t(instruction.outer - 1) * operand.outer_stride;
        const int64_t across = (inner - 1) * operand.inner_stride;
        first = operand.offset + std::min<int64_t>(down, 0) + std::min<int64_t>(across, 0);
        end = first + std::abs(down) + std::abs(across) + 1;
        is_in_order =
            !instruction.folds() && across == inner - 1 && down == (instruction.outer - 1) * inner;
    }

    bool races_with(const Access& other) const {
        return (writes || other.writes) && memory == other.memory && first < other.end &&
               other.first < end && !(is_in_order && other.is_in_order && first == other.first);
    }
};

// Makes an instruction wait where it could race with one since the last barrier, and where the loop
// jumps to it.
void place_barriers(Code& code) {
    // This bounds the time that a long program takes here.
    constexpr size_t kMostPending = 256;
    std::vector<Access> pending;
    for (int32_t index = 0; Instruction& instruction : code.instructions) {
        std::vector<Access> own{{instruction, instruction.result, true}};
        for (int i = 0; instruction.op != kSetNumber && i < arity(instruction.op); ++i)
            own.emplace_back(instruction, instruction.operands[i], false);
        instruction.waits =
            index == code.loop.first || index == code.loop.end || pending.size() > kMostPending ||
            std::ranges::find_first_of(own, pending, &Access::races_with) != own.end();
        if (instruction.waits) pending.clear();
        pending.insert(pending.end(), own.begin(), own.end());
        ++index;
    }
}

Code code_of(const Lowered& program) {
    Code code{{}, {}, program.frame_width};
    std::vector<Instruction>& list = code.instructions;
    for (const double number : program.numbers)
        list.emplace_back(line_to(kSetNumber, kFrame, code.frame_width++, 1)).number = number;
    for (const auto& [in_frame, in_tensor, width] : program.states)
        list.push_back(copy(kFrame, in_frame, kInitialStates, in_tensor, width));
    code.loop.first = int32_t(list.size());
    for (const program::Instruction& lowered : program.stages[0].instructions)
        list.push_back(translated(program, lowered));
    code.loop.end = int32_t(list.size());
    for (const auto& [in_frame, in_tensor, width] : program.states)
        list.push_back(copy(kFinalStates, in_tensor, kFrame, in_frame, width));
    place_barriers(code);
    return code;
}

}  // namespace

Layout::Layout(const Lowered& program)
    : by_rows(code_of(program)), by_columns(split_into_columns(by_rows, program)) {
    for (const Instruction& instruction : by_rows.instructions)
        useful_threads = std::max(useful_threads, int64_t(instruction.width()) * instruction.lanes);
}

size_t Layout::code_bytes() const {
    const size_t in_columns = by_columns ? by_columns->instructions.size() : 0;
    return std::max(by_rows.instructions.size(), in_columns) * sizeof(Instruction);
}

// A plan does not know its GPU, so the frames get room even if they will lie in shared memory.
size_t Layout::workspace_bytes(int64_t batch, int32_t dtype) const {
    require(batch <= int64_t(1) << 30, "the batch must be at most 2^30, got ", batch);
    const int64_t element = size_of(role_dtype(TRTRNN_ROLE_STATE, dtype));
    return code_bytes() + batch * by_rows.frame_width * element;
}

}  // namespace trtrnn::program::gpu
