// This file lays out a layer's tensors, packed weights and workspace. Nothing here depends on the
// instruction set or on the number of threads, and the workspace stops growing after one chunk of
// steps.
#pragma once

#include <utility>

#include "cells/layer.h"

namespace trtrnn {

// Rows of floats are padded to a multiple of this, which is one panel of the widest vectors.
constexpr int64_t kWidestPanel = 32;

// A packed matrix starts with three floats for each column: its bias, its scale and its total. Its
// panels follow. A small layer then has the matrix once more, in rows that end with their bias.
struct MatrixLayout {
    int64_t offset = 0, columns = 0, inputs = 0;

    int64_t padded_columns() const { return round_up(columns, kWidestPanel); }
    int64_t panels_offset() const { return offset + 3 * padded_columns() * sizeof(float); }
    int64_t rows_offset(int32_t dtype) const {
        return panels_offset() + padded_columns() * round_up(inputs, 4) * size_of(dtype);
    }
    int64_t end(int32_t dtype, bool with_rows) const {
        return rows_offset(dtype) + with_rows * padded_columns() * (inputs + 1) * sizeof(float);
    }
};

// This describes a tensor that has `size` elements for each direction, step and batch row. It may
// lack any of these axes, and its directions may be side by side in its last axis.
struct TensorLayout {
    int port;  // This is -1 if the layer has no such port.
    int64_t direction_stride, time_stride, row_stride;

    TensorLayout() = default;
    TensorLayout(const Plan& plan, Name name, int64_t size)
        : port(plan.find_port(name)),
          direction_stride(plan.stride_or(name, "directions", size)),
          time_stride(plan.stride_or(name, "time", 0)),
          row_stride(plan.stride_or(name, "batch", 0)) {}
};

struct LayerLayout {
    // Up to these sizes a layer is small. Its weights then fit in L1 as float32, where they are
    // faster than any narrow type, and its rows may share vectors.
    static constexpr int64_t kSmallHidden = 32, kSmallInput = 64;
    // The input product takes about this many rows at once, from several steps. More rows would
    // read the weights less often, but push them out of L2.
    static constexpr int64_t kChunkRows = 96;
    static constexpr int64_t kMostParts = 16;

    struct Phase {
        int64_t units;
        MatrixLayout input, recurrent;
        int64_t first_column;  // This is where the phase starts in a row of input products.
    };

    int directions;
    int64_t steps, batch, input_size;
    bool is_small;
    int32_t packed_type;
    Phase phases[kMostLayerPhases];
    int64_t hidden_size, output_size;
    bool first_descends;
    PaddingForm padding_form;
    TensorLayout input, padding, output, h0, h, c0, c;
    // One direction has this many weights, which are packed in this many bytes.
    int64_t input_weights = 0, recurrent_weights = 0, packed_direction = 0;

    // The distances between rows, in floats.
    int64_t staged_pitch, product_pitch = 0, state_pitch = 0, quantized_pitch = 0;
    // One direction has room for the inputs of this many rows and steps.
    int64_t chunk_rows;
    int64_t chunk_steps;  // This is at least 1.
    // The regions of the workspace, as offsets in floats. Each has a row for each direction and
    // batch row, or the first three for each direction and chunk row.
    int64_t slots, staged, input_products, recurrent_products, states, quantized, packed;
    // The regions of `states` lie this far apart: h twice, what a first phase passes to a second,
    // and the carried values.
    int64_t state_region;
    int64_t workspace_bytes;

    template <class... P>
    LayerLayout(CellType<Layer<P...>>, const Plan& plan)
        : directions(direction_count(plan)),
          steps(plan.size("input", "time")),
          batch(plan.size("input", "batch")),
          input_size(plan.attribute("input_size")),
          is_small(plan.attribute("hidden_size") <= kSmallHidden && input_size <= kSmallInput),
          packed_type(is_small ? TRTRNN_FLOAT32 : plan.shape_of("weight_ih").dtype) {
        const int64_t units[] = {plan.attribute(P::kUnits)...};
        int index = 0;
        ((add_phase<P>(phases[index], units[index], units[sizeof...(P) - 1 - index]), ++index),
         ...);
        hidden_size = units[0], output_size = units[sizeof...(P) - 1];
        lay_out_tensors(plan, Layer<P...>::kRecurrent);
        lay_out_workspace(plan);
    }

