// The polling schedule runs a dense cell of one phase, such as an LSTM, through the whole sequence
// in a single launch. Each block owns 8 or 16 units, and keeps their weights in its registers.
//
// Every step multiplies those weights by the h of all units, so the blocks must exchange h after
// each step. (A backward pass exchanges the gradients of the gates in the same way.) They do so
// through a buffer in global memory, which has a separate row for each step and batch row. The host
// fills the buffer with the marker kUnwritten before the launch. A block writes its part of h over
// the markers, and a block that needs h reads it again and again until no marker is left. That is
// faster than a barrier across the grid.
//
// A block would wait for ever for one that has not started, so the launch must be cooperative,
// which makes all blocks run at once.
#pragma once

#include "cuda/fragments.cuh"

namespace trtrnn::cuda {

constexpr int kPollingWarps = 8, kPollingThreads = kWarp * kPollingWarps;
// A block takes at most this many batch rows at a time. One tensor-core product takes 8.
constexpr int kPollingRows = 2 * kMmaRows;
// These bits are a NaN in float32, and two NaNs in float16 or bfloat16.
constexpr uint32_t kUnwritten = 0xFFFFFFFF;

// Writes each active lane's value to the exchange buffer. The whole warp must call this, because
// neighbouring lanes join their 16-bit values into one 32-bit word. A word that equals the marker
// is written as a different NaN, so no input can keep a reader waiting.
template <class T>
TRTRNN_INLINE void publish(T* to, float value, bool active) {
    uint32_t word = __float_as_uint(value);
    if constexpr (sizeof(T) == 2) {
        T rounded;
        narrow(rounded, value);
        word = rounded.bits | __shfl_down_sync(~0u, uint32_t(rounded.bits), 1) << 16;
        active &= threadIdx.x % 2 == 0;
    }
    if (active) store_relaxed(to, word < kUnwritten ? word : kUnwritten - 1);
}

// Reads 16 bytes into `words` at every kStride elements below `length`, and repeats that until no
// lane of the warp sees the marker. The marker is the largest word, so the maximum reveals it.
template <int kStride, class T, int kSlices>
TRTRNN_INLINE void poll(const T* from, int length, uint4 (&words)[kSlices]) {
    uint32_t highest;
    do {
        TRTRNN_UNROLL
        for (int s = 0; s < kSlices; ++s)
            if (s * kStride < length) words[s] = load_relaxed(from + s * kStride);
        highest = 0;
        TRTRNN_UNROLL
        for (const uint4& word : words)
            highest = max(max(max(word.x, word.y), max(word.z, word.w)), highest);
    } while (__any_sync(~0u, highest == kUnwritten));
}

// With one slice for each value that a unit exchanges, the weights leave enough registers for two
// blocks on a multiprocessor, so that one can compute while the other polls.
template <class P, int kSlices>
constexpr int kPollingBlocks = kSlices == P::kExchanged ? 2 : 1;

// Runs `phase`, the cell's only phase, with 8 * kGroups units in each block. A row of h is cut into
// slices of 64 bytes, which are dealt to the warps, kSlices to each.
//
// The grid is (blocks of units, blocks of batch rows, directions from `first_direction` on). A
// block takes `rows` batch rows at a time, 8 or 16. n steps take n + 1 iterations: a forward pass
// has an extra one at the start to publish the initial h, and a backward pass one at the end to
// compute its gradient. `exchange` is (directions, n + 1, batch, length of h rounded up).
template <class P, int kGroups, int kSlices, class T = typename P::Element>
__global__ void __launch_bounds__(kPollingThreads, kPollingBlocks<P, kSlices>)
    polling(const __grid_constant__ P phase, const WeightsOf<P> weights, T* exchange,
            int first_direction, uint32_t rows) {
    if (!has_mma<T>()) return;  // The host does not choose this kernel without tensor cores.
    using F = Fragments<P, kGroups, kSlices>;
    using L = Lanes<float>;
    constexpr int kUnits = 8 * kGroups, kSliceStride = kPollingWarps * kPerSlice<T>;
    using Partial = PartialSums<float, kPollingWarps, P::kGates, kPollingRows, kUnits>;
    static_assert(sizeof(Partial) <= kMostSharedBytes);
    auto& partial = shared_memory<Partial>();
    const uint32_t steps = phase.steps, batch = phase.batch, length = weights.padded_inputs();
    const int direction = first_direction + blockIdx.z;
    const auto exchange_at = [&](uint32_t iteration, uint32_t row, uint32_t column) {
        return exchange + (((direction * (steps + 1) + iteration) * batch + row) * length + column);
    };

    // For the product, a warp's lanes form 8 rows of 4. A lane reads the batch row `lane_row`, and
    // the 16 bytes at `lane_column` in each of its warp's slices. The weights are loaded once.
    const int warp = threadIdx.x / kWarp;
    const int lane_row = threadIdx.x % kWarp / 4, lane_column = threadIdx.x % 4;
    const int first_input = warp * kPerSlice<T> + lane_column * kPerLane<T>;
    F fragments;
    fragments.load(weights, direction, blockIdx.x * kUnits,
                   [&](int slice) { return first_input + slice * kSliceStride; });

    // For the update, a thread owns one unit of one batch row, and any further threads are idle. A
    // block may take several sets of rows, so their states stay in global memory between steps.
    const uint32_t own_row = threadIdx.x / kUnits,
                   unit = blockIdx.x * kUnits + threadIdx.x % kUnits;
    const bool has_row = own_row < rows, has_unit = has_row && unit < phase.hidden;
    CoordOf<uint32_t> coord{0, direction * uint32_t(phase.hidden) + unit, direction};
    UnitState<P, L> state;
    if (has_unit) {
        state.constants = phase.constants(L{}, UnitCoord<uint32_t>{coord.column, direction});
        TRTRNN_KEEP_LOOP
        for (coord.row = blockIdx.y * rows + own_row; coord.row < batch;
             coord.row += gridDim.y * rows)
            phase.store_states(L{}, phase.locate(coord, 0u), phase.initial_states(L{}, coord));
    }

    const uint32_t t_step = phase.descends(direction) ? -1 : 1;
    for (uint32_t iteration = 0, t = phase.time_of(0u, direction); iteration <= steps;
         ++iteration, t += t_step)
        for (uint32_t first = blockIdx.y * rows; first < batch; first += gridDim.y * rows) {
            // 1. Start to load the states and the step's inputs, which arrive during the polling.
            //    While `padded` is set, `step` leaves the states alone. It stays set for idle
            //    threads and in the extra iteration, and otherwise comes from the mask.
            coord.row = first + own_row;
            const bool exists = has_unit && coord.row < batch;
            const auto position = phase.locate(coord, t);
            state.inputs.padded = 1;
            if (exists) {
                state.states = phase.load_states(L{}, position);
                if (!phase.is_extra(iteration))
                    state.inputs = state.fetch(phase, L{}, position, t, coord.row);
            }

            // 2. Wait for the previous iteration's h, 8 rows at a time. Each warp multiplies its
            //    slices of it, and leaves the partial sums in shared memory.
            TRTRNN_KEEP_LOOP
            for (uint32_t tile = 0; iteration > 0 && tile < rows; tile += kMmaRows) {
                const uint32_t row = first + tile + lane_row;
                uint4 words[kSlices] = {};
                poll<kSliceStride>(exchange_at(iteration - 1, row, first_input),
                                   row < batch ? length - first_input : 0, words);
                typename F::Accumulators sums;
                fragments.multiply([&](int slice) { return words[slice]; }, sums);
                sums.read([&](int group, int gate, int n, float value) {
                    partial.values[warp][gate][tile + lane_column * 2 + n][group * 8 + lane_row] =
                        value;
                });
            }
            __syncthreads();

            // 3. Add up the warps' sums, update the unit and publish its h. `has_row` is the same
            //    across a warp, as `publish` requires. Units past the last publish zeros, since the
            //    readers wait for the padding too.
            if (has_row) {
                Values<L::Real, P::kGates> products{};
                if (iteration > 0) products = partial.total(own_row, threadIdx.x % kUnits);
                const auto exchanged = state.step(phase, products);
                TRTRNN_UNROLL
                for (int k = 0; k < P::kExchanged; ++k)
                    publish(exchange_at(iteration, coord.row, k * (length / P::kExchanged) + unit),
                            exchanged[k][0], coord.row < batch);
            }
            __syncthreads();

            // 4. Store the outputs and the states last, while h is on its way to the other blocks.
            if (exists) state.store(phase, L{}, position, iteration);
        }
}

}  // namespace trtrnn::cuda
