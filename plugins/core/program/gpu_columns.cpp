// This pass rewrites a program so that each thread can take one column through time, alone.
//
// It cuts every line into pieces of one width, so that three gates side by side become three
// instructions. A thread holds one element of each piece, and its own copy of each value of width
// 1, such as a mask. The pass gives up if an instruction reads anything else from the frame.
#include <algorithm>
#include <map>
#include <numeric>

#include "core/program/gpu_layout.h"

namespace trtrnn::program::gpu {
namespace {

// With more pieces in an instruction, a thread would do in turn what a block does at once.
constexpr int32_t kMostPieces = 8;
// A thread's frame must stay small enough for shared memory.
constexpr size_t kMostFrameWidth = 192;

class Splitting {
public:
    Splitting(const Lowered& program, int32_t width) : program_(program), width_(width) {}

    std::optional<ColumnCode> run(const Code& code) {
        Loop loop{};
        for (int32_t index = 0; const Instruction& instruction : code.instructions) {
            if (index == code.loop.first) loop.first = int32_t(split_.size());
            if (index++ == code.loop.end) loop.end = int32_t(split_.size());
            if (!split(instruction) || pieces_.size() > kMostFrameWidth) return {};
        }
        return ColumnCode{{std::move(split_), loop, int32_t(pieces_.size())}, width_};
    }

private:
    // A piece is known by its offset and its width in the row's frame.
    using Stretch = std::pair<int32_t, int32_t>;
    struct Piece {
        int32_t in_thread;
        bool is_intact;
    };

    bool split(const Instruction& whole) {
        const int32_t size = whole.inner == 1 ? 1 : width_;
        if (whole.folds() || whole.width() / size > kMostPieces) return false;
        for (int32_t first = 0; first < whole.width(); first += size) {
            const auto narrow = [&](Operand& operand) {
                operand.offset += first / whole.inner * operand.outer_stride +
                                  first % whole.inner * operand.inner_stride;
                operand.inner_stride *= size > 1;
            };
            Instruction& part = split_.emplace_back(whole);
            part.outer = 1, part.inner = size;
            for (int i = 0; part.op != kSetNumber && i < arity(part.op); ++i)
                if (narrow(part.operands[i]); !read(part.operands[i])) return false;
            if (narrow(part.result); !write(part.result)) return false;
        }
        return true;
    }

    Stretch stretch_of(const Operand& operand) const {
        return {operand.offset, operand.inner_stride ? width_ : 1};
    }

    bool read(Operand& operand) const {
        if (operand.memory >= kSequences)
            return is_safe(operand, program_.sequence_widths[operand.memory - kSequences],
                           program_.output_widths);
        if (operand.memory != kFrame) return true;
        const auto found = pieces_.find(stretch_of(operand));
        if (found == pieces_.end() || !found->second.is_intact) return false;
        if (operand.inner_stride != 0 && operand.inner_stride != 1) return false;
        operand = {kFrame, found->second.in_thread, 0, 0};
        return true;
    }

    bool write(Operand& result) {
        if (result.memory >= kOutputs)
            return is_safe(result, program_.output_widths[result.memory - kOutputs],
                           program_.sequence_widths);
        if (result.memory != kFrame) return true;
        const auto [offset, size] = stretch_of(result);
        for (auto& [other, piece] : pieces_)
            if (other.first < offset + size && offset < other.first + other.second)
                piece.is_intact = false;
        const Piece added{int32_t(pieces_.size()), true};
        Piece& piece = pieces_.try_emplace({offset, size}, added).first->second;
        piece.is_intact = true;
        result = {kFrame, piece.in_thread, 0, 0};
        return true;
    }

    // An output may overwrite a sequence of its width. Threads never wait for each other, so each
    // element of two such tensors must belong to the same thread in both.
    bool is_safe(const Operand& operand, int32_t width, std::span<const int32_t> others) const {
        const bool is_aligned =
            stretch_of(operand).second == width_ && operand.offset % width_ == 0;
        return is_aligned || std::ranges::count(others, width) == 0;
    }

    const Lowered& program_;
    const int32_t width_;
    std::map<Stretch, Piece> pieces_;
    std::vector<Instruction> split_;
};

}  // namespace

std::optional<ColumnCode> split_into_columns(const Code& code, const Lowered& program) {
    int32_t width = 0;
    for (const Instruction& instruction : code.instructions)
        if (instruction.inner > 1) width = std::gcd(width, instruction.inner);
    return Splitting(program, std::max(width, 1)).run(code);
}

}  // namespace trtrnn::program::gpu
