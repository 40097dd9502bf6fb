// A warp's weights in its registers, and their product with 8 rows of a message on tensor cores.
#pragma once

#include "cuda/dense_weights.cuh"

namespace trtrnn::cuda {

constexpr int kMmaRows = 8;  // of the batch

// The first compute capability whose tensor cores take this type.
template <class T>
constexpr int kMmaFrom = std::is_same_v<T, Half> ? 75 : 80;

// Where this is false the persistent kernels are empty, and must not be chosen.
template <class T>
TRTRNN_INLINE bool has_mma() {
    return target() >= kMmaFrom<T>;
}

// kGroups groups of 8 units, over kSlices slices of the inputs. A sum ignores the order of its
// terms, so a lane takes 16 adjacent bytes of both operands, and no shuffling into the
// instruction's own order is needed.
template <class P, int kGroups, int kSlices>
struct Fragments {
    using T = typename P::Element;
    // A band is one sum of one group. An instruction takes two.
    static constexpr int kBands = kGroups * P::kSums;

    // Each pair of bands has two accumulators, which halves the chain of dependent instructions.
    struct Accumulators {
        float values[(kBands + 1) / 2][2][4] = {};

        // Calls take(group, sum, n, value) with the results for unit lane / 4 of each group, and
        // row lane % 4 * 2 + n.
        template <class Take>
        TRTRNN_INLINE void read(Take take) const {
            TRTRNN_UNROLL
            for (int i = 0; i < 2 * kBands; ++i) {
                const int band = i / 2, n = i % 2;
                const auto& [first, second] = values[band / 2];
                const int here = i % 4, there = is_single(band) ? 2 + n : here;
                take(band / P::kSums, band % P::kSums, n, first[here] + second[there]);
            }
        }
    };

    uint4 weights[kBands][kSlices];

    // The row of a band that this lane holds.
    static TRTRNN_INLINE const T* row(const Weights<P>& of, int direction, int first_unit,
                                      int band) {
        const int unit = first_unit + band / P::kSums * 8 + threadIdx.x % kWarp / 4;
        return of.row(direction, band % P::kSums, unit);
    }

    // `load(band, slice)` is this lane's inputs.
    template <class Load>
    TRTRNN_INLINE void fill(Load load) {
        TRTRNN_UNROLL
        for (int i = 0; i < kBands * kSlices; ++i)
            weights[i / kSlices][i % kSlices] = load(i / kSlices, i % kSlices);
    }

    // `column(slice)` is where this lane's inputs start.
    template <class Column>
    TRTRNN_INLINE void load(const Weights<P>& from, int direction, int first_unit, Column column) {
        from.with_loader([&](auto load) {
            fill([&](int band, int slice) {
                return load(row(from, direction, first_unit, band), column(slice));
            });
        });
    }

    // `message(slice)` is this lane's inputs, of row lane / 4.
    template <class Message>
    TRTRNN_INLINE void multiply(Message message, Accumulators& sums) const {
        TRTRNN_UNROLL
        for (int band = 0; band < kBands; band += 2) {
            auto& [first, second] = sums.values[band / 2];
            TRTRNN_UNROLL
            for (int slice = 0; slice < kSlices; ++slice) {
                const uint4 top = weights[band][slice], in = message(slice);
                if (is_single(band)) {
                    accumulate(first, {top.x, top.z, top.y, top.w}, {in.x, in.y});
                    accumulate(second, {top.x, top.z, top.y, top.w}, {in.z, in.w});
                } else {
                    const uint4 bottom = weights[(band + 1) % kBands][slice];
                    accumulate(first, {top.x, bottom.x, top.y, bottom.y}, {in.x, in.y});
                    accumulate(second, {top.z, bottom.z, top.w, bottom.w}, {in.z, in.w});
                }
            }
        }
    }

private:
    // A band without a partner. Zeros in the partner's place would double its registers, so its
    // second half goes there, and each instruction gives one half that counts.
    static constexpr bool is_single(int band) { return kBands % 2 && band == kBands - 1; }

    // float32 takes three TF32 products, which restores its accuracy.
    static TRTRNN_INLINE void accumulate(float (&sums)[4], uint4 a, uint2 b) {
        if constexpr (sizeof(T) == 4) {
            mma<T>(sums, {tf32_rest(a.x), tf32_rest(a.y), tf32_rest(a.z), tf32_rest(a.w)}, b);
            mma<T>(sums, a, {tf32_rest(b.x), tf32_rest(b.y)});
        }
        mma<T>(sums, a, b);
    }
};

// The sums of a block's units and rows, of which kParts warps each give a part.
template <class S, int kParts, int kSums, int kRows, int kUnits>
struct PartialSums {
    S values[kParts][kSums][kRows][kUnits + 4];  // 4 more avoid bank conflicts

    TRTRNN_INLINE Values<Pack<S, 1>, kSums> total(int row, int unit) const {
        Values<Pack<S, 1>, kSums> sums;
        TRTRNN_UNROLL
        for (int k = 0; k < kSums; ++k) {
            S sum = values[0][k][row][unit];
            TRTRNN_UNROLL
            for (int part = 1; part < kParts; ++part) sum += values[part][k][row][unit];
            sums[k] = sum;
        }
        return sums;
    }
};

}  // namespace trtrnn::cuda
