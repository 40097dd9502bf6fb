// The persistent schedule of small one-phase dense cells. A block holds all the weights in its
// registers and owns 4 rows of the batch, so messages never leave shared memory, and a thread keeps
// its units' state from the first round to the last.
#pragma once

#include "cuda/fragments.cuh"

namespace trtrnn::cuda {

// Half of what an instruction takes. The steps cost more than the product, so this halves the time
// of a round, and leaves a thread the registers for the next round's inputs.
constexpr int kOneBlockRows = kMmaRows / 2;

template <class P>
struct OneBlock {
    using T = typename P::Element;
    // 128 units of 16 bits, or 64 of 32. An LSTM of 128 in float32 would fill every register.
    static constexpr int kMostUnits = 256 / sizeof(T);
    // Two groups of units fill each instruction whatever the number of sums, and keep the block
    // small enough for its threads to have all the registers that they can use.
    static constexpr int kGroups = 2, kUnitsInWarp = 8 * kGroups;
    // Half a row of banks more, so that neighbouring rows' loads do not conflict.
    static constexpr int kPitch = P::kSent * kMostUnits + kPerSlice<T>;

    alignas(16) T messages[2][kOneBlockRows][kPitch];
};

// The grid is (groups of rows, directions), and a block has a warp for each kUnitsInWarp.
template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(OneBlock<P>::kMostUnits / OneBlock<P>::kUnitsInWarp * kWarp, 1)
    one_block(const __grid_constant__ P phase, const Weights<P> weights) {
    if (!has_mma<T>()) return;
    using Block = OneBlock<P>;
    using F = Fragments<P, Block::kGroups, 4 * P::kSent>;
    using L = Lanes<float>;
    using State = UnitState<P, L>;
    auto& messages = shared_memory<Block>().messages;
    const int line = threadIdx.x % kWarp / 4, quad = threadIdx.x % 4;
    const int direction = blockIdx.y, first_unit = threadIdx.x / kWarp * Block::kUnitsInWarp;
    const uint32_t steps = phase.steps, batch = phase.batch, hidden = phase.hidden;
    const auto column = [&](int slice) { return slice * kPerSlice<T> + quad * kPerLane<T>; };
    F fragments;
    fragments.load(weights, direction, first_unit, column);
    for (int i = threadIdx.x; i < 2 * kOneBlockRows * Block::kPitch; i += blockDim.x)
        messages[i / Block::kPitch / kOneBlockRows][i / Block::kPitch % kOneBlockRows]
                [i % Block::kPitch] = T{};

    // A thread has one unit of each group, in one row. Past the last row or unit it works on that
    // one, which keeps its loads and steps free of branches, and stores nothing.
    constexpr int kCells = Block::kGroups;
    const uint32_t row = blockIdx.x * kOneBlockRows + quad;
    const auto unit = [&](int cell) { return uint32_t(first_unit + cell * 8 + line); };
    const auto exists = [&](int cell) { return row < batch && unit(cell) < hidden; };
    const auto site = [&](int cell) {
        return SiteOf<uint32_t>{min(row, batch - 1),
                                direction * hidden + min(unit(cell), hidden - 1), direction};
    };
    State states[kCells];
    TRTRNN_UNROLL
    for (int i = 0; i < kCells; ++i) states[i].load(phase, L{}, site(i), 0u);

    const uint32_t t_step = phase.descends(direction) ? -1 : 1;
    uint32_t t = phase.time_of(0u, direction);
    const auto advance = [&]<bool kMultiplies>(uint32_t round, std::bool_constant<kMultiplies>) {
        // The next round's inputs have all of this round to arrive.
        typename State::Inputs next[kCells];
        if (round < steps && !phase.is_extra(round + 1)) {
            TRTRNN_UNROLL
            for (int i = 0; i < kCells; ++i)
                next[i] = State::fetch(phase, L{}, phase.locate(site(i), t + t_step), t + t_step,
                                       site(i).row);
        }
        __syncthreads();

        const int side = round & 1;
        Values<L::Real, P::kSums> sums[kCells] = {};
        if constexpr (kMultiplies) {
            // Each row enters the product twice, so that a lane's two results are of the same row.
            typename F::Accumulators product;
            fragments.multiply(
                [&](int slice) {
                    return *reinterpret_cast<const uint4*>(
                        &messages[1 - side][line / 2][column(slice)]);
                },
                product);
            product.read([&](int group, int sum, int, float value) { sums[group][sum] = value; });
        }
        TRTRNN_UNROLL
        for (int i = 0; i < kCells; ++i) {
            const auto sent = states[i].step(phase, sums[i]);
            TRTRNN_UNROLL
            for (int k = 0; k < P::kSent; ++k)
                if (exists(i))
                    L{}.store(&messages[side][quad][k * padded_units(hidden) + unit(i)], sent[k]);
        }
        TRTRNN_UNROLL
        for (int i = 0; i < kCells; ++i) {
            if (exists(i) && !phase.is_extra(round))
                phase.emit(L{}, phase.locate(site(i), t), states[i].result);
            states[i].inputs = next[i];
        }
        t += t_step;
    };
    // The hardware counts loads in flight together. Were the weights and the state first used
    // inside the loop, each round would wait there for the next one's inputs too.
    advance(0, std::false_type{});
    TRTRNN_KEEP_LOOP
    for (uint32_t round = 1; round <= steps; ++round) advance(round, std::true_type{});
    TRTRNN_UNROLL
    for (int i = 0; i < kCells; ++i)
        if (exists(i)) phase.keep(L{}, phase.locate(site(i), 0u), states[i].carried);
}

}  // namespace trtrnn::cuda
