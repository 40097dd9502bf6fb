// Tile computes y[j] = x[j mod shape]. Its backward pass sums the copies.
#pragma once

#include <algorithm>

#include "cells/kernel.h"
#include "cells/math.h"

namespace trtrnn {

// This describes the tiled tensor as a series of blocks. A block is `repeats` adjacent copies of
// one row of the input, and a row has `run` elements. Axes are merged wherever possible, to make
// rows and blocks long.
struct Tiling {
    // `sizes` and `reps` describe the `outer` axes that come before the last.
    int outer = 0;
    int64_t sizes[TRTRNN_MAX_RANK], reps[TRTRNN_MAX_RANK];
    int64_t run = 1, repeats = 1;
    // The input has this many rows, and the output has this many copies of each.
    int64_t rows = 1, copies = 1;

    Tiling(std::span<const int64_t> shape, std::span<const int64_t> times) {
        for (size_t a = 0; a < shape.size(); ++a) {
            if (times[a] != 1 && run != 1) {
                sizes[outer] = run;
                reps[outer++] = repeats;
                rows *= run;
                run = repeats = 1;
            }
            run *= shape[a];
            repeats *= times[a];
            copies *= times[a];
        }
    }

    explicit Tiling(const Plan& plan)
        : Tiling({plan.shape_of("x").shape, plan.list("reps").size()}, plan.list("reps")) {}

    // Returns the row of the input that a block repeats.
    TRTRNN_INLINE int64_t row_of(int64_t block) const {
        int64_t row = 0, stride = 1;
        for (int a = outer - 1; a >= 0; stride *= sizes[a--]) {
            row += block % sizes[a] * stride;
            block /= sizes[a] * reps[a];
        }
        return row;
    }

    // These return the index of a row's first block, and the distance from there to its nth.
    TRTRNN_INLINE int64_t first_block(int64_t row) const { return spread(row, sizes, nullptr); }
    TRTRNN_INLINE int64_t block_distance(int64_t n) const { return spread(n, reps, sizes); }

    // Returns how many rows, from this one on, have adjacent blocks.
    int64_t adjacent_rows(int64_t row) const {
        return outer == 0 ? 1 : sizes[outer - 1] - row % sizes[outer - 1];
    }

    // Calls visit(offset, count) for each stretch of neighbouring copies of a row, among its
    // copies from `begin` to `end`. The offset is in elements of the tiled tensor.
    template <class Visit>
    TRTRNN_INLINE void for_copies(int64_t row, int64_t begin, int64_t end, Visit visit) const {
        if (begin >= end) return;
        const int64_t first = first_block(row);
        for (int64_t n = begin / repeats, skipped = begin % repeats; begin < end;
             ++n, skipped = 0) {
            const int64_t count = std::min(repeats - skipped, end - begin);
            visit(((first + block_distance(n)) * repeats + skipped) * run, count);
            begin += count;
        }
    }

private:
    TRTRNN_INLINE int64_t spread(int64_t index, const int64_t* digits,
                                 const int64_t* scales) const {
        int64_t block = 0, stride = 1;
        for (int a = outer - 1; a >= 0 && index > 0; --a) {
            block += index % digits[a] * (scales ? scales[a] : 1) * stride;
            index /= digits[a];
            stride *= sizes[a] * reps[a];
        }
        return block;
    }
};

// Returns the number of parts into which the backward pass splits the copies, which is above 1 when
// the sums alone are too few to fill the machine. It depends only on the shapes, so the workspace
// and the exact result do too.
inline int64_t tile_parts(const Plan& plan) {
    const Tiling tiling(plan);
    const bool gpu = plan.device() == TRTRNN_CUDA;
    // `enough` sums fill the machine, and the work repays at most `worthwhile` parts.
    const int64_t enough = gpu ? 64 << 10 : 4 << 10,
                  sums = std::max<int64_t>(tiling.rows * tiling.run, 1);
    const int64_t worthwhile = gpu ? tiling.copies / 32 : tiling.copies * sums >> 15;
    return std::clamp<int64_t>(std::min(enough / sums, worthwhile), 1, gpu ? 1024 : 64);
}

template <class T>
struct TileForward : Tiling {
    const T* x;
    T* y;

    explicit TileForward(const Call& call)
        : Tiling(call), x(call.data<T>("x")), y(call.data<T>("y")) {}
};

// This describes one pass of the summation. `sums` is (parts, rows, run), and each part adds up its
// share of the copies.
template <class In, class Out>
struct TileSum : Tiling {
    const In* tiled;
    Out* sums;
    int64_t parts;
};

template <class T>
struct TileBackward {
    explicit TileBackward(const Call&) {}

    // Calls pass(TileSum) once, or twice if the copies are split.
    template <class Pass>
    void for_passes(const Call& call, Pass pass) const {
        const Tiling tiling(call);
        const int64_t parts = tile_parts(call), size = tiling.rows * tiling.run;
        const T* d_y = call.data<T>("d_y");
        T* d_x = call.data<T>("d_x");
        if (size == 0) return;
        if (parts == 1) return pass(TileSum<T, T>{tiling, d_y, d_x, 1});
        auto* partial = static_cast<State<T>*>(call.workspace);
        pass(TileSum<T, State<T>>{tiling, d_y, partial, parts});
        pass(TileSum<State<T>, T>{Tiling({&size, 1}, {&parts, 1}), partial, d_x, 1});
    }
};

struct TileForwardKernel : KernelFor<TileForward> {};
struct TileBackwardKernel : KernelFor<TileBackward> {};

}  // namespace trtrnn
