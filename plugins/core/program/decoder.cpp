// A program comes from a file, so nothing in it is trusted. All that the kernels rely on is checked
// here.
#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/program/program.h"

namespace trtrnn::program {
namespace {

class Decoder {
public:
    explicit Decoder(std::span<const int64_t> words) : words_(words) {}

    Program decode() {
        const int32_t version = take("the version");
        check(version == kVersion, "its version is ", version, ", but this library reads version ",
              kVersion, ". Upgrade trtrnn if a later release wrote it.");
        program_.sequences = read_inputs("the number of sequences", 1);
        program_.states = read_inputs("the number of states", 1);
        program_.constants = read_inputs("the number of constants", 0);
        program_.numbers = read_numbers();
        read_matrices();
        program_.before = read_instructions(false);
        program_.inside = read_instructions(true);
        program_.after = read_instructions(true);
        read_next_states();
        read_outputs();
        check(taken_ == words_.size(), "it has ended, but ", words_.size() - taken_,
              " more words follow");
        return std::move(program_);
    }

private:
    template <class... Parts>
    void check(bool condition, const Parts&... parts) const {
        require(condition, "the program is invalid at word ", taken_ - 1, ": ", parts...);
    }

    void check_at_most(const char* what, int64_t count, int64_t most) const {
        check(count <= most, what, " must be at most ", most, ", got ", count);
    }

    int32_t take(const char* what, int64_t least = INT32_MIN, int64_t most = INT32_MAX) {
        check(taken_ < words_.size(), "it ends before ", what);
        const int64_t word = words_[taken_++];
        check(word >= least && word <= most, what, " must be from ", least, " to ", most, ", got ",
              word);
        return int32_t(word);
    }

    int32_t value_count() const { return int32_t(program_.values.size()); }
    int32_t width_of(int32_t value) const { return program_.values[value].width; }
    int32_t take_value(const char* what) { return take(what, 0, value_count() - 1); }

    void add(Value value) {
        check_at_most("the total width of the values", total_width_ += value.width,
                      kMostTotalWidth);
        program_.values.push_back(std::move(value));
    }

    Range read_inputs(const char* what, int least) {
        const int32_t first = value_count();
        for (int count = take(what, least, kMostItems); count > 0; --count)
            add({Opcode::input, take("a width", 1, kMostWidth)});
        return {first, value_count()};
    }

    Range read_numbers() {
        const int32_t first = value_count();
        for (int count = take("the number of numbers", 0, kMostItems); count > 0; --count) {
            const uint64_t high = uint32_t(take("a number")), low = uint32_t(take("a number"));
            program_.number_values.push_back(std::bit_cast<double>(high << 32 | low));
            add({Opcode::input, 1});
        }
        return {first, value_count()};
    }

    void read_matrices() {
        int64_t weights = 0;
        for (int count = take("the number of matrices", 0, kMostItems); count > 0; --count) {
            const Matrix matrix{take("a matrix's blocks", 1, kMostWidth),
                                take("a matrix's inputs", 1, kMostWidth),
                                take("a matrix's outputs", 1, kMostWidth),
                                take("a matrix's transposed flag", 0, 1) != 0};
            const int64_t block = int64_t(matrix.inputs) * matrix.outputs;
            check_at_most("the number of weights", block, kMostWeights);
            check_at_most("the number of weights", weights += block * matrix.blocks, kMostWeights);
            program_.matrices.push_back(matrix);
        }
    }

    Range read_instructions(bool may_read_states) {
        const int32_t first = value_count(), count = take("the number of instructions", 0);
        check_at_most("the number of instructions", instructions_ += count, kMostInstructions);
        for (int i = 0; i < count; ++i) {
            add(read_instruction());
            for (const View& view : program_.values.back().views)
                check(may_read_states || !program_.states.contains(view.value),
                      "an instruction before the loop reads a state");
        }
        return {first, value_count()};
    }

