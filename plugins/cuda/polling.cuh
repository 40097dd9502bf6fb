// The persistent schedule of one-phase dense cells: one cooperative launch for the whole sequence.
// A block owns 8 * kGroups units, whose weights stay in its registers, and takes its share of the
// batch 8 rows at a time. Blocks exchange messages through `wire`, which starts full of a marker:
// a reader polls until the marker has gone, which is faster than a grid-wide barrier.
#pragma once

#include "cuda/dense_weights.cuh"

namespace trtrnn::cuda {

constexpr int kPollingWarps = 8, kPollingThreads = kWarp * kPollingWarps;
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

template <int kSums, int kUnits>
struct PollingShared {
    float partial[2][kPollingWarps][kSums][kMmaRows][kUnits + 4];  // 4 more avoid bank conflicts
};

// The grid is (padded units / kUnits, shares of the batch, directions from `first_direction`).
// `wire` is (directions, rounds, batch, inputs).
template <class P, int kGroups, int kSlices, class T = typename P::Element>
__global__ void __launch_bounds__(kPollingThreads, 1)
    polling(const __grid_constant__ P phase, const Packed<T> packed, T* wire, int first_direction) {
    if constexpr (kHasMma) {
        using F = Fragments<T, P::kSums, kGroups, kSlices>;
        using L = Lanes<float>;
        constexpr int kUnits = 8 * kGroups;
        auto& partial = shared_memory<PollingShared<P::kSums, kUnits>>().partial;
        const int warp = threadIdx.x / kWarp, line = threadIdx.x % kWarp / 4,
                  quad = threadIdx.x % 4;
        const int direction = first_direction + blockIdx.z, inputs = int(packed.inputs);
        constexpr int kSliceStride = kPollingWarps * F::kPerSlice;
        const auto column = [&](int slice) {
            return slice * kSliceStride + warp * F::kPerSlice + quad * F::kPerLane;
        };
        const F fragments(packed, direction, blockIdx.x * kUnits, column);
        const int my_row = threadIdx.x / kUnits, unit = blockIdx.x * kUnits + threadIdx.x % kUnits;
        const auto message = [&](int64_t round, int64_t row) {
            return wire + ((direction * (phase.steps + 1) + round) * phase.batch + row) * inputs;
        };

        int side = 0;
        for (int64_t round = 0; round <= phase.steps; ++round)
            for (int64_t first = blockIdx.y * kMmaRows; first < phase.batch;
                 first += gridDim.y * kMmaRows, side ^= 1) {
                const Site site{first + my_row, direction * phase.hidden + unit, direction};
                const bool in_batch = my_row < kMmaRows && site.row < phase.batch;
                const bool plays = in_batch && unit < phase.hidden;
                Player<P, L> player{};
                if (plays) player.join(phase, L{}, site, round);

                // One address and one bound serve all slices, since registers are short.
                const int left = first + line < phase.batch ? inputs - column(0) : 0;
                uint4 heard[kSlices] = {};
                for (bool waiting = round > 0; waiting;) {
                    const T* const from = message(round - 1, first + line) + column(0);
                    TRTRNN_UNROLL
                    for (int s = 0; s < kSlices; ++s)
                        if (s * kSliceStride < left)
                            heard[s] = load_relaxed(from + s * kSliceStride);
                    uint32_t highest = 0;
                    TRTRNN_UNROLL
                    for (int s = 0; s < kSlices; ++s)
                        highest = max(max(max(heard[s].x, heard[s].y), max(heard[s].z, heard[s].w)),
                                      highest);
                    waiting = __any_sync(~0u, highest == kUnwritten);
                }
                fragments.multiply([&](int s) { return heard[s]; },
                                   [&](int group, int sum, int n, float value) {
                                       partial[side][warp][sum][quad * 2 + n][group * 8 + line] =
                                           value;
                                   });
                __syncthreads();
                if (my_row >= kMmaRows) continue;  // whole warps

                Values<L::Real, P::kSums> sums{};
                Values<L::Real, P::kSent> sent{};
                TRTRNN_UNROLL
                for (int i = 0; i < kPollingWarps * P::kSums; ++i)
                    sums[i % P::kSums] =
                        sums[i % P::kSums] +
                        partial[side][i / P::kSums][i % P::kSums][my_row][threadIdx.x % kUnits];
                // An infinite weight times the zeros of round 0 would be NaN.
                if (round == 0) sums = {};
                if (plays) sent = player.play(phase, L{}, site, round, sums);
                TRTRNN_UNROLL
                for (int k = 0; k < P::kSent; ++k)
                    send(message(round, site.row) + k * packed.units + unit, sent[k][0], in_batch);
                if (plays) phase.keep(L{}, site, player.carried);
            }
    }
}

}  // namespace trtrnn::cuda
