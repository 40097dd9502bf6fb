// Draws the words of a valid program, and sometimes mutates them. It uses the freedoms of the
// format that the encoder does not: instructions may be dead, and in any phase that is allowed.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "core/program/program.h"
#include "draw.h"

namespace fuzz {

class ProgramWriter {
public:
    explicit ProgramWriter(Draw& draw)
        : draw_(draw),
          is_wide_(draw.one_in(6)),
          gate_(draw.one_in(4) ? draw.pick({2, 3, 35}) : 0) {}

    std::vector<int64_t> write() {
        put({trtrnn::program::kVersion});
        write_inputs(1 + draw_.below(draw_.pick({2, 8})));
        first_state_ = value_count();
        write_inputs(1 + draw_.below(3));
        end_state_ = value_count();
        write_inputs(draw_.below(3));
        write_numbers();
        write_matrices();
        write_instructions(false, 0);
        const std::vector<int> next_states = write_loop();
        write_instructions(true, 0);
        words_.insert(words_.end(), next_states.begin(), next_states.end());
        for (int count = put_count(1 + draw_.below(8)); count > 0; --count) put({any_value(true)});
        return words_;
    }

private:
    using Opcode = trtrnn::program::Opcode;

    void put(std::initializer_list<int64_t> words) { words_.insert(words_.end(), words); }
    int put_count(int count) { return put({count}), count; }
    int value_count() const { return int(widths_.size()); }

    // A wide program has products that threads share, and that stay in int8.
    int size() {
        if (gate_) return draw_.pick({gate_, gate_, gate_, gate_, 2 * gate_, 1});
        if (is_wide_ && !draw_.one_in(4)) return draw_.pick({64, 130, 230});
        return draw_.one_in(4) ? draw_.pick({16, 17, 32, 33, 48}) : 1 + draw_.below(9);
    }

    int any_value(bool may_be_state) {
        for (;;) {
            const int reach = std::min(draw_.pick({1, 3, 100}), value_count());
            const int value = value_count() - 1 - draw_.below(reach);
            if (may_be_state || value < first_state_ || value >= end_state_) return value;
        }
    }

    void write_inputs(int count) {
        for (put_count(count); count > 0; --count) put({widths_.emplace_back(size())});
    }

    void write_numbers() {
        for (int count = put_count(draw_.below(3)); count > 0; --count) {
            put({std::bit_cast<int64_t>(draw_.pick({0.0, 1.0, -0.5, 1e300})) >> 32, 0});
            widths_.push_back(1);
        }
    }

    // Matrices take inputs as wide as some value, so that products can use them.
    void write_matrices() {
        for (int count = put_count(draw_.below(draw_.pick({4, 9}))); count > 0; --count) {
            const auto& matrix = matrices_.emplace_back(trtrnn::program::Matrix{
                draw_.pick({1, 1, 2, 3}), widths_[any_value(true)], size(), draw_.one_in(2)});
            put({matrix.blocks, matrix.inputs, matrix.outputs, matrix.transposed});
        }
    }

    // Tries other strides until the view fits, which it does when both are 0. The inner stride of a
    // product is always 1, so its value must be as wide as a line.
    void write_view(Opcode op, int value, int outer, int inner) {
        if (const int spare = widths_[value] - inner; gate_ && spare >= 0)
            return put({value, draw_.below(spare / gate_ + 1) * gate_, 1, inner, 0, 1});
        for (;;) {
            int across = draw_.pick({inner, inner, inner, 0, 1, inner + 1});
            int along = op == Opcode::product ? 1
                        : is_elementwise(op)  ? draw_.pick({1, 1, 1, 0})
                                              : draw_.pick({1, 1, 1, 0, 2, outer});
            if (op == Opcode::join && draw_.one_in(6)) across = -across;
            if (op == Opcode::join && draw_.one_in(6)) along = -along;
            const int down = (outer - 1) * across, right = (inner - 1) * along;
            const int spare = widths_[value] - std::abs(down) - std::abs(right);
            if (spare <= 0) continue;
            const int lowest = -std::min(down, 0) - std::min(right, 0);
            return put({value, lowest + draw_.below(spare), outer, inner, across, along});
        }
    }

