// The one-block schedule runs a small dense cell of one phase through the whole sequence in a
// single launch. A block holds all the weights in its registers, and owns 4 rows of the batch. So h
// never leaves shared memory, and a thread keeps its units' states in registers throughout.
#pragma once

#include "cuda/fragments.cuh"

namespace trtrnn::cuda {

// A block takes half the rows that a tensor-core instruction could. The updates cost more than the
// product, so this halves the time of an iteration, and leaves a thread the registers for the next
// iteration's inputs.
constexpr int kOneBlockRows = kMmaRows / 2;

// This holds the kernel's sizes, and is also the layout of its shared memory.
template <class P>
struct OneBlock {
    using T = typename P::Element;
    // The limit is 128 units of 16 bits, or 64 of 32 bits. A float32 LSTM of 128 units would fill
    // every register with weights.
    static constexpr int kMostUnits = 256 / sizeof(T);
    // A warp takes two groups of 8 units. That fills each instruction whatever the number of gates,
    // and keeps the block small enough for its threads to get all the registers that they can use.
    static constexpr int kGroups = 2, kUnitsInWarp = 8 * kGroups;
    // A row is padded by half the width of the banks, so that loads from neighbouring rows do not
    // conflict.
    static constexpr int kPitch = P::kExchanged * kMostUnits + kPerSlice<T>;

    alignas(16) T exchange[2][kOneBlockRows][kPitch];
};

// The grid is (blocks of batch rows, directions), and a block has a warp for every kUnitsInWarp
// units. Iterations write to the two exchange buffers alternately.
template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(OneBlock<P>::kMostUnits / OneBlock<P>::kUnitsInWarp * kWarp, 1)
    one_block(const __grid_constant__ P phase, const WeightsOf<P> weights) {
    if (!has_mma<T>()) return;
    using Block = OneBlock<P>;
    using F = Fragments<P, Block::kGroups, 4 * P::kExchanged>;
    using L = Lanes<float>;
    using State = UnitState<P, L>;
    auto& exchange = shared_memory<Block>().exchange;
    const int lane_row = threadIdx.x % kWarp / 4, lane_column = threadIdx.x % 4;
    const int direction = blockIdx.y, first_unit = threadIdx.x / kWarp * Block::kUnitsInWarp;
    const uint32_t steps = phase.steps, batch = phase.batch, hidden = phase.hidden;
    const auto column = [&](int slice) { return slice * kPerSlice<T> + lane_column * kPerLane<T>; };
    F fragments;
    fragments.load(weights, direction, first_unit, column);
    for (int i = threadIdx.x; i < 2 * kOneBlockRows * Block::kPitch; i += blockDim.x)
        exchange[i / Block::kPitch / kOneBlockRows][i / Block::kPitch % kOneBlockRows]
                [i % Block::kPitch] = T{};

    // A thread owns one unit of each group, in one batch row. Past the end it repeats the last row
    // or unit and stores nothing, which keeps its loads and updates free of branches.
    constexpr int kOwned = Block::kGroups;
    const uint32_t row = blockIdx.x * kOneBlockRows + lane_column;
    const auto unit = [&](int i) { return uint32_t(first_unit + i * 8 + lane_row); };
    const auto exists = [&](int i) { return row < batch && unit(i) < hidden; };
    const auto coord = [&](int i) {
        return CoordOf<uint32_t>{min(row, batch - 1), direction * hidden + min(unit(i), hidden - 1),
                                 direction};
    };
    State unit_states[kOwned];
    TRTRNN_UNROLL
    for (int i = 0; i < kOwned; ++i) unit_states[i].load(phase, L{}, coord(i), 0u);

    const uint32_t t_step = phase.descends(direction) ? -1 : 1;
    uint32_t t = phase.time_of(0u, direction);
    const auto advance = [&]<bool kMultiplies>(uint32_t iteration,
                                               std::bool_constant<kMultiplies>) {
        // The next iteration's inputs are fetched first, so they have all of this iteration to
        // arrive.
        typename State::Inputs next[kOwned];
        if (iteration < steps && !phase.is_extra(iteration + 1)) {
            TRTRNN_UNROLL
            for (int i = 0; i < kOwned; ++i)
                next[i] = State::fetch(phase, L{}, phase.locate(coord(i), t + t_step), t + t_step,
                                       coord(i).row);
        }
        __syncthreads();

        const int side = iteration & 1;
        Values<L::Real, P::kGates> products[kOwned] = {};
        if constexpr (kMultiplies) {
            // Each row enters the product twice, so that a lane's two results are of the same row.
            typename F::Accumulators accumulators;
            fragments.multiply(
                [&](int slice) {
                    return *reinterpret_cast<const uint4*>(
                        &exchange[1 - side][lane_row / 2][column(slice)]);
                },
                accumulators);
            accumulators.read(
                [&](int group, int gate, int, float value) { products[group][gate] = value; });
        }
        TRTRNN_UNROLL
        for (int i = 0; i < kOwned; ++i) {
            const auto exchanged = unit_states[i].step(phase, products[i]);
            TRTRNN_UNROLL
            for (int k = 0; k < P::kExchanged; ++k)
                if (exists(i))
                    L{}.store(&exchange[side][lane_column][k * padded_units(hidden) + unit(i)],
                              exchanged[k]);
        }
        TRTRNN_UNROLL
        for (int i = 0; i < kOwned; ++i) {
            if (exists(i) && !phase.is_extra(iteration))
                phase.store(L{}, phase.locate(coord(i), t), unit_states[i].result);
            unit_states[i].inputs = next[i];
        }
        t += t_step;
    };
    // The first iteration runs outside the loop. The hardware tracks loads in flight with a few
    // shared counters. If the weights and states were first used inside the loop, every iteration
    // would wait there for the next one's inputs too.
    advance(0, std::false_type{});
    TRTRNN_KEEP_LOOP
    for (uint32_t iteration = 1; iteration <= steps; ++iteration)
        advance(iteration, std::true_type{});
    TRTRNN_UNROLL
    for (int i = 0; i < kOwned; ++i)
        if (exists(i)) phase.store_states(L{}, phase.locate(coord(i), 0u), unit_states[i].states);
}

}  // namespace trtrnn::cuda
