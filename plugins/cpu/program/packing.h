// This file packs one block of a program's matrix into the panels that product.h describes.
#pragma once

#include "core/program/cpu_layout.h"
#include "cpu/product.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace matrices {

// This is one block of a matrix, as the caller stores it.
template <class W>
struct Block {
    const W* weights;
    int64_t inputs, outputs;
    bool transposed;

    Block(const W* start, const program::Matrix& matrix, int64_t index)
        : weights(start + index * matrix.inputs * matrix.outputs),
          inputs(matrix.inputs),
          outputs(matrix.outputs),
          transposed(matrix.transposed) {}

    const W* at(int64_t output, int64_t input) const {
        return weights + (transposed ? input * outputs + output : output * inputs + input);
    }
};

// This is the same block, packed as type P. Only int8 has the three lists.
template <class P>
struct PackedBlock {
    P* panels;
    float *bias = nullptr, *scales = nullptr, *totals = nullptr;
    int64_t panel_size;

    PackedBlock(char* start, const program::Matrix& matrix, const program::PackedMatrix& layout,
                int64_t index)
        : panels(reinterpret_cast<P*>(start) + index * layout.columns * layout.depth),
          panel_size(kPanel<P> * round_up(matrix.inputs, kInputGroup<P>)) {
        if constexpr (std::is_same_v<P, int8_t>) {
            bias = reinterpret_cast<float*>(start + matrix.blocks * layout.columns * layout.depth) +
                   3 * index * layout.columns;
            scales = bias + layout.columns, totals = scales + layout.columns;
        }
    }

    P* at(int64_t output, int64_t input) const {
        constexpr int kGroup = kInputGroup<P>;
        return panels + output / kPanel<P> * panel_size +
               (input / kGroup * kPanel<P> + output % kPanel<P>)*kGroup + input % kGroup;
    }
};

// Packs the outputs from `first`, which starts a panel, to `end`. The rest of the last panel must
// already be zero.
template <class W>
TRTRNN_FLATTEN void pack_floats(const Block<W> from, const PackedBlock<W> to, int64_t first,
                                int64_t end) {
    using S = State<W>;
    constexpr int N = Vec<S>::kLanes;
    if (from.transposed) {
        // A few rows at a time, so that both the reads and the writes run along cache lines.
        for (int64_t start = 0; start < from.inputs; start += 8)
            for_vectors<S>(first, end, [&](auto lanes, int64_t output) {
                W* const panel = to.at(output, 0);
                for (int64_t j = start; j < std::min(start + 8, from.inputs); ++j)
                    store(panel + j * kPanel<W>, lanes.load(from.at(output, j)));
            });
        return;
    }
    for_vectors<S>(first, end, [&](auto present, int64_t output) {
        W* const panel = to.at(output, 0);
        for_vectors<S>(0, from.inputs, [&](auto lanes, int64_t j) {
            std::array<Vec<S>, N> square{};
            for (int i = 0; i < present.count; ++i) square[i] = lanes.load(from.at(output + i, j));
            transpose(square);
            for (int i = 0; i < lanes.count; ++i) store(panel + (j + i) * kPanel<W>, square[i]);
        });
    });
}

inline void pack_bytes(const Block<int8_t>& from, const float* scales,
                       const PackedBlock<int8_t>& to, int64_t first, int64_t end) {
    for (float* list : {to.bias, to.scales, to.totals})
        std::fill(list + first, list + round_up(end, kPanel<int8_t>), 0.f);
    for (int64_t output = first; output < end; ++output) {
        int32_t total = 0;
        for (int64_t j = 0; j < round_up(from.inputs, kInputGroup<int8_t>); ++j) {
            const int8_t weight = j < from.inputs ? *from.at(output, j) : 0;
            *to.at(output, j) = int8_t(weight + kWeightOffset);
            total += weight;
        }
        to.scales[output] = scales[output];
        to.totals[output] = float(total) * scales[output];
    }
}

inline void pack_bytes(const Block<int8_t>& from, const float* scales, const PackedBlock<float>& to,
                       int64_t first, int64_t end) {
    for (int64_t output = first; output < end; ++output)
        for (int64_t j = 0; j < from.inputs; ++j)
            *to.at(output, j) = *from.at(output, j) * scales[output];
}

// Packs the panels from `first` to `end`. Only int8 has `scales`.
template <class W, class P>
void pack_panels(const Block<W>& from, const float* scales, const PackedBlock<P>& to, int64_t first,
                 int64_t end) {
    const int64_t end_output = std::min(end * kPanel<P>, from.outputs);
    if (end_output % kPanel<P>)
        std::fill_n(to.panels + (end - 1) * to.panel_size, to.panel_size, P{});
    if constexpr (std::is_same_v<W, int8_t>) {
        pack_bytes(from, scales, to, first * kPanel<P>, end_output);
    } else {
        pack_floats(from, to, first * kPanel<P>, end_output);
    }
}

}  // namespace matrices
}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
