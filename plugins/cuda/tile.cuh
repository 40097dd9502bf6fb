// These are the GPU schedules of Tile and of its backward pass. A thread moves N neighbouring
// elements of a row.
#pragma once

#include "cells/tile.h"
#include "cuda/device.cuh"
#include "cuda/lanes.cuh"

namespace trtrnn::cuda {

constexpr int kTileThreads = 256;

template <int N>
TRTRNN_INLINE int64_t tile_element() {
    return (int64_t(blockIdx.x) * kTileThreads + threadIdx.x) * N;
}

template <class T, int N>
__global__ void __launch_bounds__(kTileThreads)
    tile_copy(const __grid_constant__ TileForward<T> tile) {
    const int64_t at = tile_element<N>();
    if (at >= tile.rows * tile.copies * tile.run) return;
    const int64_t piece = at / tile.run, within = at - piece * tile.run;
    const T* from = tile.x + tile.row_of(piece / tile.repeats) * tile.run + within;
    *reinterpret_cast<Raw<T, N>*>(tile.y + at) = *reinterpret_cast<const Raw<T, N>*>(from);
}

// The bound of 3 blocks for each multiprocessor keeps ptxas from spilling registers to fit a
// fourth.
template <class In, class Out, int N>
__global__ void __launch_bounds__(kTileThreads, 3)
    tile_sum(const __grid_constant__ TileSum<In, Out> tile) {
    using L = Lanes<State<In>, N>;
    using R = typename L::Real;
    const int64_t at = tile_element<N>(), line = at / tile.run, part = line / tile.rows;
    if (part >= tile.parts) return;
    R sum = 0;
    const auto add = [&](int64_t offset, int64_t count) {
        const In* from = tile.tiled + offset + (at - line * tile.run);
        // Each thread keeps four loads in flight.
        for (; count >= 4; count -= 4, from += 4 * tile.run)
            sum = sum + ((R(L{}.load(from)) + R(L{}.load(from + tile.run))) +
                         (R(L{}.load(from + 2 * tile.run)) + R(L{}.load(from + 3 * tile.run))));
        for (; count > 0; --count, from += tile.run) sum = sum + R(L{}.load(from));
    };
    tile.for_copies(line - part * tile.rows, share(tile.copies, tile.parts, part),
                    share(tile.copies, tile.parts, part + 1), add);
    L{}.store(tile.sums + at, sum);
}

template <class T>
void run(const TileForward<T>& tile, const Call& call) {
    if (call.only_asks("tile")) return;
    constexpr int N = 16 / sizeof(T);
    const bool packed = tile.run % N == 0 && call.is_aligned_to(16);
    const Grid grid{divide_up(tile.rows * tile.copies * tile.run, kTileThreads * (packed ? N : 1))};
    enqueue(packed ? tile_copy<T, N> : tile_copy<T, 1>, grid, kTileThreads, call, tile);
}

template <class T>
void run(const TileBackward<T>& backward, const Call& call) {
    if (call.only_asks("tile")) return;
    backward.for_passes(call, [&]<class In, class Out>(const TileSum<In, Out>& tile) {
        constexpr int N = 16 / sizeof(State<T>);
        const bool packed = tile.run % N == 0 && call.is_aligned_to(16);
        const Grid grid{
            divide_up(tile.parts * tile.rows * tile.run, kTileThreads * (packed ? N : 1))};
        enqueue(packed ? tile_sum<In, Out, N> : tile_sum<In, Out, 1>, grid, kTileThreads, call,
                tile);
    });
}

}  // namespace trtrnn::cuda
