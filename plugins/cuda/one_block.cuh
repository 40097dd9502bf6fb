// The persistent schedule of small one-phase dense cells. A block holds all the weights in its
// registers and owns 8 rows of the batch, so messages never leave shared memory, and a thread keeps
// its units' state from the first round to the last.
#pragma once

#include "cuda/dense_weights.cuh"

namespace trtrnn::cuda {

template <class P>
struct OneBlock {
    using T = typename P::Element;
    // 128 units of 16 bits, or 64 of 32. An LSTM of 128 in float32 would fill every register.
    static constexpr int kMostUnits = 256 / sizeof(T);
    // Two groups of units fill each instruction whatever the number of sums, and keep the block
    // small enough for its threads to have all the registers that they can use.
    static constexpr int kGroups = 2, kUnitsInWarp = 8 * kGroups;
    using F = Fragments<T, P::kSums, kGroups, 4 * P::kSent>;
    // Half a row of banks more, so that neighbouring rows' loads do not conflict.
    static constexpr int kPitch = P::kSent * kMostUnits + F::kPerSlice;

    alignas(16) T messages[2][kMmaRows][kPitch];
};

// The grid is (groups of 8 rows, directions), and a block has a warp for each kUnitsInWarp.
template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(OneBlock<P>::kMostUnits / OneBlock<P>::kUnitsInWarp * kWarp, 1)
    one_block(const __grid_constant__ P phase, const Packed<T> packed) {
    if constexpr (kHasMma) {
        using Block = OneBlock<P>;
        using L = Lanes<float>;
        constexpr int kCells = 2 * Block::kGroups;
        auto& messages = shared_memory<Block>().messages;
        const int line = threadIdx.x % kWarp / 4, quad = threadIdx.x % 4;
        const int direction = blockIdx.y, first_unit = threadIdx.x / kWarp * Block::kUnitsInWarp;
        const auto column = [&](int slice) {
            return slice * Block::F::kPerSlice + quad * Block::F::kPerLane;
        };
        const typename Block::F fragments(packed, direction, first_unit, column);
        for (int i = threadIdx.x; i < 2 * kMmaRows * Block::kPitch; i += blockDim.x)
            messages[i / Block::kPitch / kMmaRows][i / Block::kPitch % kMmaRows]
                    [i % Block::kPitch] = T{};

        // Calls visit(cell, site, row in the block, unit) for those of this thread's cells that
        // exist.
        const auto each_cell = [&](auto visit) {
            TRTRNN_UNROLL
            for (int i = 0; i < kCells; ++i) {
                const int row = quad * 2 + i % 2, unit = first_unit + i / 2 * 8 + line;
                const Site site{int64_t(blockIdx.x) * kMmaRows + row,
                                direction * phase.hidden + unit, direction};
                if (site.row < phase.batch && unit < phase.hidden) visit(i, site, row, unit);
            }
        };
        Player<P, L> players[kCells] = {};
        each_cell([&](int i, Site site, int, int) { players[i].join(phase, L{}, site, 0); });

        for (int64_t round = 0; round <= phase.steps; ++round) {
            const int side = round & 1;
            __syncthreads();
            Values<L::Real, P::kSums> sums[kCells] = {};
            if (round > 0)
                fragments.multiply(
                    [&](int s) {
                        return *reinterpret_cast<const uint4*>(
                            &messages[1 - side][line][column(s)]);
                    },
                    [&](int group, int sum, int n, float value) {
                        sums[group * 2 + n][sum] = value;
                    });
            each_cell([&](int i, Site site, int row, int unit) {
                const auto sent = players[i].play(phase, L{}, site, round, sums[i]);
                if (round < phase.steps) players[i].fetch(phase, L{}, site, round + 1);
                TRTRNN_UNROLL
                for (int k = 0; k < P::kSent; ++k)
                    L{}.store(&messages[side][row][k * packed.units + unit], sent[k]);
            });
        }
        each_cell([&](int i, Site site, int, int) { phase.keep(L{}, site, players[i].carried); });
    }
}

}  // namespace trtrnn::cuda
