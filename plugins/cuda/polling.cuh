// The persistent schedule of one-phase dense cells: one cooperative launch for the whole sequence.
// A block owns 8 * kGroups units, whose weights stay in its registers, and takes its share of the
// batch 8 or 16 rows at a time. Blocks pass messages through `exchange`, which starts full of a
// marker: a reader polls until the marker has gone, which is faster than a grid-wide barrier.
#pragma once

#include "cuda/fragments.cuh"

namespace trtrnn::cuda {

constexpr int kPollingWarps = 8, kPollingThreads = kWarp * kPollingWarps;
constexpr int kPollingRows = 2 * kMmaRows;  // the most that a block takes at a time
constexpr uint32_t kUnwritten = 0xFFFFFFFF;

// Publishes a value for each lane, in 32-bit words. The marker is a NaN in every type, and such a
// value goes as another NaN, so no input can keep a reader waiting.
template <class T>
TRTRNN_INLINE void send(T* to, float value, bool active) {
    uint32_t word = __float_as_uint(value);
    if constexpr (sizeof(T) == 2) {
        T rounded;
        narrow(rounded, value);
        word = rounded.bits | __shfl_down_sync(~0u, uint32_t(rounded.bits), 1) << 16;
        active &= threadIdx.x % 2 == 0;
    }
    if (active) store_relaxed(to, word < kUnwritten ? word : kUnwritten - 1);
}

// Waits for the whole warp's words: 16 bytes at every kStride elements, up to `length`.
template <int kStride, class T, int kSlices>
TRTRNN_INLINE void receive(const T* from, int length, uint4 (&words)[kSlices]) {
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

// With one slice for each plane there are registers for two blocks on a multiprocessor, so that one
// works on its rows while the other waits.
template <class P, int kSlices>
constexpr int kPollingBlocks = kSlices == P::kSent ? 2 : 1;

// The grid is (padded units / kUnits, shares of the batch, directions from `first_direction`).
// `exchange` is (directions, rounds, batch, message length). A block takes `rows` at a time.
template <class P, int kGroups, int kSlices, class T = typename P::Element>
__global__ void __launch_bounds__(kPollingThreads, kPollingBlocks<P, kSlices>)
    polling(const __grid_constant__ P phase, const Weights<P> weights, T* exchange,
            int first_direction, uint32_t rows) {
    if (!has_mma<T>()) return;
    using F = Fragments<P, kGroups, kSlices>;
    using L = Lanes<float>;
    constexpr int kUnits = 8 * kGroups, kSliceStride = kPollingWarps * kPerSlice<T>;
    auto& partial =
        shared_memory<PartialSums<float, kPollingWarps, P::kSums, kPollingRows, kUnits>>();
    const uint32_t steps = phase.steps, batch = phase.batch, length = weights.message_length();
    const int direction = first_direction + blockIdx.z;
    const auto message = [&](uint32_t round, uint32_t row, uint32_t column) {
        return exchange + (((direction * (steps + 1) + round) * batch + row) * length + column);
    };

    // In the product a lane has a row of the message, and a part of its inputs.
    const int warp = threadIdx.x / kWarp, line = threadIdx.x % kWarp / 4, quad = threadIdx.x % 4;
    const int first_input = warp * kPerSlice<T> + quad * kPerLane<T>;
    F fragments;
    fragments.load(weights, direction, blockIdx.x * kUnits,
                   [&](int slice) { return first_input + slice * kSliceStride; });

    // In the step a thread has one unit of one row, if the block has that many.
    const uint32_t own_row = threadIdx.x / kUnits,
                   unit = blockIdx.x * kUnits + threadIdx.x % kUnits;
    const bool has_row = own_row < rows, has_unit = has_row && unit < phase.hidden;
    SiteOf<uint32_t> site{0, direction * uint32_t(phase.hidden) + unit, direction};
    UnitState<P, L> state;
    if (has_unit) {
        state.constants = phase.constants(L{}, site);
        TRTRNN_KEEP_LOOP
        for (site.row = blockIdx.y * rows + own_row; site.row < batch; site.row += gridDim.y * rows)
            phase.keep(L{}, phase.locate(site, 0u), phase.initial_state(L{}, site));
    }

    const uint32_t t_step = phase.descends(direction) ? -1 : 1;
    for (uint32_t round = 0, t = phase.time_of(0u, direction); round <= steps; ++round, t += t_step)
        for (uint32_t first = blockIdx.y * rows; first < batch; first += gridDim.y * rows) {
            site.row = first + own_row;
            const bool exists = has_unit && site.row < batch;
            const auto position = phase.locate(site, t);
            state.inputs.padded = 1;
            if (exists) {
                state.carried = phase.current_state(L{}, position);
                if (!phase.is_extra(round))
                    state.inputs = state.fetch(phase, L{}, position, t, site.row);
            }

            TRTRNN_KEEP_LOOP
            for (uint32_t tile = 0; round > 0 && tile < rows; tile += kMmaRows) {
                const uint32_t row = first + tile + line;
                uint4 words[kSlices] = {};
                receive<kSliceStride>(message(round - 1, row, first_input),
                                      row < batch ? length - first_input : 0, words);
                typename F::Accumulators sums;
                fragments.multiply([&](int slice) { return words[slice]; }, sums);
                sums.read([&](int group, int sum, int n, float value) {
                    partial.values[warp][sum][tile + quad * 2 + n][group * 8 + line] = value;
                });
            }
            __syncthreads();

            if (has_row) {  // whole warps
                Values<L::Real, P::kSums> sums{};
                if (round > 0) sums = partial.total(own_row, threadIdx.x % kUnits);
                const auto sent = state.step(phase, sums);
                TRTRNN_UNROLL
                for (int k = 0; k < P::kSent; ++k)
                    send(message(round, site.row, k * (length / P::kSent) + unit), sent[k][0],
                         site.row < batch);
            }
            // The other blocks have their message. What follows overlaps with its way to them.
            __syncthreads();
            if (exists) state.store(phase, L{}, position, round);
        }
}

}  // namespace trtrnn::cuda
