// A program takes one batch row of a user's cell through one step. trtrnn/cell/program.py defines
// what it means, and trtrnn/cell/encoding.py how it is stored.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace trtrnn::program {

constexpr int kVersion = 1;

// These limits keep every offset into a row's values, or into the weights, within 32 bits.
constexpr int64_t kMostInstructions = 4096, kMostViews = 16384, kMostItems = 1024;
constexpr int64_t kMostWidth = 1 << 22, kMostTotalWidth = 1 << 26, kMostWeights = 1 << 30;

enum class Opcode : uint8_t {
    // Files store the numbers of these.
    join,
    sum,
    max,
    product,
    exp,
    log,
    sqrt,
    tanh,
    sigmoid,
    erf,
    sin,
    cos,
    floor,
    abs,
    add,
    sub,
    mul,
    div,
    maximum,
    minimum,
    less,
    less_equal,
    equal,
    sigmoid_grad,
    tanh_grad,
    mul_add,
    where,
    // Only lowering makes these, and lowered.h describes them.
    copy,
    gather,
    load,
    store,
    spill,
    // This marks a sequence, a state, a constant or a number.
    input
};

constexpr bool is_elementwise(Opcode op) { return op >= Opcode::exp && op <= Opcode::copy; }

// Returns the number of views that an instruction other than a join reads.
constexpr int arity(Opcode op) {
    return op < Opcode::add || op > Opcode::where ? 1 : op < Opcode::mul_add ? 2 : 3;
}

// A view is part of a value, as `outer` lines of `inner` elements. A stride along an axis of size 1
// is 0.
struct View {
    int32_t value, offset, outer, inner, outer_stride, inner_stride;

    int32_t size() const { return outer * inner; }
    bool is_contiguous() const {
        return (inner == 1 || inner_stride == 1) && (outer == 1 || outer_stride == inner);
    }
};

// The weights lie as (blocks, outputs, inputs), or if `transposed` as (blocks, inputs, outputs).
struct Matrix {
    int32_t blocks, inputs, outputs;
    bool transposed;

    int32_t size() const { return blocks * inputs * outputs; }
};

struct Value {
    Opcode op;
    int32_t width;
    std::vector<View> views = {};
    int32_t matrix = 0;
};

struct Range {
    int32_t first, end;

    int32_t size() const { return end - first; }
    bool contains(int32_t index) const { return index >= first && index < end; }
};

struct Program {
    std::vector<Value> values;
    // These divide `values`, in this order.
    Range sequences, states, constants, numbers, before, inside, after;
    std::vector<double> number_values;
    std::vector<Matrix> matrices;
    std::vector<int32_t> next_states, outputs;
};

// Throws unless the words, which must each fit in 32 bits, are a valid program.
Program decode(std::span<const int64_t> words);

}  // namespace trtrnn::program
