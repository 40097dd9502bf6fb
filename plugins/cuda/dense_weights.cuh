// A dense phase's weights as the GPU schedules read them, and their product on tensor cores.
#pragma once

#include "cells/dense.h"
#include "cells/dense_workspace.h"
#include "cuda/device.cuh"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

constexpr int kPackThreads = 256;
constexpr int kMmaRows = 8;  // of the batch

constexpr int64_t padded_units(int64_t units) { return round_up(units, DenseWorkspace::kGpuUnits); }

// Units and each plane of the inputs are padded with zeros. For each direction and sum, the matrix
// is (unit, input), or (input, unit) if `units_fastest`.
template <class T>
struct Packed {
    T* data;
    int64_t units, inputs;
    int sums;

    constexpr int64_t offset(int direction, int sum) const {
        return (direction * sums + sum) * units * inputs;
    }
};

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack(const Matrix<T> matrix, int64_t units, const Packed<T> to, bool units_fastest) {
    const int64_t i = int64_t(blockIdx.x) * kPackThreads + threadIdx.x;
    if (i >= to.units * to.inputs) return;
    const int direction = blockIdx.y / to.sums, sum = blockIdx.y % to.sums;
    const int64_t unit = units_fastest ? i % to.units : i / to.inputs;
    const int64_t input = units_fastest ? i / to.units : i % to.inputs;
    const int64_t plane = input / padded_units(matrix.senders),
                  sender = input % padded_units(matrix.senders);
    const bool exists = unit < units && sender < matrix.senders;
    to.data[to.offset(direction, sum) + i] =
        exists ? *matrix.at(direction, sum, unit, plane * matrix.senders + sender) : T{};
}

template <class P, class T = typename P::Element>
Packed<T> enqueue_pack(const P& phase, const Call& call, T* to, bool units_fastest) {
    const Packed<T> packed{to, padded_units(phase.hidden),
                           phase.matrix.planes * padded_units(phase.matrix.senders), P::kSums};
    const Grid grid{divide_up(packed.units * packed.inputs, kPackThreads),
                    phase.directions * P::kSums};
    enqueue(pack<T>, grid, kPackThreads, call, phase.matrix, phase.hidden, packed, units_fastest);
    return packed;
}

// A warp's weights, held in registers for the whole sequence: kGroups groups of 8 units, over
// kSlices slices of the inputs. A sum ignores the order of its terms, so a lane takes 16 adjacent
// bytes of both operands, and no shuffling into the instruction's own order is needed.
template <class T, int kSums, int kGroups, int kSlices>
struct Fragments {
    static constexpr int kPerLane = 16 / sizeof(T), kPerSlice = 4 * kPerLane;
    // A band is one sum of one group. An instruction takes two.
    static constexpr int kBands = kGroups * kSums;

    uint4 weights[kBands][kSlices] = {};

    // column(slice) is where this lane's inputs start.
    template <class Column>
    TRTRNN_INLINE Fragments(const Packed<T>& packed, int direction, int64_t first_unit,
                            Column column) {
        TRTRNN_UNROLL
        for (int i = 0; i < kBands * kSlices; ++i) {
            const int band = i / kSlices, slice = i % kSlices;
            const int64_t unit = first_unit + band / kSums * 8 + threadIdx.x % kWarp / 4;
            if (column(slice) < packed.inputs)
                weights[band][slice] = *reinterpret_cast<const uint4*>(
                    packed.data + packed.offset(direction, band % kSums) + unit * packed.inputs +
                    column(slice));
        }
    }

    // `heard(slice)` is this lane's inputs, of row lane / 4. Calls take(group, sum, n, value) with
    // the results for unit lane / 4 of each group, and row lane % 4 * 2 + n.
    template <class Heard, class Take>
    TRTRNN_INLINE void multiply(Heard heard, Take take) const {
        TRTRNN_UNROLL
        for (int band = 0; band + 1 < kBands; band += 2) {
            float sums[2][4] = {};
            TRTRNN_UNROLL
            for (int slice = 0; slice < kSlices; ++slice) {
                const uint4 top = weights[band][slice], bottom = weights[band + 1][slice],
                            in = heard(slice);
                accumulate(sums[0], {top.x, bottom.x, top.y, bottom.y}, {in.x, in.y});
                accumulate(sums[1], {top.z, bottom.z, top.w, bottom.w}, {in.z, in.w});
            }
            TRTRNN_UNROLL
            for (int i = 0; i < 4; ++i) {
                const int b = band + i / 2;
                take(b / kSums, b % kSums, i % 2, sums[0][i] + sums[1][i]);
            }
        }
        if constexpr (kBands % 2) multiply_last(heard, take);
    }

private:
    // A band without a partner. Zeros in the partner's place would double its registers, so its
    // second half goes there, and each instruction gives one half that counts.
    template <class Heard, class Take>
    TRTRNN_INLINE void multiply_last(Heard heard, Take take) const {
        float top[4] = {}, bottom[4] = {};
        TRTRNN_UNROLL
        for (int slice = 0; slice < kSlices; ++slice) {
            const uint4 both = weights[kBands - 1][slice], in = heard(slice);
            accumulate(top, {both.x, both.z, both.y, both.w}, {in.x, in.y});
            accumulate(bottom, {both.x, both.z, both.y, both.w}, {in.z, in.w});
        }
        TRTRNN_UNROLL
        for (int n = 0; n < 2; ++n) take(kGroups - 1, kSums - 1, n, top[n] + bottom[2 + n]);
    }

    // float32 takes three TF32 products, which restores its accuracy.
    static TRTRNN_INLINE void accumulate(float (&sums)[4], uint4 a, uint2 b) {
        if constexpr (sizeof(T) == 4) {
            mma<T>(sums, {tf32_rest(a.x), tf32_rest(a.y), tf32_rest(a.z), tf32_rest(a.w)}, b);
            mma<T>(sums, a, {tf32_rest(b.x), tf32_rest(b.y)});
        }
        mma<T>(sums, a, b);
    }
};

}  // namespace trtrnn::cuda
