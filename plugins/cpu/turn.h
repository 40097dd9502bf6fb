// One thread's part in one turn of a dense phase: for each tile, its product and then its step.
#pragma once

#include <concepts>

#include "cpu/prefetcher.h"
#include "cpu/product.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <class P>
using TilesOf = Tiles<typename P::Element, P::kSums>;

template <class P>
TilesOf<P> tiles_of(const P& phase) {
    return {phase.matrix, phase.hidden};
}

template <class S>
struct Turn {
    int64_t round;
    int direction;
    int64_t first_row, end_row;
    int part, parts;
    const S *packed, *heard;  // messages are (batch, pitch)
    S* said;
    int64_t pitch;
};

// As many rows of one tile as the registers hold sums for.
template <class P, class S>
struct Chunk {
    using Tiling = TilesOf<P>;
    static constexpr int N = Tiling::N, kUnits = Tiling::kUnits, kBlock = Tiling::kBlock;
    static constexpr int kRows = kMostRows<kBlock>, kRowOfSums = kMostColumns * N;

    const P& phase;
    const Turn<S>& turn;
    int64_t tile, first_row;
    int rows;
    S* sums;

    // What `step` will read and write, so that it arrives during the product.
    void prefetch_sequences() const {
        if (phase.is_extra(turn.round)) return;
        const int64_t t = phase.time_of(turn.round, turn.direction);
        for (int r = 0; r < rows; ++r)
            for (int i = 0; i < kUnits; i += 2 * N) {
                const auto position = phase.locate(site(r, tile * kUnits + i), t);
                phase.fetch(Prefetcher<S, 2>{}, position);
                phase.emit(Prefetcher<S, 2>{}, position, typename P::template Result<Vec<S>>{});
            }
    }

    // Each chunk of a tile, by its `index`, also brings some columns of `next_tile` into L2.
    void multiply(int64_t index, int64_t next_tile) const {
        const Tiling tiles = tiles_of(phase);
        const int64_t inputs = phase.matrix.inputs();
        const S* const heard = turn.heard + first_row * turn.pitch;
        if (!phase.multiplies(turn.round)) {
            std::fill_n(sums, rows * kRowOfSums, S(0));
        } else if (!turn.packed) {
            for (int r = 0; r < rows; ++r)
                tiles.multiply_unpacked(turn.direction, tile, heard + r * turn.pitch,
                                        sums + r * kRowOfSums);
        } else {
            const auto column = [&](int64_t of, int64_t c) {
                return turn.packed + tiles.offset(turn.direction, of) + c * inputs * N;
            };
            for (int i = 0, blocks = tiles.blocks(tile); i < blocks; ++i) {
                const int c = (turn.round % 2 ? blocks - 1 - i : i) * kBlock;
                const S* const upcoming =
                    column(next_tile, (index * blocks + i) % Tiling::kColumns);
                cpu::multiply<kBlock>(rows, Product<S>{column(tile, c), heard, inputs, turn.pitch,
                                                       sums + c * N, upcoming});
            }
        }
    }

    void step() const {
        for (int r = 0; r < rows; ++r)
            tiles_of(phase).for_units(tile, [&]<class L>(L lanes, int64_t unit) {
                const Site at = site(r, unit);
                Values<typename L::Real, P::kSums> own;
                for (int k = 0; k < P::kSums; ++k) {
                    const S* const sum = sums + r * kRowOfSums + unit % kUnits * P::kSums + k * N;
                    if constexpr (std::same_as<L, PairLanes<S>>) {
                        own[k] = {load(sum), load(sum + P::kSums * N)};
                    } else {
                        own[k] = load(sum);
                    }
                }
                UnitState<P, L> state;
                const auto position = state.load(phase, lanes, at, turn.round);
                const auto sent = state.step(phase, own);
                state.store(phase, lanes, position, turn.round);
                for (int k = 0; k < P::kSent; ++k)
                    lanes.store(turn.said + at.row * turn.pitch + k * phase.hidden + unit, sent[k]);
            });
    }

    Site site(int r, int64_t unit) const {
        return {first_row + r, turn.direction * phase.hidden + unit, turn.direction};
    }
};

template <class P, class S>
TRTRNN_FLATTEN void take_turn(const P& phase, const Turn<S> turn) {
    const int64_t tiles = tiles_of(phase).count(), all_rows = turn.end_row - turn.first_row;
    const int64_t first = share(tiles, turn.parts, turn.part),
                  end = share(tiles, turn.parts, turn.part + 1);
    const int64_t chunks = divide_up(all_rows, Chunk<P, S>::kRows);
    // Back and forth: a turn starts on the weights that the last one left in the cache.
    const auto tile = [&](int64_t i) { return turn.round % 2 ? first + end - 1 - i : i; };

    // Other cores wrote this message. Its lines would otherwise arrive one after the other.
    if (turn.parts > 1)
        for (int64_t r = 0; r < divide_up(all_rows, chunks); ++r)
            prefetch(turn.heard + (turn.first_row + r) * turn.pitch, phase.matrix.inputs());

    alignas(kLineBytes) S sums[Chunk<P, S>::kRows * Chunk<P, S>::kRowOfSums];
    for (int64_t i = first; i < end; ++i)
        for (int64_t index = 0, row = turn.first_row; index < chunks; ++index) {
            const int rows = int(divide_up(turn.end_row - row, chunks - index));
            const Chunk<P, S> chunk{phase, turn, tile(i), row, rows, sums};
            chunk.prefetch_sequences();
            chunk.multiply(index, tile(std::min(i + 1, end - 1)));
            chunk.step();
            row += rows;
        }
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
