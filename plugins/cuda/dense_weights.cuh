// The GPU schedules read a dense phase's weights through this file, either in place or from a
// packed copy.
#pragma once

#include <utility>

#include "cells/unit_state.h"
#include "cuda/device.cuh"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

constexpr int kPackThreads = 256;

// A lane loads 16 bytes of a row at a time. The four lanes that share a row load 64 bytes together,
// which is called a slice.
template <class T>
constexpr int kPerLane = 16 / sizeof(T);
template <class T>
constexpr int kPerSlice = 4 * kPerLane<T>;

constexpr int64_t padded_units(int64_t units) { return round_up(units, DenseWorkspace::kGpuUnits); }

// Loads 16 bytes from element `first` of a row, or returns zeros past its end. The row's address
// and size must be multiples of 16 bytes.
template <class T>
TRTRNN_INLINE uint4 load_or_zero(const T* row, int first, int length) {
    return first < length ? *reinterpret_cast<const uint4*>(row + first) : uint4{};
}

// This views a row-major matrix of units by inputs for each direction and gate.
template <class T, bool kBackward>
struct Weights {
    const T* data;
    int64_t direction_stride, gate_stride;
    int units, inputs;
    // This tells whether every row starts at a multiple of 16 bytes. If not, it starts at one of 4.
    bool aligned;

    // Returns the length of the vector that the weights multiply, which is padded with zeros.
    constexpr int padded_inputs() const { return int(padded_units(inputs)); }

    // Returns a unit's row. A unit past the end gets the last row, so that loads need no test, and
    // its products go unused.
    TRTRNN_INLINE const T* row(int direction, int gate, int unit) const {
        return data + direction * direction_stride + gate * gate_stride +
               int64_t(unit < units ? unit : units - 1) * inputs;
    }

    // Calls work(load), where load(row, first) returns a lane's 16 bytes from element `first` on,
    // with zeros past the row's end. That way a whole loop shares one test of the alignment.
    template <class Work>
    TRTRNN_INLINE void with_loader(Work work) const {
        if constexpr (!kBackward)
            if (!aligned)
                return work([&](const T* row, int first) {
                    const auto word = [&](int i) {
                        const int input = first + i * kPerLane<T> / 4;
                        return input < inputs ? reinterpret_cast<const uint32_t*>(row + first)[i]
                                              : 0;
                    };
                    return uint4{word(0), word(1), word(2), word(3)};
                });
        work([&](const T* row, int first) { return load_or_zero(row, first, inputs); });
    }
};

template <class P>
using WeightsOf = Weights<typename P::Element, P::kBackward>;

// Copies the weights into row-major matrices, and pads each plane of their inputs with zeros. The
// grid is (blocks of a matrix's elements, matrices).
template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack(const Matrix<T> matrix, int64_t units, int gates, T* to) {
    const int64_t plane_size = padded_units(matrix.plane_size), inputs = matrix.planes * plane_size;
    const int64_t i = int64_t(blockIdx.x) * kPackThreads + threadIdx.x;
    if (i >= units * inputs) return;
    const int64_t plane = i % inputs / plane_size, input = i % plane_size;
    const T* const from = matrix.at(blockIdx.y / gates, blockIdx.y % gates, i / inputs,
                                    plane * matrix.plane_size + input);
    to[blockIdx.y * units * inputs + i] = input < matrix.plane_size ? *from : T{};
}

// Packs the weights at `packed_weights`, and advances that pointer past them.
template <class P, class T>
WeightsOf<P> enqueue_pack(const P& phase, const Call& call, T*& packed_weights) {
    const int64_t inputs = phase.matrix.planes * padded_units(phase.matrix.plane_size);
    const int64_t size = phase.hidden * inputs, matrices = phase.directions * P::kGates;
    enqueue(pack<T>, {divide_up(size, kPackThreads), matrices}, kPackThreads, call, phase.matrix,
            phase.hidden, P::kGates, packed_weights);
    const T* const packed = std::exchange(packed_weights, packed_weights + matrices * size);
    return {packed, P::kGates * size, size, int(phase.hidden), int(inputs), true};
}

// Misaligned rows are read 4 bytes at a time. From this many passes over the weights, an aligned
// copy is faster.
constexpr int64_t kPackFromReads = 4;

// Returns the weights for a schedule that passes over them `reads` times. A forward pass reads the
// caller's weights in place where it can, so a single frame costs no copy, and no host has a copy
// to keep up to date. It cannot if a row is an odd number of 16-bit values. A backward pass always
// packs, because it needs the transpose.
template <class P, class T>
WeightsOf<P> weights_for(const P& phase, const Call& call, int64_t reads, T*& packed_weights) {
    const Matrix<T>& matrix = phase.matrix;
    const uintptr_t starts = uintptr_t(matrix.data) | matrix.plane_size * sizeof(T);
    const bool aligned = starts % 16 == 0;
    if (P::kBackward || starts % 4 != 0 || (!aligned && reads >= kPackFromReads))
        return enqueue_pack(phase, call, packed_weights);
    return {matrix.data,       matrix.direction_stride, matrix.gate_stride,
            int(phase.hidden), int(matrix.plane_size),  aligned};
}

}  // namespace trtrnn::cuda
