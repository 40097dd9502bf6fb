// A dense phase's weights as the GPU schedules read them: in place, or from a packed copy.
#pragma once

#include <utility>

#include "cells/dense.h"
#include "cells/dense_workspace.h"
#include "cuda/device.cuh"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

constexpr int kPackThreads = 256;

// A lane loads 16 bytes of a row at a time, and the four lanes that share the row load a slice.
template <class T>
constexpr int kPerLane = 16 / sizeof(T);
template <class T>
constexpr int kPerSlice = 4 * kPerLane<T>;

constexpr int64_t padded_units(int64_t units) { return round_up(units, DenseWorkspace::kGpuUnits); }

// The 16 bytes from element `first` of an aligned row, whose length is a whole number of those.
template <class T>
TRTRNN_INLINE uint4 load_or_zero(const T* row, int first, int length) {
    return first < length ? *reinterpret_cast<const uint4*>(row + first) : uint4{};
}

// For each direction and sum, a row-major matrix of units by inputs.
template <class P>
struct Weights {
    using T = typename P::Element;

    const T* data;
    int64_t direction_stride, sum_stride;
    int units, inputs;
    bool aligned;  // whether every row starts at a multiple of 16 bytes, and not just of 4

    // The length of the message that they multiply, which is padded with zeros.
    constexpr int message_length() const { return int(padded_units(inputs)); }

    // A unit past the last gets that one's row, so that loads need no test. Its sums go unused.
    TRTRNN_INLINE const T* row(int direction, int sum, int unit) const {
        return data + direction * direction_stride + sum * sum_stride +
               int64_t(unit < units ? unit : units - 1) * inputs;
    }

    // Calls work(load), where load(row, first) gives a lane's inputs from `first` on, and zeros
    // past the row's end. So a whole loop shares one test of the alignment.
    template <class Work>
    TRTRNN_INLINE void with_loader(Work work) const {
        if constexpr (!P::kBackward)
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

// Pads each plane of the inputs with zeros. The grid is (elements of a matrix, matrices).
template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack(const Matrix<T> matrix, int64_t units, int sums, T* to) {
    const int64_t plane_size = padded_units(matrix.senders), inputs = matrix.planes * plane_size;
    const int64_t i = int64_t(blockIdx.x) * kPackThreads + threadIdx.x;
    if (i >= units * inputs) return;
    const int64_t plane = i % inputs / plane_size, sender = i % plane_size;
    const T* const from = matrix.at(blockIdx.y / sums, blockIdx.y % sums, i / inputs,
                                    plane * matrix.senders + sender);
    to[blockIdx.y * units * inputs + i] = sender < matrix.senders ? *from : T{};
}

// Copies the weights to `room`, and moves that past them.
template <class P, class T>
Weights<P> enqueue_pack(const P& phase, const Call& call, T*& room) {
    const int64_t inputs = phase.matrix.planes * padded_units(phase.matrix.senders);
    const int64_t size = phase.hidden * inputs, matrices = phase.directions * P::kSums;
    enqueue(pack<T>, {divide_up(size, kPackThreads), matrices}, kPackThreads, call, phase.matrix,
            phase.hidden, P::kSums, room);
    const T* const packed = std::exchange(room, room + matrices * size);
    return {packed, P::kSums * size, size, int(phase.hidden), int(inputs), true};
}

// Rows that are not aligned are read 4 bytes at a time. A schedule that reads them this often
// is better off with an aligned copy.
constexpr int64_t kPackFromReads = 4;

// A forward pass reads the caller's weights in place, so a frame costs no copy of them, and no host
// has one to keep up to date. That leaves out rows of an odd number of 16-bit values. A backward
// pass needs the weights transposed.
template <class P, class T>
Weights<P> weights_for(const P& phase, const Call& call, int64_t reads, T*& room) {
    const Matrix<T>& matrix = phase.matrix;
    const uintptr_t starts = uintptr_t(matrix.data) | matrix.senders * sizeof(T);
    const bool aligned = starts % 16 == 0;
    if (P::kBackward || starts % 4 != 0 || (!aligned && reads >= kPackFromReads))
        return enqueue_pack(phase, call, room);
    return {matrix.data,       matrix.direction_stride, matrix.sum_stride,
            int(phase.hidden), int(matrix.senders),     aligned};
}

}  // namespace trtrnn::cuda
