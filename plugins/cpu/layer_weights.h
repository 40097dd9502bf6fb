// This file packs the matrices of a layer, and multiplies by them in whichever type they have.
//
// The columns of a matrix are ordered (tile, gate, unit), where a tile is kTileUnits units. The
// last tile may have fewer, and its gates then lie closer together, so that no product computes
// padding.
#pragma once

#include "cells/layer_layout.h"
#include "cpu/product.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

constexpr int kTileUnits = kPanel<float>;

// This says where one direction's matrix is among the inputs of a node.
struct MatrixSource {
    int32_t dtype;
    const void* weights;
    // These have a value for each row of `weights`. Only int8 has scales, and `bias` may be null.
    const float *scales, *bias;
    int64_t units;
    // A unit's gate is in row `first_row + gate * gate_stride + unit * unit_stride`.
    int64_t first_row, gate_stride, unit_stride;
};

// `packed` is the start of one direction's packed weights.
void pack_matrix(const MatrixSource& source, const LayerLayout& layout, const MatrixLayout& matrix,
                 char* packed);

// Copies a row of activations to `to`, in the form that a product with `packed_type` takes.
void stage_row(int32_t packed_type, const float* from, int64_t count, float* to);

// This is the product of some rows and some columns of a packed matrix.
struct LayerProduct {
    // `first_column` is the start of a tile.
    int64_t first_column, end_column;
    const float* rows;
    int64_t row_count, pitch;
    // This points to column 0 of the first row of results.
    float* sums;
    bool backwards;
    // If the rows are all zero, the results are the biases and no weight is read.
    bool rows_are_zero = false;
};

void multiply(const LayerLayout& layout, const MatrixLayout& matrix, const char* packed,
              const LayerProduct& product);

// Packs all the weights of a layer.
template <class... P>
void pack_layer(const Call& call, const LayerLayout& layout, char* packed) {
    const auto pack_phase = [&]<class Phase>(CellType<Phase>, const LayerLayout::Phase& phase,
                                             int direction) {
        const auto pack = [&](const MatrixLayout& matrix, Name weight, Name scale, Name bias) {
            if (matrix.columns == 0) return;
            const MatrixSource source{
                .dtype = call.shape_of(weight).dtype,
                .weights = call.data<void>(weight),
                .scales = call.data<float>(scale),
                .bias = call.data<float>(bias),
                .units = phase.units,
                .first_row = (direction * Phase::kLayerGates + Phase::kFirstGate) * phase.units,
                .gate_stride = Phase::kInterleaved ? 1 : phase.units,
                .unit_stride = Phase::kInterleaved ? Phase::kGates : 1};
            pack_matrix(source, layout, matrix, packed + direction * layout.packed_direction);
        };
        pack(phase.input, "weight_ih", "scale_ih", "bias_ih");
        pack(phase.recurrent, Phase::kWeight, Phase::kScale, Phase::kBias);
    };
    for (int direction = 0; direction < layout.directions; ++direction) {
        int index = 0;
        (pack_phase(CellType<P>{}, layout.phases[index++], direction), ...);
    }
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
