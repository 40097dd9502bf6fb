// This file packs a dense phase's weights and multiplies by them, one tile of units at a time.
#pragma once

#include "cells/dense.h"
#include "cpu/pair.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;

// A product multiplies rows of `h_in`, which lie `pitch` apart, by columns of packed weights. Rows
// and columns are both `inputs` long.
template <class S>
struct Product {
    const S *weights, *h_in;
    int64_t inputs, pitch;
    // The results are stored as (row, kSumPitch columns, lane).
    S* sums;
    // This column is brought into L2 meanwhile, if there are enough rows to hide the traffic.
    const S* upcoming;
};

// This is the locality argument of __builtin_prefetch that selects L2.
constexpr int kIntoL2 = 2;

// Multiplies kRows rows by kColumns columns, with all the sums in registers.
template <int kRows, int kColumns, int kSumPitch, class S>
TRTRNN_INLINE void multiply_block(const Product<S>& product, int first_column) {
    constexpr int N = Vec<S>::kLanes;
    const int64_t inputs = product.inputs, pitch = product.pitch;
    const S* const weights = product.weights + first_column * inputs * N;
    const S* const h_in = product.h_in;
    // A single row has too few sums to hide the latency of an addition, so its odd inputs get a
    // second set. It also uses each weight only once, so vectors narrower than a cache line would
    // wait for L2 unless they were prefetched kAhead elements early.
    constexpr int kSets = kRows == 1 ? 2 : 1, kAhead = 512 / sizeof(S);
    Vec<S> sums[kSets][kRows][kColumns] = {};
    const auto add = [&](int64_t j, auto& set) __attribute__((always_inline)) {
        Vec<S> row[kColumns];
        TRTRNN_UNROLL
        for (int c = 0; c < kColumns; ++c) {
            row[c] = load(weights + (c * inputs + j) * N);
#ifdef __AVX__
            // This pins the weights in a register. GCC would load them again for each of two or
            // three rows, at half the speed.
            if constexpr (kRows > 1) asm("" : "+v"(row[c].values));
#endif
        }
        TRTRNN_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const Vec<S> input = h_in[r * pitch + j];
            TRTRNN_UNROLL
            for (int c = 0; c < kColumns; ++c) set[r][c] = set[r][c] + input * row[c];
        }
    };
    int64_t j = 0;
    if constexpr (kSets == 2)
        for (; j + 2 <= inputs; j += 2) {
            TRTRNN_UNROLL
            for (int c = 0; c < kColumns; ++c)
                if (kVectorBytes < kLineBytes)
                    __builtin_prefetch(weights + (c * inputs + j) * N + kAhead);
            add(j, sums[0]);
            add(j + 1, sums[1]);
        }
    for (; j < inputs; ++j) {
        if constexpr (kRows > 3) __builtin_prefetch(product.upcoming + j * N, 0, kIntoL2);
        add(j, sums[0]);
    }
    TRTRNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
        TRTRNN_UNROLL
        for (int c = 0; c < kColumns; ++c)
            store(product.sums + (r * kSumPitch + first_column + c) * N,
                  kSets == 1 ? sums[0][r][c] : sums[0][r][c] + sums[kSets - 1][r][c]);
    }
}

// One product takes at most this many rows, so that their sums fit in the registers.
template <int kColumns>
constexpr int kMostRows = kColumns == 3 && kRegisters == 16 ? 4 : 6;

template <int kColumns, int kSumPitch, class S, int kRows = kMostRows<kColumns>>
__attribute__((noinline)) void multiply(int rows, const Product<S>& product) {
    if constexpr (kRows > 1)
        if (rows < kRows) return multiply<kColumns, kSumPitch, S, kRows - 1>(rows, product);
    // The sums, one row of weights and an input must all fit in registers.
    constexpr int kAtOnce = (kRows + 1) * kColumns < kRegisters ? kColumns : kColumns / 2;
    for (int c = 0; c < kColumns; c += kAtOnce)
        multiply_block<kRows, kAtOnce, kSumPitch>(product, c);
}

