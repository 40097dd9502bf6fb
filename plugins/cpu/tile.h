// These are the CPU schedules of Tile and of its backward pass.
#pragma once

#include "cells/tile.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Waking a thread pays off from this many elements.
constexpr int64_t kTileGrain = 32 << 10;
// At most this much is copied or summed as one piece. It fits in L1, yet is long enough to stream.
constexpr int64_t kTileStripBytes = 8 << 10;

// Calls task(begin, end) for even shares of `count` items that come to `elements` in all.
template <class Task>
void for_shares(const Call& call, int64_t count, int64_t elements, Task task) {
    const int64_t threads = std::min(useful_threads(call.executor, elements, kTileGrain), count);
    parallel_for(call.executor, threads, threads,
                 [&](int64_t i) { task(share(count, threads, i), share(count, threads, i + 1)); });
}

template <class T>
void run(const TileForward<T>& tile, const Call& call) {
    const int64_t pieces = tile.rows * tile.copies, run = tile.run;
    if (pieces * run == 0) return;
    const int64_t most = std::max<int64_t>(kTileStripBytes / (run * sizeof(T)), 1);
    for_shares(call, pieces, pieces * run, [&](int64_t begin, int64_t end) {
        while (begin < end) {
            const int64_t count = std::min(tile.repeats - begin % tile.repeats, end - begin);
            T* const to = tile.y + begin * run;
            std::memcpy(to, tile.x + tile.row_of(begin / tile.repeats) * run, run * sizeof(T));
            // Each call copies all the copies made so far, which keeps the calls few when rows are
            // short.
            for (int64_t done = 1, more; done < count; done += more) {
                more = std::min({done, count - done, most});
                std::memcpy(to + done * run, to, more * run * sizeof(T));
            }
            begin += count;
        }
    });
}

// Adds from[i + k * stride] to sums[i], for each i < length and k < kCount.
template <int kCount, class S, class In>
TRTRNN_INLINE void add_pieces(S* sums, const In* from, int64_t length, int64_t stride) {
    // The prefetch reaches the next pieces, or at least the next page, since the hardware
    // prefetcher stops at each page's end.
    const int64_t ahead = std::max<int64_t>(kCount * stride, 4096 / sizeof(In));
    const auto add = [&](auto lanes, int64_t i) {
        Vec<S> sum = lanes.load(from + i);
        TRTRNN_UNROLL
        for (int k = 1; k < kCount; ++k) sum = sum + lanes.load(from + i + k * stride);
        TRTRNN_UNROLL
        for (int k = 0; k < kCount; ++k) __builtin_prefetch(from + i + k * stride + ahead);
        store(sums + i, load(sums + i) + sum);
    };
    for_vectors<S>(0, length, add);
}

// This runs one pass of the backward sum, in strips that fit in L1.
template <class In, class Out>
struct Strips {
    using S = State<In>;
    static constexpr int64_t N = Vec<S>::kLanes, kSize = kTileStripBytes / sizeof(S);

    const TileSum<In, Out>& tile;
    // Short rows would waste lanes, so N neighbouring copies are summed as one and folded last.
    const int64_t group = tile.run < 4 * N && tile.run % N != 0 ? N : 1;
    const int64_t pitch = divide_up(group * std::min(tile.run, kSize), N) * N;

    // Sums one part's copies of `rows` adjacent rows, over `length` elements from `first` on.
    TRTRNN_FLATTEN void sum(int64_t part, int64_t row, int64_t rows, int64_t first,
                            int64_t length) const {
        S sums[kSize];
        std::fill_n(sums, rows * pitch, S(0));
        const int64_t stride = group * tile.run, block = tile.repeats * tile.run;
        const int64_t begin = share(tile.copies, tile.parts, part);
        const int64_t end = share(tile.copies, tile.parts, part + 1);
        tile.for_copies(row, begin, end, [&](int64_t offset, int64_t count) {
            for (int64_t r = 0; r < rows; ++r) {
                const In* from = tile.tiled + offset + r * block + first;
                int64_t left = count;
                for (; left >= 4 * group; left -= 4 * group, from += 4 * stride)
                    add_pieces<4>(sums + r * pitch, from, group * length, stride);
                for (; left > 0; left -= group, from += stride)
                    add_pieces<1>(sums + r * pitch, from, std::min(left, group) * length, stride);
            }
        });
        for (int64_t r = 0; r < rows; ++r) {
            S* const line = sums + r * pitch;
            for (int64_t copy = 1; copy < std::min(group, tile.repeats); ++copy)
                for (int64_t i = 0; i < length; ++i) line[i] += line[copy * length + i];
            Out* const to = tile.sums + (part * tile.rows + row + r) * tile.run + first;
            for_vectors<S>(0, length,
                           [&](auto lanes, int64_t i) { lanes.store(to + i, load(line + i)); });
        }
    }

    void run(const Call& call) const {
        const int64_t strips = divide_up(tile.run, kSize),
                      elements = tile.rows * tile.run * tile.copies;
        for_shares(
            call, tile.parts * tile.rows * strips, elements, [&](int64_t begin, int64_t end) {
                // Short rows go several at a time, which makes the reads long and sequential.
                for (int64_t i = begin, rows; i < end; i += rows) {
                    const int64_t line = i / strips, row = line % tile.rows,
                                  first = i % strips * kSize;
                    rows = std::min({tile.adjacent_rows(row), kSize / pitch, end - i});
                    sum(line / tile.rows, row, rows, first, std::min(kSize, tile.run - first));
                }
            });
    }
};

template <class T>
void run(const TileBackward<T>& backward, const Call& call) {
    backward.for_passes(call, [&]<class In, class Out>(const TileSum<In, Out>& tile) {
        Strips<In, Out>{tile}.run(call);
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