    // Returns (outer, inner), usually with as many elements as the value has.
    std::pair<int, int> shape_for(int value) {
        if (gate_) return {1, std::min(widths_[value], gate_)};
        const int outer = draw_.pick({1, 1, 2, 3, 9, 17}), width = widths_[value];
        if (draw_.one_in(4) || width > 1000) return {outer, 1 + size() % 64};
        return width % outer ? std::pair(1, width) : std::pair(outer, width / outer);
    }

    // Returns the result's width, or 0 if no matrix suits the value.
    int write_product(int value) {
        for (int i = 0, start = draw_.below(8); i < int(matrices_.size()); ++i) {
            const int index = (start + i) % int(matrices_.size());
            const auto& matrix = matrices_[index];
            if (matrix.inputs > widths_[value]) continue;
            const int outer = matrix.blocks * draw_.pick({1, 1, 1, 2, 5});
            put({int(Opcode::product), index});
            write_view(Opcode::product, value, outer, matrix.inputs);
            return outer * matrix.outputs;
        }
        return 0;
    }

    int write_join(bool may_read_states) {
        put({int(Opcode::join)});
        int width = 0;
        for (int count = put_count(1 + draw_.below(3)); count > 0; --count) {
            const int value = any_value(may_read_states);
            const auto [outer, inner] = shape_for(value);
            write_view(Opcode::join, value, outer, inner);
            width += outer * inner;
        }
        return width;
    }

    // Returns the result's width.
    int write_instruction(bool may_read_states) {
        const int first = any_value(may_read_states);
        if (const int width = !gate_ && draw_.one_in(3) ? write_product(first) : 0) return width;
        const int end = int(Opcode::where) + 1;
        const auto op =
            Opcode(gate_ ? 3 + draw_.below(end - 3) : draw_.below(draw_.pick({3, end})));
        if (op == Opcode::join || op == Opcode::product) return write_join(may_read_states);
        const auto [outer, inner] = shape_for(first);
        put({int(op)});
        for (int i = 0; i < arity(op); ++i)
            write_view(op, i == 0 ? first : any_value(may_read_states), outer, inner);
        return is_elementwise(op) ? outer * inner : outer;
    }

    // The caller writes `further` instructions of the same phase.
    void write_instructions(bool may_read_states, int further) {
        const int count = draw_.below(draw_.pick({1, 4, 10}));
        put_count(count + further);
        for (int i = 0; i < count; ++i) widths_.push_back(write_instruction(may_read_states));
    }

    // Ends the loop with a value as wide as each state. Returns the next states.
    std::vector<int> write_loop() {
        write_instructions(true, end_state_ - first_state_);
        std::vector<int> next_states;
        for (int state = first_state_; state < end_state_; ++state) {
            const int width = widths_[state], other = any_value(false);
            put({int(Opcode::add)});
            write_view(Opcode::add, state, 1, width);
            write_view(Opcode::add, any_value(true), 1, width);
            next_states.push_back(widths_[other] == width ? other : value_count());
            widths_.push_back(width);
        }
        return next_states;
    }

    Draw& draw_;
    const bool is_wide_;
    // Unless this is 0, the program is elementwise on gates of this width, which a GPU may split
    // into columns.
    const int gate_;
    std::vector<int64_t> words_;
    std::vector<int> widths_;
    std::vector<trtrnn::program::Matrix> matrices_;
    int first_state_ = 0, end_state_ = 0;
};

// Most mutations are small, so that many of the results are valid or only just invalid.
inline std::vector<int64_t> draw_program(Draw& draw) {
    std::vector<int64_t> words = ProgramWriter(draw).write();
    for (int count = draw.pick({0, 0, 1, 1, 3}); count > 0; --count) {
        const auto word = words.begin() + draw.below(int(words.size()));
        switch (draw.below(8)) {
            case 0: words.erase(word); break;
            case 1: words.insert(word, draw.below(4)); break;
            case 2: *word = words[draw.below(int(words.size()))]; break;
            case 3: *word = draw.pick({INT32_MIN, INT32_MAX, 1 << 22, 1 << 16, -1, 0}); break;
            default: *word += draw.pick({-1, 1});
        }
    }
    return words;
}

}  // namespace fuzz