    int64_t packed_bytes() const {
        return directions * packed_direction + DenseWorkspace::kAlignment;
    }

private:
    // Rows at a multiple of 1 KB would compete for a few sets of L1. The spare panel also takes
    // what a whole vector reads or writes beyond a row's end.
    static int64_t pitch_for(int64_t floats) {
        const int64_t pitch = round_up(floats, kWidestPanel) + kWidestPanel;
        return pitch % 256 ? pitch : pitch + kWidestPanel;
    }

    // A row of bytes has a header of four floats.
    int64_t operand_pitch(int64_t inputs) const {
        return pitch_for(packed_type == TRTRNN_INT8 ? 4 + divide_up(inputs, 4) : inputs);
    }

    template <class P>
    void add_phase(Phase& phase, int64_t units, int64_t units_before) {
        const auto add = [&](bool present, int64_t inputs) {
            if (!present) return MatrixLayout{};
            const MatrixLayout matrix{packed_direction, P::kGates * units, inputs};
            packed_direction = matrix.end(packed_type, is_small);
            return matrix;
        };
        phase = {units, add(P::kTakesInput, input_size), add(P::kRecurrent, units_before),
                 product_pitch};
        input_weights += phase.input.columns * phase.input.inputs;
        recurrent_weights += phase.recurrent.columns * phase.recurrent.inputs;
        product_pitch += round_up(P::kGates * units, kWidestPanel);
        state_pitch = std::max(state_pitch, units);
    }

    void lay_out_tensors(const Plan& plan, bool is_recurrent) {
        first_descends = Direction(plan.attribute("direction")) == Direction::reverse;
        padding_form = PaddingForm(plan.attribute("padding_form"));
        input = {plan, "input", 0}, padding = {plan, "padding", 0};
        h0 = {plan, "h0", output_size}, h = {plan, "h", output_size};
        c0 = {plan, "c0", hidden_size}, c = {plan, "c", hidden_size};
        output = {plan, "y", output_size};
        // A column layer calls its output h, and has no state of that name.
        if (!is_recurrent) std::swap(output, h);
    }

    void lay_out_workspace(const Plan& plan) {
        require(batch <= int64_t(1) << 31, "the batch must be at most 2^31, got ", batch);
        const int64_t rows = directions * batch;
        staged_pitch = operand_pitch(input_size);
        product_pitch = pitch_for(product_pitch);
        if (packed_type == TRTRNN_INT8) quantized_pitch = operand_pitch(state_pitch);
        state_pitch = pitch_for(state_pitch);
        chunk_rows = std::min(steps * batch, std::max(batch, kChunkRows));
        chunk_steps = std::max<int64_t>(chunk_rows / std::max<int64_t>(batch, 1), 1);
        // A core that reads one state would prefetch the next, which other cores are writing.
        const int64_t gap = is_small ? 0 : DenseWorkspace::kCpuExchangeGap / sizeof(float);
        state_region = rows * state_pitch + gap;

        int64_t end = 0;
        const auto add = [&](int64_t floats) {
            return std::exchange(end, end + round_up(floats, kWidestPanel));
        };
        slots = add(directions * (chunk_rows + batch));
        staged = add(directions * chunk_rows * staged_pitch);
        input_products = add(directions * chunk_rows * product_pitch);
        recurrent_products = add(rows * product_pitch);
        states = add((3 + kMostCarried) * state_region);
        quantized = add(kMostParts * rows * quantized_pitch);
        packed = end;
        workspace_bytes = end * sizeof(float) + (plan.is_packed() ? 0 : packed_bytes()) +
                          DenseWorkspace::kAlignment;
    }
};

}  // namespace trtrnn
