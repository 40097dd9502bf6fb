#include "cpu/layer_weights.h"

#include "cpu/quantized_row.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace layer_weights {

// Calls work(W{}), where W is the C++ type of a layer's weights.
template <class Work>
TRTRNN_INLINE void with_weight_type(int32_t dtype, Work work) {
    if (dtype == TRTRNN_FLOAT32) return work(float{});
    dtype == TRTRNN_FLOAT16 ? work(Half{}) : work(int8_t{});
}

inline float widened(float weight, float) { return weight; }
inline float widened(Half weight, float) { return load_first(&weight, 1).values[0]; }
inline float widened(int8_t weight, float scale) { return weight * scale; }

// Packs weights of type W as P, which is W or float.
template <class W, class P>
void pack(const MatrixSource& source, const LayerLayout& layout, const MatrixLayout& matrix,
          char* packed) {
    constexpr int kGroup = kInputGroup<P>;
    const int64_t inputs = matrix.inputs, gates = matrix.columns / source.units;
    float* const bias = reinterpret_cast<float*>(packed + matrix.offset);
    float *const scales = bias + matrix.padded_columns(), *const totals =
                                                              scales + matrix.padded_columns();
    P* const panels = reinterpret_cast<P*>(packed + matrix.panels_offset());
    float* const rows = reinterpret_cast<float*>(packed + matrix.rows_offset(layout.packed_type));
    std::fill(packed + matrix.offset, packed + matrix.end(layout.packed_type, layout.is_small), 0);

    for (int64_t column = 0; column < matrix.columns; ++column) {
        const int64_t first_unit = column / (gates * kTileUnits) * kTileUnits;
        const int64_t units = std::min<int64_t>(source.units - first_unit, kTileUnits);
        const int64_t gate = (column - first_unit * gates) / units;
        const int64_t unit = first_unit + (column - first_unit * gates) % units;
        const int64_t row =
            source.first_row + gate * source.gate_stride + unit * source.unit_stride;
        const W* const from = static_cast<const W*>(source.weights) + row * inputs;
        P* const to = panels + column / kPanel<P> * kPanel<P> * round_up(inputs, kGroup) +
                      column % kPanel<P> * kGroup;
        const float scale = std::is_same_v<W, int8_t> ? source.scales[row] : 1;
        if (source.bias) bias[column] = source.bias[row];

        if constexpr (std::is_same_v<P, int8_t>) {
            int32_t total = 0;
            for (int64_t j = 0; j < inputs; ++j) {
                to[j / kGroup * kGroup * kPanel<P> + j % kGroup] = int8_t(from[j] + kWeightOffset);
                total += from[j];
            }
            scales[column] = scale;
            totals[column] = float(total) * scale;
        } else if constexpr (std::is_same_v<P, Half>) {
            for (int64_t j = 0; j < inputs; ++j) to[j * kPanel<P>] = from[j];
        } else {
            for (int64_t j = 0; j < inputs; ++j) to[j * kPanel<P>] = widened(from[j], scale);
        }
        if (layout.is_small) {
            float* const copy = rows + (gate * source.units + unit) * (inputs + 1);
            for (int64_t j = 0; j < inputs; ++j) copy[j] = widened(from[j], scale);
            copy[inputs] = bias[column];
        }
    }
}

}  // namespace layer_weights

void pack_matrix(const MatrixSource& source, const LayerLayout& layout, const MatrixLayout& matrix,
                 char* packed) {
    using namespace layer_weights;
    with_weight_type(source.dtype, [&]<class W>(W) {
        (layout.is_small ? pack<W, float> : pack<W, W>)(source, layout, matrix, packed);
    });
}

void stage_row(int32_t packed_type, const float* from, int64_t count, float* to) {
    if (packed_type == TRTRNN_INT8) return quantize_row(from, count, to);
    std::copy_n(from, count, to);
}

void multiply(const LayerLayout& layout, const MatrixLayout& matrix, const char* packed,
              const LayerProduct& product) {
    layer_weights::with_weight_type(layout.packed_type, [&]<class W>(W) {
        const int64_t first = product.first_column, padded = matrix.padded_columns();
        const float* const bias = reinterpret_cast<const float*>(packed + matrix.offset) + first;
        const W* const panels = reinterpret_cast<const W*>(packed + matrix.panels_offset());
        multiply(Product<W>{.weights = panels + first * round_up(matrix.inputs, kInputGroup<W>),
                            .panels = divide_up(product.end_column - first, kPanel<W>),
                            .inputs = product.rows_are_zero ? 0 : matrix.inputs,
                            .rows = product.rows,
                            .row_count = product.row_count,
                            .pitch = product.pitch,
                            .sums = product.sums + first,
                            .sum_pitch = layout.product_pitch,
                            .bias = bias,
                            .scales = bias + padded,
                            .totals = bias + 2 * padded,
                            .backwards = product.backwards});
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
