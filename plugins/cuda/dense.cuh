// This file chooses the GPU schedule of a dense cell, by what the device can hold.
#pragma once

#include "cuda/one_block.cuh"
#include "cuda/polling.cuh"
#include "cuda/stepwise.cuh"

namespace trtrnn::cuda {

// Launches a kernel for each phase of each iteration. They write to two exchange buffers
// alternately.
template <class... P>
void run_stepwise(const Phases<P...>& cell, const Call& call, const DenseWorkspace& layout) {
    if (call.only_asks("stepwise")) return;
    const auto& first = cell.first();
    using T = typename Phases<P...>::First::Element;
    T* packed_weights = DenseWorkspace::at<T>(call.workspace, layout.weights);
    Weights<T, Phases<P...>::First::kBackward> weights[sizeof...(P)];
    cell.each([&](const auto& phase, int index) {
        weights[index] = weights_for(phase, call, phase.steps, packed_weights);
    });
    T* h_out = DenseWorkspace::at<T>(call.workspace, layout.exchange);
    T* h_in = h_out + first.directions * first.batch * layout.exchange_pitch;
    for (int64_t iteration = 0; iteration <= first.steps; ++iteration)
        cell.each([&]<class Current>(const Current& phase, int index) {
            const int64_t tiles = divide_up(phase.batch, StepwiseProduct<Current>::kRows) *
                                  divide_up(phase.hidden, kStepwiseUnits);
            enqueue(stepwise<Current>, {tiles, phase.directions}, kStepwiseThreads, call, phase,
                    weights[index], iteration, h_in, h_out, int(layout.exchange_pitch));
            std::swap(h_in, h_out);
        });
}

// Launches the polling kernel, or returns false if its blocks cannot all run at once.
template <int kGroups, int kDepth, class P, class T>
bool try_polling(const P& phase, const Call& call, const DenseWorkspace& layout,
                 T* packed_weights) {
    constexpr auto kernel = polling<P, kGroups, kDepth * P::kExchanged>;
    const int64_t unit_blocks = padded_units(phase.hidden) / (8 * kGroups);
    const int64_t capacity = cooperative_capacity(kernel, kPollingThreads);
    if (unit_blocks > capacity) return false;
    if (call.only_asks("polling")) return true;

    const int directions_at_once =
        unit_blocks * phase.directions <= capacity ? phase.directions : 1;
    const int64_t blocks = unit_blocks * directions_at_once;
    // A step is fastest when a block has 8 rows, and a multiprocessor to itself. If the batch is
    // too large for that, blocks take 16 rows at a time.
    const int64_t unshared_row_blocks =
        std::max<int64_t>(std::min<int64_t>(multiprocessors(), capacity) / blocks, 1);
    const int rows = phase.batch <= unshared_row_blocks * kMmaRows ? kMmaRows : kPollingRows;
    const int64_t row_blocks = std::min(capacity / blocks, divide_up(phase.batch, rows));

    const WeightsOf<P> weights = weights_for(phase, call, 1, packed_weights);
    T* const exchange = DenseWorkspace::at<T>(call.workspace, layout.exchange);
    const int64_t buffer_rows = phase.directions * (phase.steps + 1) * phase.batch;
    check(cudaMemsetAsync(exchange, kUnwritten & 0xFF,
                          buffer_rows * weights.padded_inputs() * sizeof(T), stream_of(call)));
    for (int first = 0; first < phase.directions; first += directions_at_once)
        if (!enqueue_cooperative(kernel, {unit_blocks, row_blocks, directions_at_once},
                                 kPollingThreads, call, phase, weights, exchange, first,
                                 uint32_t(rows)))
            return false;
    return true;
}

// A phase has this many weights for each pair of units: 4 in an LSTM, forward or backward.
template <class P>
constexpr int kWeightBlocks = P::kGates * P::kExchanged;

// The persistent kernels are sized for an LSTM. With more weights than that, a polling block takes
// half as many units, and the one-block kernel is not used.
template <class P>
constexpr bool kWiderThanLstm = kWeightBlocks<P> > 4;

// Tries polling with kDepth slices in each warp for each exchanged value. Returns false if a thread
// would then need more than 128 registers for its weights, or more than 96 for its inputs.
template <int kMostGroups, int kDepth, class P, class T>
bool try_polling_at_depth(const P& phase, const Call& call, const DenseWorkspace& layout,
                          T* packed_weights) {
    constexpr int kGroups = kWiderThanLstm<P> ? 1 : kMostGroups;
    if constexpr (4 * kGroups * kWeightBlocks<P> * kDepth <= 128 &&
                  4 * P::kExchanged * kDepth <= 96) {
        return try_polling<kGroups, kDepth>(phase, call, layout, packed_weights);
    } else {
        return false;
    }
}

// Runs the whole sequence in one launch that keeps the weights in registers, or returns false.
template <class P>
bool try_persistent(const P& phase, const Call& call, const DenseWorkspace& layout) {
    using T = typename P::Element;
    T* packed_weights = DenseWorkspace::at<T>(call.workspace, layout.weights);
    const int64_t units = padded_units(phase.hidden), bytes = units * sizeof(T);
    // What the kernels were compiled for decides, since a newer GPU also runs code for an older
    // one.
    if (compiled_for(stepwise<P>) < kMmaFrom<T>) return false;
    const int64_t exchanged =
        phase.directions * (phase.steps + 1) * phase.batch * P::kExchanged * units;
    if (std::max(call.most_elements(), exchanged) > kMost32BitElements) return false;

    if constexpr (!kWiderThanLstm<P>)
        if (units <= OneBlock<P>::kMostUnits) {
            if (!call.only_asks("one_block"))
                enqueue(one_block<P>, {divide_up(phase.batch, kOneBlockRows), phase.directions},
                        int(units / OneBlock<P>::kUnitsInWarp * kWarp), call, phase,
                        weights_for(phase, call, 1, packed_weights));
            return true;
        }
    // Each step of depth gives the 8 warps one more slice of 64 bytes, and so covers 512 bytes of
    // h.
    if (bytes <= 512) return try_polling_at_depth<2, 1>(phase, call, layout, packed_weights);
    if (bytes <= 1024) return try_polling_at_depth<2, 2>(phase, call, layout, packed_weights);
    // 768 units are common enough to get a depth of their own. At depth 4, a quarter of the product
    // would be zeros.
    if constexpr (sizeof(T) == 2)
        if (bytes <= 1536) return try_polling_at_depth<2, 3>(phase, call, layout, packed_weights);
    if (bytes <= 2048) return try_polling_at_depth<2, 4>(phase, call, layout, packed_weights);
    if constexpr (sizeof(T) == 4)
        if (bytes <= DenseWorkspace::kMostResidentBytes)
            return try_polling_at_depth<1, 6>(phase, call, layout, packed_weights);
    return false;
}

template <class... P>
void run(const Phases<P...>& cell, const Call& call) {
    static_assert(check_dense_cell<P...>());
    if (cell.first().batch == 0) return void(call.only_asks("none"));
    const DenseWorkspace layout = cell.workspace_layout(call);
    if constexpr (sizeof...(P) == 1 && sizeof(typename Phases<P...>::First::Element) <= 4)
        if (try_persistent(cell.first(), call, layout)) return;
    // Every schedule starts from the initial state, so it does no harm if polling ran one direction
    // before a launch was refused.
    run_stepwise(cell, call, layout);
}

}  // namespace trtrnn::cuda
