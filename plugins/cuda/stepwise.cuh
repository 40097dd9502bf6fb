// The schedule of dense cells that always works: a launch for each turn. A block multiplies a tile
// of 16 units by 32 rows, on tensor cores where the GPU has them for the type, then steps that
// tile.
#pragma once

#include "cuda/fragments.cuh"

namespace trtrnn::cuda {

constexpr int kStepwiseWarps = 8, kStepwiseThreads = kWarp * kStepwiseWarps, kStepwiseUnits = 16;

// One warp's share of a block's product: some of its units, all its rows, and every kParts-th slice
// of the inputs.
template <class P>
struct StepwiseProduct {
    using T = typename P::Element;
    using S = typename P::Scalar;
    // As many as shared memory holds the partial sums of.
    static constexpr int kRows = 128 / sizeof(S), kTiles = kRows / kMmaRows;
    // With few sums, a warp needs both groups of 8 units to fill its instructions.
    static constexpr int kGroups = P::kSums <= 2 ? 2 : 1, kParts = kStepwiseWarps * kGroups / 2;
    // Two slices at a time keep enough loads in flight to hide the cache's latency.
    static constexpr int kSlices = 2;
    using F = Fragments<P, kGroups, kSlices>;
    static constexpr int kBands = F::kBands;
    using Partial = PartialSums<S, kParts, P::kSums, kRows, kStepwiseUnits>;

    const Weights<P>& weights;
    const T* message;  // the block's first row
    int pitch, rows, direction, block_unit;

    const int line = threadIdx.x % kWarp / 4, quad = threadIdx.x % 4;
    const int part = threadIdx.x / kWarp % kParts, own_unit = threadIdx.x / kWarp / kParts * 8;

    TRTRNN_INLINE void operator()(Partial& partial) const {
        const T* bands[kBands];
        TRTRNN_UNROLL
        for (int band = 0; band < kBands; ++band)
            bands[band] = F::row(weights, direction, block_unit + own_unit, band);
        weights.with_loader([&](auto load) {
            const auto load_band = [&](int band, int first) { return load(bands[band], first); };
            if constexpr (sizeof(T) <= 4)
                if (has_mma<T>()) return on_tensor_cores(load_band, partial);
            on_plain_cores(load_band, partial);
        });
    }

private:
    // A row past the last gets that one's message, so that loads need no test.
    TRTRNN_INLINE const T* message_of(int row) const {
        return message + int64_t(row < rows ? row : rows - 1) * pitch;
    }

    template <class Load>
    TRTRNN_INLINE void on_tensor_cores(Load load_band, Partial& partial) const {
        constexpr int kStride = kSlices * kPerSlice<T>;
        const int length = weights.message_length();
        typename F::Accumulators sums[kTiles];
        TRTRNN_KEEP_LOOP
        for (int first = part * kStride; first < length; first += kParts * kStride) {
            const auto column = [&](int slice) {
                return first + slice * kPerSlice<T> + quad * kPerLane<T>;
            };
            F fragments;
            fragments.fill([&](int band, int slice) { return load_band(band, column(slice)); });
            uint4 words[kTiles][kSlices];
            TRTRNN_UNROLL
            for (int i = 0; i < kTiles * kSlices; ++i) {
                const int tile = i / kSlices, slice = i % kSlices;
                words[tile][slice] =
                    load_or_zero(message_of(tile * kMmaRows + line), column(slice), length);
            }
            TRTRNN_UNROLL
            for (int tile = 0; tile < kTiles; ++tile)
                if (tile == 0 || tile * kMmaRows < rows)
                    fragments.multiply([&](int slice) { return words[tile][slice]; }, sums[tile]);
        }
        TRTRNN_UNROLL
        for (int tile = 0; tile < kTiles; ++tile)
            sums[tile].read([&](int group, int sum, int n, float value) {
                result(partial, tile, group, sum, n) = value;
            });
    }

