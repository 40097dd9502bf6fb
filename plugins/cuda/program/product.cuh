// This kernel spreads one large product over the whole GPU. A block computes a square tile of its
// result, whose lines may come from several batch rows. The frames are in the workspace.
#pragma once

#include "cuda/program/machine.cuh"

namespace trtrnn::cuda {

// A thread computes a patch of the tile over every 16th input, and at the end adds up one element.
constexpr int kProductTile = 16, kProductPatch = 4, kProductThreads = kProductTile * kProductTile;

template <class S>
union ProductMemory {
    // This many inputs pass through shared memory at a time.
    static constexpr int kDepth = 1024 / sizeof(S);

    // The padding puts what the lanes of a warp read into different banks.
    struct {
        S lines[kProductTile][kDepth + 4], weights[kProductTile][kDepth + 4];
    } staged;
    S parts[kProductTile][kProductTile][kProductTile + 1];
};

// The grid has a block for each tile of lines, in each tile of outputs, in each block of the
// matrix.
struct ProductGrid {
    int64_t lines, line_tiles, output_tiles, size;

    constexpr ProductGrid(const gpu::Instruction& product, int64_t batch)
        : lines(batch * product.lines_in_block),
          line_tiles(divide_up(lines, kProductTile)),
          output_tiles(divide_up(product.line_width(), kProductTile)),
          size(line_tiles * output_tiles * (product.outer / product.lines_in_block)) {}
};

template <class T>
__global__ void __launch_bounds__(kProductThreads, 2)
    program_product(const __grid_constant__ Machine machine, const gpu::Instruction product,
                    const ProductGrid grid) {
    using S = State<T>;
    constexpr int kDepth = ProductMemory<S>::kDepth;
    auto& memory = shared_memory<ProductMemory<S>>();
    const gpu::Operand &input = product.operands[0], &matrix = product.operands[1];
    const int inputs = product.inner, outputs = product.line_width();
    const int panel = int(blockIdx.x / grid.line_tiles), block = panel / int(grid.output_tiles);
    const int first_output = panel % int(grid.output_tiles) * kProductTile;
    const int64_t first_line = blockIdx.x % grid.line_tiles * kProductTile;
    const int high = threadIdx.x / kProductTile, low = threadIdx.x % kProductTile;

    // A thread stages part of one line, and of one output's weights. Past the ends, it repeats the
    // last. Neighbouring threads read neighbouring weights, whichever way the matrix lies.
    const int64_t own = std::min(first_line + high, grid.lines - 1);
    const int64_t row = own / product.lines_in_block;
    const int line = block * product.lines_in_block + int(own % product.lines_in_block);
    const S* const from = machine.start<S>(input, row) + line * input.outer_stride;
    const int output = matrix.inner_stride == 1 ? high : low, phase = high + low - output;
    const T* const weights = machine.start<T>(matrix, 0) + block * inputs * outputs +
                             std::min(first_output + output, outputs - 1) * matrix.outer_stride;

    const int top = high / kProductPatch * kProductPatch;
    const int left = high % kProductPatch * kProductPatch;
    S sums[kProductPatch][kProductPatch] = {};
    for (int first = 0; first < inputs; first += kDepth) {
        const int depth = std::min(inputs - first, +kDepth);
        // All the loads start before the first store, which would wait for its own.
        S staged_line[kDepth / kProductTile];
        T staged_weights[kDepth / kProductTile];
        TRTRNN_UNROLL
        for (int i = 0; i < kDepth; i += kProductTile) {
            staged_line[i / kProductTile] = from[first + std::min(i + low, depth - 1)];
            staged_weights[i / kProductTile] =
                weights[(first + std::min(i + phase, depth - 1)) * matrix.inner_stride];
        }
        TRTRNN_UNROLL
        for (int i = 0; i < kDepth; i += kProductTile) {
            memory.staged.lines[high][i + low] = staged_line[i / kProductTile];
            memory.staged.weights[output][i + phase] = widen(staged_weights[i / kProductTile]);
        }
        __syncthreads();
        for (int i = low; i < depth && first_line + top < grid.lines; i += kProductTile) {
            TRTRNN_UNROLL
            for (int n = 0; n < kProductPatch * kProductPatch; ++n) {
                const int y = n / kProductPatch, x = n % kProductPatch;
                sums[y][x] += memory.staged.lines[top + y][i] * memory.staged.weights[left + x][i];
            }
        }
        __syncthreads();
    }

    TRTRNN_UNROLL
    for (int n = 0; n < kProductPatch * kProductPatch; ++n) {
        const int y = n / kProductPatch, x = n % kProductPatch;
        memory.parts[top + y][left + x][low] = sums[y][x];
    }
    __syncthreads();
    S total = 0;
    for (int part = 0; part < kProductTile; ++part) total += memory.parts[high][low][part];
    if (first_line + high < grid.lines && first_output + low < outputs)
        machine.start<S>(product.result, row)[line * outputs + first_output + low] = total;
}

}  // namespace trtrnn::cuda