    Value read_instruction() {
        Value value{Opcode(take("an op", 0, int(Opcode::where))), 0};
        const int32_t count =
            value.op == Opcode::join ? take("the number of views", 1) : arity(value.op);
        check_at_most("the number of views", views_ += count, kMostViews);
        if (value.op == Opcode::product) {
            check(!program_.matrices.empty(), "it has a product, but no matrix");
            value.matrix = take("a product's matrix", 0, int64_t(program_.matrices.size()) - 1);
        }
        for (int i = 0; i < count; ++i) value.views.push_back(read_view(value.op));
        const int64_t width = result_width(value);
        check_at_most("the width of a result", width, kMostWidth);
        value.width = int32_t(width);
        return value;
    }

    View read_view(Opcode op) {
        const int64_t least = op == Opcode::join ? INT32_MIN : 0;
        const bool is_line = op == Opcode::product || is_elementwise(op);
        View view{take_value("a view's value"),
                  take("a view's offset", 0),
                  take("a view's outer size", 1),
                  take("a view's inner size", 1),
                  take("a view's outer stride", least),
                  take("a view's inner stride", op == Opcode::product ? 1 : least,
                       is_line ? 1 : INT32_MAX)};
        check_at_most("the size of a view", int64_t(view.outer) * view.inner, kMostWidth);
        int64_t low = view.offset, high = view.offset;
        for (const int64_t reach : {int64_t(view.outer - 1) * view.outer_stride,
                                    int64_t(view.inner - 1) * view.inner_stride})
            (reach < 0 ? low : high) += reach;
        check(low >= 0 && high < width_of(view.value), "a view reads elements ", low, " to ", high,
              " of a value of width ", width_of(view.value));
        if (view.outer == 1) view.outer_stride = 0;
        if (view.inner == 1) view.inner_stride = 0;
        return view;
    }

    // Also checks that the views suit each other and the matrix.
    int64_t result_width(const Value& value) const {
        const View& first = value.views[0];
        if (value.op == Opcode::sum || value.op == Opcode::max) return first.outer;
        if (value.op == Opcode::product) {
            const Matrix& matrix = program_.matrices[value.matrix];
            check(first.inner == matrix.inputs, "a product's lines must have the matrix's ",
                  matrix.inputs, " inputs, got ", first.inner);
            check(first.outer % matrix.blocks == 0, "a product's lines must divide among the ",
                  matrix.blocks, " blocks, got ", first.outer);
            return int64_t(first.outer) * matrix.outputs;
        }
        int64_t joined = 0;
        for (const View& view : value.views) {
            check(value.op == Opcode::join ||
                      (view.outer == first.outer && view.inner == first.inner),
                  "elementwise views must have one shape, got (", first.outer, ", ", first.inner,
                  ") and (", view.outer, ", ", view.inner, ")");
            joined += view.size();
        }
        return value.op == Opcode::join ? joined : first.size();
    }

    void read_next_states() {
        for (int32_t state = program_.states.first; state < program_.states.end; ++state) {
            const int32_t next = take_value("a next state");
            check(width_of(next) == width_of(state), "a next state must have its state's width ",
                  width_of(state), ", got ", width_of(next));
            check(!program_.states.contains(next), "a next state is itself a state");
            check(!program_.after.contains(next), "a next state is computed after the loop");
            program_.next_states.push_back(next);
        }
    }

    void read_outputs() {
        int64_t width = 0;
        for (int count = take("the number of outputs", 1, kMostItems); count > 0; --count) {
            program_.outputs.push_back(take_value("an output"));
            width += width_of(program_.outputs.back());
            check_at_most("the total width of the outputs", width, kMostTotalWidth);
        }
    }

    const std::span<const int64_t> words_;
    size_t taken_ = 0;
    int64_t instructions_ = 0, views_ = 0, total_width_ = 0;
    Program program_;
};

}  // namespace

Program decode(std::span<const int64_t> words) { return Decoder(words).decode(); }

}  // namespace trtrnn::program