// A tile is kVectors SIMD vectors of units, with all their gates. The weights of one gate of one
// vector are called a column, and one product takes a block of kBlock columns. Packed weights are
// laid out as (direction, tile, vector, gate, input, lane).
template <class T, int kGates>
struct Tiles {
    using S = State<T>;
    using R = Vec<S>;
    static constexpr int N = R::kLanes, kBlock = kGates == 3 ? 3 : 4;
    // A tile has the fewest pairs of vectors whose columns make whole blocks.
    static constexpr int kVectors = 2 * kGates % kBlock == 0 ? 2 : 4;
    static constexpr int kColumns = kVectors * kGates, kUnits = kVectors * N;
    // A row of sums has room for this many columns. Cells of up to four gates all get 8, so that
    // they share the machine code of `multiply`.
    static constexpr int kSumPitch = std::max(kColumns, 8);
    static_assert(kColumns % kBlock == 0 && DenseWorkspace::kCpuUnits % kUnits == 0);

    Matrix<T> matrix;
    int64_t units;

    int64_t count() const { return divide_up(units, kUnits); }
    // Returns how many of the tile's blocks hold more than padding.
    int blocks(int64_t tile) const {
        return int(divide_up(
            divide_up(std::min<int64_t>(units - tile * kUnits, kUnits), N) * kGates, kBlock));
    }
    int64_t offset(int direction, int64_t tile) const {
        return (direction * count() + tile) * kColumns * matrix.inputs() * N;
    }

    TRTRNN_FLATTEN void pack(int direction, int64_t tile, S* packed) const {
        const int64_t inputs = matrix.inputs(), first = tile * kUnits;
        S* const to = packed + offset(direction, tile);
        if (first + kUnits > units) std::fill_n(to, kColumns * inputs * N, S(0));
        if (matrix.unit_stride == 1) {
            for (int64_t j = 0; j < inputs; ++j)
                for_columns(tile, [&](auto lanes, int c, int64_t unit) {
                    store(to + (c * inputs + j) * N,
                          lanes.load(matrix.at(direction, c % kGates, unit, j)));
                });
            return;
        }
        for_columns(tile, [&](auto present, int c, int64_t unit) {
            for_vectors<S>(0, inputs, [&](auto lanes, int64_t j) {
                std::array<R, N> square{};
                for (int i = 0; i < present.count; ++i)
                    square[i] = lanes.load(matrix.at(direction, c % kGates, unit + i, j));
                transpose(square);
                for (int i = 0; i < lanes.count; ++i)
                    store(to + (c * inputs + j + i) * N, square[i]);
            });
        });
    }

    // Computes one row's sums from the unpacked weights, for calls too short to repay packing.
    __attribute__((noinline)) TRTRNN_FLATTEN void multiply_unpacked(int direction, int64_t tile,
                                                                    const S* h_in, S* sums) const {
        const int64_t inputs = matrix.inputs();
        const auto add = [&](int c, R term) { store(sums + c * N, load(sums + c * N) + term); };
        std::fill_n(sums, kColumns * N, S(0));
        if (matrix.unit_stride == 1) {
            for (int64_t j = 0; j < inputs; ++j)
                for_columns(tile, [&](auto lanes, int c, int64_t unit) {
                    add(c, h_in[j] * lanes.load(matrix.at(direction, c % kGates, unit, j)));
                });
            return;
        }
        for_columns(tile, [&](auto present, int c, int64_t unit) {
            std::array<R, N> square{};
            for (int i = 0; i < present.count; ++i) {
                const T* const row = matrix.at(direction, c % kGates, unit + i, 0);
                R sum = 0;
                for_vectors<S>(0, inputs, [&](auto lanes, int64_t j) {
                    sum = sum + lanes.load(h_in + j) * lanes.load(row + j);
                });
                square[i] = sum;
            }
            transpose(square);
            for (const R& part : square) add(c, part);
        });
    }

    // Calls visit(lanes, first unit) for the tile's pairs of vectors, then for what is left.
    template <class Visit>
    TRTRNN_INLINE void for_units(int64_t tile, Visit visit) const {
        int64_t unit = tile * kUnits;
        const int64_t end = std::min(unit + kUnits, units);
        for (; unit + 2 * N <= end; unit += 2 * N) visit(PairLanes<S>{}, unit);
        for (; unit < end; unit += N) visit(Lanes<S, false>{int(end - unit)}, unit);
    }

private:
    template <class Visit>
    TRTRNN_INLINE void for_columns(int64_t tile, Visit visit) const {
        const int64_t first = tile * kUnits;
        for_vectors<S>(first, std::min(first + kUnits, units), [&](auto lanes, int64_t unit) {
            const int vector = int((unit - first) / N);
            for (int k = 0; k < kGates; ++k) visit(lanes, vector * kGates + k, unit);
        });
    }
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
