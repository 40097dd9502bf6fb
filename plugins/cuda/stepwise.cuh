// The schedule of dense cells that always works: a launch for each turn, with no tensor cores. A
// block owns 32 units and a few rows; its warps share the inputs, then each finishes one row.
#pragma once

#include "cuda/dense_weights.cuh"

namespace trtrnn::cuda {

constexpr int kStepwiseWarps = 8, kStepwiseThreads = kWarp * kStepwiseWarps;

// As many as shared memory holds the partial sums of.
template <class S>
constexpr int kStepwiseRows = 32 / sizeof(S);

template <class S, int kSums>
struct StepwiseShared {
    S partial[kStepwiseWarps][kSums][kStepwiseRows<S>][kWarp];
};

// The grid is (groups of rows * groups of units, directions). Messages are (direction, batch,
// pitch). Left to choose how many blocks share a multiprocessor, ptxas spills to fit one more.
template <class P, class T = typename P::Element, class S = typename P::Scalar>
__global__ void __launch_bounds__(kStepwiseThreads, 2)
    stepwise(const __grid_constant__ P phase, const Packed<T> packed, int64_t round, const S* heard,
             S* said, int64_t pitch) {
    using L = Lanes<S>;
    constexpr int kRows = kStepwiseRows<S>;
    auto& partial = shared_memory<StepwiseShared<S, P::kSums>>().partial;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, direction = blockIdx.y;
    const int64_t across = divide_up(packed.units, kWarp);
    const int64_t first = blockIdx.x / across * kRows, unit = blockIdx.x % across * kWarp + lane;
    const int64_t start = (direction * phase.batch + first) * pitch;

    S own[P::kSums][kRows] = {};
    if (phase.multiplies(round) && unit < phase.hidden) {
        for (int64_t j = warp; j < packed.inputs; j += kStepwiseWarps) {
            S weights[P::kSums];
            TRTRNN_UNROLL
            for (int k = 0; k < P::kSums; ++k)
                weights[k] =
                    widen(packed.data[packed.offset(direction, k) + j * packed.units + unit]);
            TRTRNN_UNROLL
            for (int r = 0; r < kRows; ++r) {
                const S input = first + r < phase.batch ? heard[start + r * pitch + j] : 0;
                TRTRNN_UNROLL
                for (int k = 0; k < P::kSums; ++k) own[k][r] += weights[k] * input;
            }
        }
    }
    TRTRNN_UNROLL
    for (int i = 0; i < P::kSums * kRows; ++i)
        partial[warp][i / kRows][i % kRows][lane] = own[i / kRows][i % kRows];
    __syncthreads();

    const Site site{first + warp, direction * phase.hidden + unit, direction};
    if (warp >= kRows || site.row >= phase.batch || unit >= packed.units) return;
    Values<typename L::Real, P::kSent> sent{};
    if (unit < phase.hidden) {
        Values<typename L::Real, P::kSums> sums{};
        TRTRNN_UNROLL
        for (int i = 0; i < kStepwiseWarps * P::kSums; ++i)
            sums[i % P::kSums] =
                sums[i % P::kSums] + partial[i / P::kSums][i % P::kSums][warp][lane];
        Player<P, L> player{};
        player.join(phase, L{}, site, round);
        sent = player.play(phase, L{}, site, round, sums);
        phase.keep(L{}, site, player.carried);
    }
    TRTRNN_UNROLL
    for (int k = 0; k < P::kSent; ++k)
        L{}.store(said + start + warp * pitch + k * packed.units + unit, sent[k]);
}

}  // namespace trtrnn::cuda
