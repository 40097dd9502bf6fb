// This is the schedule of small layers with many rows, in which a vector holds one unit of
// neighbouring rows. No lane is then idle, however few units there are.
//
// All values are kept transposed, as (unit, row). That is the layout of a panel, so the products
// run with their roles swapped: the activations are the panel, and the weights are the rows.
#pragma once

#include "cpu/layer_tensors.h"
#include "cpu/product.h"
#include "cpu/work_split.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// This takes up to kRows rows through one direction of a layer.
template <class Cell>
class ByRows {
public:
    static constexpr int kRows = kPanel<float>;

    ByRows(const Cell& cell, const LayerLayout& layout, const LayerTensors& tensors,
           const char* packed, RowRange range)
        : cell_(cell),
          layout_(layout),
          tensors_(tensors),
          packed_(packed + range.direction * layout.packed_direction),
          direction_(range.direction),
          rows_(int(range.end - range.first)),
          first_row_(range.first) {}

    void run() {
        // After its values each panel has a one, which the weights multiply by their bias.
        const auto start = [](Unit* panel, int64_t size) {
            std::fill_n(panel[0], size * kRows, 0.f);
            std::fill_n(panel[size], kRows, 1.f);
        };
        start(input_, layout_.input_size);
        start(h_, tensors_.h.size);
        start(between_phases_, tensors_.c.size);
        start(carried_, tensors_.c.size);
        std::fill_n(is_padded_, kRows, 1.f);
        for (int r = 0; r < rows_; ++r) {
            tensors_.h.load(direction_, first_row_ + r, &h_[0][r], kRows);
            tensors_.c.load(direction_, first_row_ + r, &carried_[0][r], kRows);
        }
        for (int64_t step = 0; step < layout_.steps; ++step)
            run_step(tensors_.time(step, direction_));
        for (int r = 0; r < rows_; ++r) {
            const bool zero = tensors_.ends_in_zeros(first_row_ + r);
            tensors_.h.store(direction_, first_row_ + r, &h_[0][r], zero, kRows);
            tensors_.c.store(direction_, first_row_ + r, &carried_[0][r], zero, kRows);
        }
    }

private:
    using Unit = float[kRows];
    static constexpr int kUnits = LayerLayout::kSmallHidden, kMostGates = 4;

    void run_step(int64_t t) {
        const int64_t input_size = layout_.input_size, output_size = tensors_.h.size;
        for (int r = 0; r < rows_; ++r) {
            is_padded_[r] = tensors_.is_padded(t, first_row_ + r);
            const float* const from = tensors_.input.at(0, t, first_row_ + r);
            for (int64_t j = 0; j < input_size; ++j) input_[j][r] = from[j];
        }
        cell_.each([&]<class P, class Index>(const P& phase, Index) {
            const LayerLayout::Phase& sizes = layout_.phases[Index::value];
            if (P::kTakesInput) multiply(sizes.input, input_, input_products_);
            multiply(sizes.recurrent, Index::value == 0 ? h_ : between_phases_,
                     recurrent_products_);
            update(phase, sizes.units, Index::value == Cell::kCount - 1 ? h_ : between_phases_);
        });
        for (int r = 0; r < rows_; ++r) {
            float* const to = tensors_.output.at(direction_, t, first_row_ + r);
            if (is_padded_[r] != 0) {
                std::fill_n(to, output_size, 0.f);
            } else {
                for (int64_t j = 0; j < output_size; ++j) to[j] = h_[j][r];
            }
        }
    }

    void multiply(const MatrixLayout& matrix, const Unit* panel, Unit* products) const {
        cpu::multiply(Product<float>{
            .weights = panel[0],
            .panels = 1,
            .inputs = matrix.inputs + 1,
            .rows = reinterpret_cast<const float*>(packed_ + matrix.rows_offset(TRTRNN_FLOAT32)),
            .row_count = matrix.columns,
            .pitch = matrix.inputs + 1,
            .sums = products[0],
            .sum_pitch = kRows});
    }

    template <class P>
    __attribute__((noinline)) TRTRNN_FLATTEN void update(const P& phase, int64_t units,
                                                         Unit* values) {
        static_assert(P::kGates <= kMostGates && P::kCarried <= 1);
        using R = Pair<float>;
        const PairLanes<float> lanes;
        const auto store_unless_padded = [&](float* to, R value) {
            lanes.store(to, if_less(R(0), lanes.load(is_padded_), lanes.load(to), value));
        };
        for (int64_t u = 0; u < units; ++u) {
            LayerUnit<R, P::kGates> unit;
            TRTRNN_UNROLL
            for (int k = 0; k < P::kGates; ++k) {
                if (P::kTakesInput) unit.input[k] = lanes.load(input_products_[k * units + u]);
                unit.recurrent[k] = lanes.load(recurrent_products_[k * units + u]);
            }
            unit.h = lanes.load(h_[u]);
            unit.carried[0] = lanes.load(carried_[u]);
            store_unless_padded(values[u], phase.update(lanes, Coord{}, 0, unit));
            if (P::kCarried) store_unless_padded(carried_[u], unit.carried[0]);
        }
    }

    const Cell& cell_;
    const LayerLayout& layout_;
    const LayerTensors& tensors_;
    const char* const packed_;
    const int direction_, rows_;
    const int64_t first_row_;

    alignas(kLineBytes) Unit is_padded_;
    Unit input_[LayerLayout::kSmallInput + 1];
    Unit h_[kUnits + 1], between_phases_[kUnits + 1], carried_[kUnits + 1];
    Unit input_products_[kMostGates * kUnits], recurrent_products_[kMostGates * kUnits];
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
