// The stepwise schedule runs any dense cell, with one launch for each phase of each step. A block
// computes the products of a tile of 16 units and up to 32 batch rows, on tensor cores where the
// GPU has them for the type. Then it updates those units.
#pragma once

#include "cuda/fragments.cuh"

namespace trtrnn::cuda {

constexpr int kStepwiseWarps = 8, kStepwiseThreads = kWarp * kStepwiseWarps, kStepwiseUnits = 16;

// This computes one warp's share of a block's product: some of its units, all its rows, and one of
// kParts interleaved parts of the inputs.
template <class P>
struct StepwiseProduct {
    using T = typename P::Element;
    using S = typename P::Scalar;

    // With one or two gates, a warp needs both groups of 8 units to fill its instructions.
    static constexpr int kGroups = P::kGates <= 2 ? 2 : 1, kParts = kStepwiseWarps * kGroups / 2;
    // Two slices at a time keep enough loads in flight to hide the cache's latency.
    static constexpr int kSlices = 2;
    // A block takes as many rows as shared memory holds the partial sums of.
    static constexpr int kRows = (P::kGates <= 4 ? 128 : 64) / sizeof(S), kTiles = kRows / kMmaRows;
    using F = Fragments<P, kGroups, kSlices>;
    static constexpr int kPanels = F::kPanels;
    using Partial = PartialSums<S, kParts, P::kGates, kRows, kStepwiseUnits>;
    static_assert(sizeof(Partial) <= kMostSharedBytes);

    const WeightsOf<P>& weights;
    // This points to the block's first batch row.
    const T* h_in;
    int pitch, rows, direction, block_unit;

    const int lane_row = threadIdx.x % kWarp / 4, lane_column = threadIdx.x % 4;
    const int part = threadIdx.x / kWarp % kParts, own_unit = threadIdx.x / kWarp / kParts * 8;

    TRTRNN_INLINE void operator()(Partial& partial) const {
        const T* panels[kPanels];
        TRTRNN_UNROLL
        for (int panel = 0; panel < kPanels; ++panel)
            panels[panel] = F::row(weights, direction, block_unit + own_unit, panel);
        weights.with_loader([&](auto load) {
            const auto load_panel = [&](int panel, int first) {
                return load(panels[panel], first);
            };
            if constexpr (sizeof(T) <= 4)
                if (has_mma<T>()) return on_tensor_cores(load_panel, partial);
            on_cuda_cores(load_panel, partial);
        });
    }

private:
    // Returns a row of h_in. A row past the end gets the last one, so that loads need no test.
    TRTRNN_INLINE const T* input_row(int row) const {
        return h_in + int64_t(row < rows ? row : rows - 1) * pitch;
    }

    template <class Load>
    TRTRNN_INLINE void on_tensor_cores(Load load_panel, Partial& partial) const {
        constexpr int kStride = kSlices * kPerSlice<T>;
        const int length = weights.padded_inputs();
        typename F::Accumulators sums[kTiles];
        TRTRNN_KEEP_LOOP
        for (int first = part * kStride; first < length; first += kParts * kStride) {
            const auto column = [&](int slice) {
                return first + slice * kPerSlice<T> + lane_column * kPerLane<T>;
            };
            F fragments;
            fragments.fill([&](int panel, int slice) { return load_panel(panel, column(slice)); });
            uint4 words[kTiles][kSlices];
            TRTRNN_UNROLL
            for (int i = 0; i < kTiles * kSlices; ++i) {
                const int tile = i / kSlices, slice = i % kSlices;
                words[tile][slice] =
                    load_or_zero(input_row(tile * kMmaRows + lane_row), column(slice), length);
            }
            TRTRNN_UNROLL
            for (int tile = 0; tile < kTiles; ++tile)
                if (tile == 0 || tile * kMmaRows < rows)
                    fragments.multiply([&](int slice) { return words[tile][slice]; }, sums[tile]);
        }
        TRTRNN_UNROLL
        for (int tile = 0; tile < kTiles; ++tile)
            sums[tile].read([&](int group, int gate, int n, float value) {
                result(partial, tile, group, gate, n) = value;
            });
    }