    // A lane has the results that the tensor cores would give it, and so needs no other lane.
    template <class Load>
    TRTRNN_INLINE void on_plain_cores(Load load_band, Partial& partial) const {
        using Elements = Raw<T, kPerLane<T>>;
        using Widened = Pack<S, kPerLane<T>>;
        S sums[2 * kTiles][kBands] = {};
        TRTRNN_KEEP_LOOP
        for (int first = part * kPerLane<T>; first < weights.inputs;
             first += kParts * kPerLane<T>) {
            Widened bands[kBands];
            TRTRNN_UNROLL
            for (int band = 0; band < kBands; ++band)
                bands[band] = __builtin_bit_cast(Elements, load_band(band, first));
            TRTRNN_UNROLL
            for (int r = 0; r < 2 * kTiles; ++r) {
                if (r >= 2 && r / 2 * kMmaRows >= rows) break;
                const T* const row = message_of(r / 2 * kMmaRows + quad * 2 + r % 2);
                const Widened in = *reinterpret_cast<const Elements*>(row + first);
                TRTRNN_UNROLL
                for (int i = 0; i < kBands * kPerLane<T>; ++i)
                    sums[r][i % kBands] += bands[i % kBands][i / kBands] * in[i / kBands];
            }
        }
        TRTRNN_UNROLL
        for (int i = 0; i < 2 * kTiles * kBands; ++i) {
            const int r = i / kBands, band = i % kBands;
            result(partial, r / 2, band / P::kSums, band % P::kSums, r % 2) = sums[r][band];
        }
    }

    TRTRNN_INLINE S& result(Partial& partial, int tile, int group, int sum, int n) const {
        return partial
            .values[part][sum][tile * kMmaRows + quad * 2 + n][own_unit + group * 8 + line];
    }
};

// The grid is (tiles, directions), with the tiles of one group of units adjacent, so that its
// weights leave memory once. Messages are (direction, batch, pitch).
template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(kStepwiseThreads, 1)
    stepwise(const __grid_constant__ P phase, const Weights<P> weights, int64_t round,
             const T* message_in, T* message_out, int pitch) {
    using Product = StepwiseProduct<P>;
    using L = Lanes<typename P::Scalar>;
    constexpr int kRowsAtOnce = kStepwiseThreads / kStepwiseUnits,
                  kCells = Product::kRows / kRowsAtOnce;
    auto& partial = shared_memory<typename Product::Partial>();
    const uint32_t down = divide_up(phase.batch, Product::kRows);
    const int direction = blockIdx.y, block_unit = blockIdx.x / down * kStepwiseUnits;
    const int64_t first_row = int64_t(blockIdx.x % down) * Product::kRows;
    const int64_t start = (direction * phase.batch + first_row) * pitch;
    const int rows = int(std::min<int64_t>(phase.batch - first_row, +Product::kRows));

    const int unit = block_unit + threadIdx.x % kStepwiseUnits;
    const auto row = [&](int cell) {
        return cell * kRowsAtOnce + int(threadIdx.x) / kStepwiseUnits;
    };
    const auto exists = [&](int cell) { return row(cell) < rows && unit < phase.hidden; };
    // The cells' inputs arrive during the product.
    UnitState<P, L> states[kCells];
    Position<int64_t> positions[kCells];
    TRTRNN_UNROLL
    for (int i = 0; i < kCells; ++i) {
        const Site site{first_row + row(i), direction * phase.hidden + unit, direction};
        if (exists(i)) positions[i] = states[i].load(phase, L{}, site, round);
    }

    if (phase.multiplies(round))
        Product{weights, message_in + start, pitch, rows, direction, block_unit}(partial);
    __syncthreads();

    TRTRNN_UNROLL
    for (int i = 0; i < kCells; ++i) {
        Values<typename L::Real, P::kSums> sums{};
        if (phase.multiplies(round)) sums = partial.total(row(i), unit - block_unit);
        const auto sent = states[i].step(phase, sums);
        T* const to = message_out + start + int64_t(row(i)) * pitch + unit;
        TRTRNN_UNROLL
        for (int k = 0; k < P::kSent; ++k)
            if (row(i) < rows) L{}.store(to + k * padded_units(phase.hidden), sent[k]);
        if (exists(i)) states[i].store(phase, L{}, positions[i], round);
    }
}

}  // namespace trtrnn::cuda
