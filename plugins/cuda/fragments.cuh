// A warp holds its weights in registers as tensor-core fragments, and multiplies them by 8 batch
// rows at a time.
#pragma once

#include "cuda/dense_weights.cuh"

namespace trtrnn::cuda {

// One tensor-core instruction takes this many batch rows.
constexpr int kMmaRows = 8;

// This is the first compute capability whose tensor cores take type T.
template <class T>
constexpr int kMmaFrom = std::is_same_v<T, Half> ? 75 : 80;

// Tells whether this code may use tensor cores for T. Without them the one-block and polling
// kernels are empty, and must not be chosen.
template <class T>
TRTRNN_INLINE bool has_mma() {
    return target() >= kMmaFrom<T>;
}

// This holds the weights of kGroups groups of 8 units, for kSlices slices (of 64 bytes) of the
// inputs. The order of a sum's terms is free, so a lane takes 16 adjacent bytes of both operands,
// and nothing is shuffled into the instruction's own order.
template <class P, int kGroups, int kSlices>
struct Fragments {
    using T = typename P::Element;
    // A panel is the weights of one gate of one group. An instruction takes two panels.
    static constexpr int kPanels = kGroups * P::kGates;

    // Each pair of panels has two accumulators, which halves the chain of dependent instructions.
    struct Accumulators {
        float values[(kPanels + 1) / 2][2][4] = {};

        // Calls take(group, gate, n, value) with each of this lane's results. They belong to unit
        // lane / 4 of the group, and to batch row lane % 4 * 2 + n.
        template <class Take>
        TRTRNN_INLINE void read(Take take) const {
            TRTRNN_UNROLL
            for (int i = 0; i < 2 * kPanels; ++i) {
                const int panel = i / 2, n = i % 2;
                const auto& [first, second] = values[panel / 2];
                const int here = i % 4, there = is_unpaired(panel) ? 2 + n : here;
                take(panel / P::kGates, panel % P::kGates, n, first[here] + second[there]);
            }
        }
    };

    uint4 weights[kPanels][kSlices];

    // Returns the row of a panel that this lane holds.
    static TRTRNN_INLINE const T* row(const WeightsOf<P>& of, int direction, int first_unit,
                                      int panel) {
        const int unit = first_unit + panel / P::kGates * 8 + threadIdx.x % kWarp / 4;
        return of.row(direction, panel % P::kGates, unit);
    }

    // Fills the registers from load(panel, slice), which returns this lane's 16 bytes.
    template <class Load>
    TRTRNN_INLINE void fill(Load load) {
        TRTRNN_UNROLL
        for (int i = 0; i < kPanels * kSlices; ++i)
            weights[i / kSlices][i % kSlices] = load(i / kSlices, i % kSlices);
    }

    // Loads the weights. column(slice) gives the input at which this lane's 16 bytes start.
    template <class Column>
    TRTRNN_INLINE void load(const WeightsOf<P>& from, int direction, int first_unit,
                            Column column) {
        from.with_loader([&](auto load) {
            fill([&](int panel, int slice) {
                return load(row(from, direction, first_unit, panel), column(slice));
            });
        });
    }

    // Adds the product to `sums`. h_in(slice) returns this lane's 16 bytes of batch row lane / 4.
    template <class Input>
    TRTRNN_INLINE void multiply(Input h_in, Accumulators& sums) const {
        TRTRNN_UNROLL
        for (int panel = 0; panel < kPanels; panel += 2) {
            auto& [first, second] = sums.values[panel / 2];
            TRTRNN_UNROLL
            for (int slice = 0; slice < kSlices; ++slice) {
                const uint4 top = weights[panel][slice], in = h_in(slice);
                if (is_unpaired(panel)) {
                    accumulate(first, {top.x, top.z, top.y, top.w}, {in.x, in.y});
                    accumulate(second, {top.x, top.z, top.y, top.w}, {in.z, in.w});
                } else {
                    const uint4 bottom = weights[(panel + 1) % kPanels][slice];
                    accumulate(first, {top.x, bottom.x, top.y, bottom.y}, {in.x, in.y});
                    accumulate(second, {top.z, bottom.z, top.w, bottom.w}, {in.z, in.w});
                }
            }
        }
    }

private:
    // With an odd number of panels, the last has no partner. Zeros in the partner's place would
    // double its registers. So its own second half goes there, and half of each instruction's
    // results are used.
    static constexpr bool is_unpaired(int panel) { return kPanels % 2 && panel == kPanels - 1; }

    // float32 takes three TF32 products, which restores its accuracy.
    static TRTRNN_INLINE void accumulate(float (&sums)[4], uint4 a, uint2 b) {
        if constexpr (sizeof(T) == 4) {
            mma<T>(sums, {tf32_rest(a.x), tf32_rest(a.y), tf32_rest(a.z), tf32_rest(a.w)}, b);
            mma<T>(sums, a, {tf32_rest(b.x), tf32_rest(b.y)});
        }
        mma<T>(sums, a, b);
    }
};

// This shared memory collects the products of a block's rows and units. Each of kParts warps stores
// its partial sums, and `total` adds them up.
template <class S, int kParts, int kGates, int kRows, int kUnits>
struct PartialSums {
    // The 4 extra columns avoid bank conflicts.
    S values[kParts][kGates][kRows][kUnits + 4];

    TRTRNN_INLINE Values<Pack<S, 1>, kGates> total(int row, int unit) const {
        Values<Pack<S, 1>, kGates> sums;
        TRTRNN_UNROLL
        for (int k = 0; k < kGates; ++k) {
            S sum = values[0][k][row][unit];
            TRTRNN_UNROLL
            for (int part = 1; part < kParts; ++part) sum += values[part][k][row][unit];
            sums[k] = sum;
        }
        return sums;
    }
};

}  // namespace trtrnn::cuda
