// Chooses the GPU schedule of a dense cell, from what the device can hold.
#pragma once

#include "cuda/one_block.cuh"
#include "cuda/polling.cuh"
#include "cuda/stepwise.cuh"

namespace trtrnn::cuda {

template <class First, class... Rest>
void run_stepwise(const Phases<First, Rest...>& cell, const Call& call,
                  const DenseWorkspace& layout) {
    if (call.only_asks("stepwise")) return;
    using T = typename First::Element;
    const First& lead = cell.first;
    T* room = DenseWorkspace::at<T>(call.workspace, layout.matrices);
    std::tuple<Weights<First>, Weights<Rest>...> weights;
    cell.each([&]<class P>(const P& phase, int) {
        std::get<Weights<P>>(weights) = weights_for(phase, call, phase.steps, room);
    });
    T* message_out = DenseWorkspace::at<T>(call.workspace, layout.messages);
    T* message_in = message_out + lead.directions * lead.batch * layout.message_pitch;
    for (int64_t round = 0; round <= lead.steps; ++round)
        cell.each([&]<class P>(const P& phase, int) {
            const int64_t tiles = divide_up(phase.batch, StepwiseProduct<P>::kRows) *
                                  divide_up(phase.hidden, kStepwiseUnits);
            enqueue(stepwise<P>, {tiles, phase.directions}, kStepwiseThreads, call, phase,
                    std::get<Weights<P>>(weights), round, message_in, message_out,
                    int(layout.message_pitch));
            std::swap(message_in, message_out);
        });
}

// Returns false if the blocks cannot all be on the device at once. The weights take
// 16 * kGroups * kDepth registers in each thread of an LSTM.
template <int kGroups, int kDepth, class P, class T>
bool try_polling(const P& phase, const Call& call, const DenseWorkspace& layout, T* room) {
    constexpr auto kernel = polling<P, kGroups, kDepth * P::kSent>;
    const int64_t across = padded_units(phase.hidden) / (8 * kGroups);
    const int64_t capacity = cooperative_capacity(kernel, kPollingThreads);
    if (across > capacity) return false;
    if (call.only_asks("polling")) return true;

    const int together = across * phase.directions <= capacity ? phase.directions : 1;
    const int64_t blocks = across * together;
    // A turn is shortest with 8 rows, and a multiprocessor to itself. A batch that is too large for
    // that goes through in as few turns as possible.
    const int64_t unshared =
        std::max<int64_t>(std::min<int64_t>(multiprocessors(), capacity) / blocks, 1);
    const int rows = phase.batch <= unshared * kMmaRows ? kMmaRows : kPollingRows;
    const int64_t down = std::min(capacity / blocks, divide_up(phase.batch, rows));

    const Weights<P> weights = weights_for(phase, call, 1, room);
    T* const exchange = DenseWorkspace::at<T>(call.workspace, layout.messages);
    const int64_t messages = phase.directions * (phase.steps + 1) * phase.batch;
    check(cudaMemsetAsync(exchange, kUnwritten & 0xFF,
                          messages * weights.message_length() * sizeof(T), stream_of(call)));
    for (int first = 0; first < phase.directions; first += together)
        if (!enqueue_cooperative(kernel, {across, down, together}, kPollingThreads, call, phase,
                                 weights, exchange, first, uint32_t(rows)))
            return false;
    return true;
}

template <class P>
bool try_persistent(const P& phase, const Call& call, const DenseWorkspace& layout) {
    using T = typename P::Element;
    T* room = DenseWorkspace::at<T>(call.workspace, layout.matrices);
    const int64_t units = padded_units(phase.hidden), bytes = units * sizeof(T);
    // The kernel's own target decides, since a newer GPU also runs what was compiled for an older.
    if (compiled_for(one_block<P>) < kMmaFrom<T>) return false;
    const int64_t exchanged = phase.directions * (phase.steps + 1) * phase.batch * P::kSent * units;
    if (std::max(call.most_elements(), exchanged) > kMost32BitElements) return false;

    if (units <= OneBlock<P>::kMostUnits) {
        if (!call.only_asks("one_block"))
            enqueue(one_block<P>, {divide_up(phase.batch, kOneBlockRows), phase.directions},
                    int(units / OneBlock<P>::kUnitsInWarp * kWarp), call, phase,
                    weights_for(phase, call, 1, room));
        return true;
    }
    // One slice for each warp covers 512 bytes of units.
    if (bytes <= 512) return try_polling<2, 1>(phase, call, layout, room);
    if (bytes <= 1024) return try_polling<2, 2>(phase, call, layout, room);
    // 768 units are too common to multiply by a quarter of zeros.
    if constexpr (sizeof(T) == 2)
        if (bytes <= 1536) return try_polling<2, 3>(phase, call, layout, room);
    if (bytes <= 2048) return try_polling<2, 4>(phase, call, layout, room);
    if constexpr (sizeof(T) == 4)
        if (bytes <= DenseWorkspace::kMostResidentBytes)
            return try_polling<1, 6>(phase, call, layout, room);
    return false;
}

template <class First, class... Rest>
void run(const Phases<First, Rest...>& cell, const Call& call) {
    if (cell.first.batch == 0) return void(call.only_asks("none"));
    const DenseWorkspace layout(call);
    if constexpr (sizeof...(Rest) == 0 && sizeof(typename First::Element) <= 4)
        if (try_persistent(cell.first, call, layout)) return;
    // Every schedule starts from the initial state, so one that was refused halfway does no harm.
    run_stepwise(cell, call, layout);
}

}  // namespace trtrnn::cuda
