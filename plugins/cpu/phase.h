// This file runs one thread's share of one dense phase, for one iteration. For each tile of units
// it computes the product and then, while the sums are still in L1, the update.
#pragma once

#include "cells/unit_state.h"
#include "cpu/prefetcher.h"
#include "cpu/tiles.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <class P>
using TilesOf = Tiles<typename P::Element, P::kGates>;

template <class P>
TilesOf<P> tiles_of(const P& phase) {
    return {phase.matrix, phase.hidden};
}

// A task covers a range of batch rows, and one of `parts` equal shares of the tiles.
template <class T>
struct PhaseTask {
    using S = State<T>;

    int64_t iteration;
    int direction;
    int64_t first_row, end_row;
    int part, parts;
    // `packed` is null if the weights were not packed. The exchange buffers h_in and h_out are
    // (batch, pitch).
    const T* packed;
    const S* h_in;
    S* h_out;
    int64_t pitch;
};

// A chunk is as many batch rows of one tile as the registers can hold the sums of.
template <class P, class T>
struct Chunk {
    using S = State<T>;
    using Tiling = TilesOf<P>;
    static constexpr int N = Tiling::N, kUnits = Tiling::kUnits;
    static constexpr int kRowOfSums = Tiling::kPanels * 2 * N;

    const P& phase;
    const PhaseTask<T>& task;
    int64_t tile, first_row;
    int rows;
    S* sums;

    // Prefetches what `step` will read and write, so that it arrives during the product.
    void prefetch_sequences() const {
        if (phase.is_extra(task.iteration)) return;
        const int64_t t = phase.time_of(task.iteration, task.direction);
        for (int r = 0; r < rows; ++r)
            for (int i = 0; i < kUnits; i += 2 * N) {
                const auto position = phase.locate(coord(r, tile * kUnits + i), t);
                phase.fetch(Prefetcher<S, 2>{}, position);
                phase.store(Prefetcher<S, 2>{}, position, typename P::template Result<Vec<S>>{});
            }
    }

    // Computes the sums. Meanwhile it brings some columns of `next_tile` into L2; `index` numbers
    // this chunk within its tile, so that each chunk brings different ones.
    void multiply(int64_t index, int64_t next_tile) const {
        const Tiling tiles = tiles_of(phase);
        const int64_t inputs = phase.matrix.inputs();
        const S* const h_in = task.h_in + first_row * task.pitch;
        if (!phase.multiplies(task.iteration)) {
            std::fill_n(sums, rows * kRowOfSums, S(0));
        } else if (!task.packed) {
            for (int r = 0; r < rows; ++r)
                tiles.multiply_unpacked(task.direction, tile, h_in + r * task.pitch,
                                        sums + r * kRowOfSums);
        } else {
            // A chunk prefetches a cache line for each input, in each of its passes over them.
            const int64_t size = tiles.offset(0, 1);
            const int64_t fetched = index * size / (kVectorBytes == 64 ? 4 : 1);
            cpu::multiply(Product<T>{
                .weights = task.packed + tiles.offset(task.direction, tile),
                .panels = tiles.panels(tile),
                .inputs = inputs,
                .rows = h_in,
                .row_count = rows,
                .pitch = task.pitch,
                .sums = sums,
                .sum_pitch = kRowOfSums,
                .backwards = task.iteration % 2 == 1,
                .upcoming =
                    task.packed + tiles.offset(task.direction, next_tile) + fetched % size});
        }
    }

    void step() const {
        for (int r = 0; r < rows; ++r)
            tiles_of(phase).for_units(tile, [&]<class L>(L lanes, int64_t unit) {
                const Coord at = coord(r, unit);
                Values<typename L::Real, P::kGates> products;
                for (int k = 0; k < P::kGates; ++k)
                    products[k] = load_whole<typename L::Real>(sums + r * kRowOfSums +
                                                               Tiling::column(unit, k));
                UnitState<P, L> state;
                const auto position = state.load(phase, lanes, at, task.iteration);
                const auto exchanged = state.step(phase, products);
                state.store(phase, lanes, position, task.iteration);
                for (int k = 0; k < P::kExchanged; ++k)
                    lanes.store(task.h_out + at.row * task.pitch + k * phase.hidden + unit,
                                exchanged[k]);
            });
    }

    Coord coord(int r, int64_t unit) const {
        return {first_row + r, task.direction * phase.hidden + unit, task.direction};
    }
};

template <class P, class T>
__attribute__((noinline)) TRTRNN_FLATTEN void run_phase(const P& phase, const PhaseTask<T> task) {
    const int64_t tiles = tiles_of(phase).count(), all_rows = task.end_row - task.first_row;
    const int64_t first = share(tiles, task.parts, task.part),
                  end = share(tiles, task.parts, task.part + 1);
    const int64_t chunks = divide_up(all_rows, kBlockRows);
    // The order of the tiles alternates, so an iteration starts with the weights that the one
    // before left in the cache.
    const auto tile = [&](int64_t i) { return task.iteration % 2 ? first + end - 1 - i : i; };

    // Other cores wrote h_in. Without a prefetch its cache lines would arrive one at a time.
    if (task.parts > 1)
        for (int64_t r = 0; r < divide_up(all_rows, chunks); ++r)
            prefetch(task.h_in + (task.first_row + r) * task.pitch, phase.matrix.inputs());

    alignas(kLineBytes) State<T> sums[kBlockRows * Chunk<P, T>::kRowOfSums];
    for (int64_t i = first; i < end; ++i)
        for (int64_t index = 0, row = task.first_row; index < chunks; ++index) {
            const int rows = int(divide_up(task.end_row - row, chunks - index));
            const Chunk<P, T> chunk{phase, task, tile(i), row, rows, sums};
            chunk.prefetch_sequences();
            chunk.multiply(index, tile(std::min(i + 1, end - 1)));
            chunk.step();
            row += rows;
        }
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
