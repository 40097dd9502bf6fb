// This file divides a dense phase's units into tiles, and packs the weights of each.
#pragma once

#include "cells/dense.h"
#include "cpu/product.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// A tile is kPairs pairs of SIMD vectors of units, with all their gates. The weights of one gate of
// one pair are a panel, and they are packed as (direction, tile, pair, gate) in their own type.
template <class T, int kGates>
struct Tiles {
    using S = State<T>;
    using R = Vec<S>;
    // With few gates a tile has two pairs, so that a single row has more sums to work on.
    static constexpr int N = R::kLanes, kPairs = kGates < 3 ? 2 : 1;
    static constexpr int kPanels = kPairs * kGates, kUnits = kPairs * 2 * N;
    static_assert(DenseWorkspace::kCpuUnits % kUnits == 0);

    Matrix<T> matrix;
    int64_t units;

    int64_t count() const { return divide_up(units, kUnits); }
    // Returns how many of the tile's panels hold more than padding.
    int64_t panels(int64_t tile) const {
        return divide_up(std::min<int64_t>(units - tile * kUnits, kUnits), 2 * N) * kGates;
    }
    int64_t offset(int direction, int64_t tile) const {
        return (direction * count() + tile) * kPanels * matrix.inputs() * 2 * N;
    }
    // Returns the place of a unit's gate among the sums of its tile.
    static constexpr int column(int64_t unit, int gate) {
        return int(unit % kUnits / (2 * N) * kGates + gate) * 2 * N + int(unit % (2 * N));
    }

    TRTRNN_FLATTEN void pack(int direction, int64_t tile, T* packed) const {
        const int64_t inputs = matrix.inputs(), first = tile * kUnits;
        T* const start = packed + offset(direction, tile);
        const auto to = [&](int64_t unit, int gate, int64_t j) {
            const int c = column(unit, gate);
            return start + (c / (2 * N) * inputs + j) * 2 * N + c % (2 * N);
        };
        if (first + kUnits > units) std::fill_n(start, kPanels * inputs * 2 * N, T{});
        if (matrix.unit_stride == 1) {
            for (int64_t j = 0; j < inputs; ++j)
                for_columns(tile, [&](auto lanes, int gate, int64_t unit) {
                    store(to(unit, gate, j), lanes.load(matrix.at(direction, gate, unit, j)));
                });
            return;
        }
        for_columns(tile, [&](auto present, int gate, int64_t unit) {
            for_vectors<S>(0, inputs, [&](auto lanes, int64_t j) {
                std::array<R, N> square{};
                for (int i = 0; i < present.count; ++i)
                    square[i] = lanes.load(matrix.at(direction, gate, unit + i, j));
                transpose(square);
                for (int i = 0; i < lanes.count; ++i) store(to(unit, gate, j + i), square[i]);
            });
        });
    }

    // Computes one row's sums from the unpacked weights, for calls too short to repay packing.
    __attribute__((noinline)) TRTRNN_FLATTEN void multiply_unpacked(int direction, int64_t tile,
                                                                    const S* h_in, S* sums) const {
        const int64_t inputs = matrix.inputs();
        const auto add = [&](int c, R term) { store(sums + c, load(sums + c) + term); };
        std::fill_n(sums, kPanels * 2 * N, S(0));
        if (matrix.unit_stride == 1) {
            for (int64_t j = 0; j < inputs; ++j)
                for_columns(tile, [&](auto lanes, int gate, int64_t unit) {
                    add(column(unit, gate),
                        h_in[j] * lanes.load(matrix.at(direction, gate, unit, j)));
                });
            return;
        }
        for_columns(tile, [&](auto present, int gate, int64_t unit) {
            std::array<R, N> square{};
            for (int i = 0; i < present.count; ++i) {
                const T* const row = matrix.at(direction, gate, unit + i, 0);
                R sum = 0;
                for_vectors<S>(0, inputs, [&](auto lanes, int64_t j) {
                    sum = sum + lanes.load(h_in + j) * lanes.load(row + j);
                });
                square[i] = sum;
            }
            transpose(square);
            for (const R& part : square) add(column(unit, gate), part);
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
            for (int gate = 0; gate < kGates; ++gate) visit(lanes, gate, unit);
        });
    }
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