    // Multiplies without tensor cores. Each lane computes the results that they would give it, so
    // it needs no other lane.
    template <class Load>
    TRTRNN_INLINE void on_cuda_cores(Load load_panel, Partial& partial) const {
        using Elements = Raw<T, kPerLane<T>>;
        using Widened = Pack<S, kPerLane<T>>;
        S sums[2 * kTiles][kPanels] = {};
        TRTRNN_KEEP_LOOP
        for (int first = part * kPerLane<T>; first < weights.inputs;
             first += kParts * kPerLane<T>) {
            Widened panels[kPanels];
            TRTRNN_UNROLL
            for (int panel = 0; panel < kPanels; ++panel)
                panels[panel] = __builtin_bit_cast(Elements, load_panel(panel, first));
            TRTRNN_UNROLL
            for (int r = 0; r < 2 * kTiles; ++r) {
                if (r >= 2 && r / 2 * kMmaRows >= rows) break;
                const T* const row = input_row(r / 2 * kMmaRows + lane_column * 2 + r % 2);
                const Widened in = *reinterpret_cast<const Elements*>(row + first);
                TRTRNN_UNROLL
                for (int i = 0; i < kPanels * kPerLane<T>; ++i)
                    sums[r][i % kPanels] += panels[i % kPanels][i / kPanels] * in[i / kPanels];
            }
        }
        TRTRNN_UNROLL
        for (int i = 0; i < 2 * kTiles * kPanels; ++i) {
            const int r = i / kPanels, panel = i % kPanels;
            result(partial, r / 2, panel / P::kGates, panel % P::kGates, r % 2) = sums[r][panel];
        }
    }

    TRTRNN_INLINE S& result(Partial& partial, int tile, int group, int gate, int n) const {
        return partial.values[part][gate][tile * kMmaRows + lane_column * 2 + n]
                             [own_unit + group * 8 + lane_row];
    }
};

// Runs one iteration of one phase. The grid is (tiles, directions). Tiles of the same units are
// adjacent, so that their weights are read from memory only once. The exchange buffers h_in and
// h_out are (directions, batch, pitch).
template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(kStepwiseThreads, 1)
    stepwise(const __grid_constant__ P phase, const WeightsOf<P> weights, int64_t iteration,
             const T* h_in, T* h_out, int pitch) {
    using Product = StepwiseProduct<P>;
    using L = Lanes<typename P::Scalar>;
    constexpr int kRowsAtOnce = kStepwiseThreads / kStepwiseUnits,
                  kOwned = divide_up(Product::kRows, kRowsAtOnce);
    auto& partial = shared_memory<typename Product::Partial>();
    const uint32_t row_tiles = divide_up(phase.batch, Product::kRows);
    const int direction = blockIdx.y, block_unit = blockIdx.x / row_tiles * kStepwiseUnits;
    const int64_t first_row = int64_t(blockIdx.x % row_tiles) * Product::kRows;
    const int64_t start = (direction * phase.batch + first_row) * pitch;
    const int rows = int(std::min<int64_t>(phase.batch - first_row, +Product::kRows));

    const int unit = block_unit + threadIdx.x % kStepwiseUnits;
    const auto row = [&](int i) { return i * kRowsAtOnce + int(threadIdx.x) / kStepwiseUnits; };
    const auto exists = [&](int i) { return row(i) < rows && unit < phase.hidden; };
    // The states and inputs are loaded first, so that they arrive during the product.
    UnitState<P, L> unit_states[kOwned];
    Position<int64_t> positions[kOwned];
    TRTRNN_UNROLL
    for (int i = 0; i < kOwned; ++i) {
        const Coord coord{first_row + row(i), direction * phase.hidden + unit, direction};
        if (exists(i)) positions[i] = unit_states[i].load(phase, L{}, coord, iteration);
    }

    if (phase.multiplies(iteration))
        Product{weights, h_in + start, pitch, rows, direction, block_unit}(partial);
    __syncthreads();
    // A float64 cell with many gates has fewer rows than the threads could update.
    if constexpr (Product::kRows < kRowsAtOnce)
        if (row(0) >= Product::kRows) return;

    TRTRNN_UNROLL
    for (int i = 0; i < kOwned; ++i) {
        Values<typename L::Real, P::kGates> products{};
        if (phase.multiplies(iteration)) products = partial.total(row(i), unit - block_unit);
        const auto exchanged = unit_states[i].step(phase, products);
        T* const to = h_out + start + int64_t(row(i)) * pitch + unit;
        TRTRNN_UNROLL
        for (int k = 0; k < P::kExchanged; ++k)
            if (row(i) < rows) L{}.store(to + k * padded_units(phase.hidden), exchanged[k]);
        if (exists(i)) unit_states[i].store(phase, L{}, positions[i], iteration);
    }
}

}  // namespace trtrnn::cuda
