// This file declares the matrix product of every CPU schedule: rows of activations times packed
// weights. product.cpp has its micro-kernel.
//
// Weights are packed in panels. A panel holds all the weights of kPanel neighbouring outputs, or
// columns, as (input, column). For int8 it is (input / 4, column, input % 4), with kWeightOffset
// added to each weight.
#pragma once

#include "cpu/byte_dot.h"
#include "cpu/pair.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <class W>
constexpr int kPanel = 2 * Vec<State<W>>::kLanes;

// A column's weights for this many inputs lie side by side.
template <class W>
constexpr int kInputGroup = std::is_same_v<W, int8_t> ? 4 : 1;

// One pass over a panel takes up to this many rows, so that their sums fit in the registers.
constexpr int kBlockRows = 6;

template <class W>
struct Product {
    using S = State<W>;

    const W* weights;
    int64_t panels, inputs;
    // The rows lie `pitch` elements apart. For int8 each is a QuantizedRow.
    const S* rows;
    int64_t row_count, pitch;
    // This receives the results, as (row, panel, column).
    S* sums;
    int64_t sum_pitch;
    // Each of these has a value for each column. Only int8 needs a bias, or has the other two,
    // which are the scale of the column's weights, and their sum after scaling.
    const S *bias = nullptr, *scales = nullptr, *totals = nullptr;
    // A product that takes the panels in the opposite order to the one before it starts with the
    // weights that are still in the cache. The order does not change the results.
    bool backwards = false;
    // If there are enough rows to hide the traffic, the memory from here on is brought into L2
    // meanwhile. By default that is done for each of the product's own panels.
    const W* upcoming = nullptr;
};

// Each sum adds its terms in the order of the inputs, so a row's results depend on no other row.
template <class W>
void multiply(const Product<W>& product);

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
