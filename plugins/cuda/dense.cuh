// Chooses the GPU schedule of a dense cell, from what the device can hold.
#pragma once

#include "cuda/one_block.cuh"
#include "cuda/polling.cuh"
#include "cuda/stepwise.cuh"

namespace trtrnn::cuda {

template <class First, class... Rest>
void run_stepwise(const Phases<First, Rest...>& cell, const Call& call,
                  const DenseWorkspace& layout) {
    using T = typename First::Element;
    using S = typename First::Scalar;
    const First& lead = cell.first;
    Packed<T> packed[2];
    T* room = DenseWorkspace::at<T>(call.workspace, layout.matrices);
    cell.each([&](const auto& phase, int index) {
        packed[index] = enqueue_pack(phase, call, room, true);
        room += packed[index].offset(phase.directions, 0);
    });
    S* said = DenseWorkspace::at<S>(call.workspace, layout.messages);
    S* heard = said + lead.directions * lead.batch * layout.message_pitch;
    for (int64_t round = 0; round <= lead.steps; ++round)
        cell.each([&]<class P>(const P& phase, int index) {
            const Grid grid{
                divide_up(phase.batch, kStepwiseRows<S>) * divide_up(phase.hidden, kWarp),
                phase.directions};
            enqueue(stepwise<P>, grid, kStepwiseThreads, call, phase, packed[index], round, heard,
                    said, layout.message_pitch);
            std::swap(heard, said);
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
    const int together = across * phase.directions <= capacity ? phase.directions : 1;
    // Blocks that share a multiprocessor gain nothing, and more of them poll.
    const int64_t down = std::clamp<int64_t>(multiprocessors() / (across * together), 1,
                                             divide_up(phase.batch, kMmaRows));

    const Packed<T> packed = enqueue_pack(phase, call, room, false);
    T* const wire = DenseWorkspace::at<T>(call.workspace, layout.messages);
    const int64_t bytes =
        phase.directions * (phase.steps + 1) * phase.batch * packed.inputs * sizeof(T);
    check(cudaMemsetAsync(wire, kUnwritten & 0xFF, bytes, stream_of(call)));
    for (int first = 0; first < phase.directions; first += together)
        if (!enqueue_cooperative(kernel, {across, down, together}, kPollingThreads, call, phase,
                                 packed, wire, first))
            return false;
    return true;
}

template <class P>
bool try_persistent(const P& phase, const Call& call, const DenseWorkspace& layout) {
    using T = typename P::Element;
    T* const room = DenseWorkspace::at<T>(call.workspace, layout.matrices);
    const int64_t units = padded_units(phase.hidden), bytes = units * sizeof(T);
    if (device_attribute(cudaDevAttrComputeCapabilityMajor) < 8) return false;
    if (units <= OneBlock<P>::kMostUnits) {
        enqueue(one_block<P>, {divide_up(phase.batch, kMmaRows), phase.directions},
                int(units / OneBlock<P>::kUnitsInWarp * kWarp), call, phase,
                enqueue_pack(phase, call, room, false));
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
    if (cell.first.batch == 0) return;
    const DenseWorkspace layout(call);
    if constexpr (sizeof...(Rest) == 0 && sizeof(typename First::Element) <= 4)
        if (try_persistent(cell.first, call, layout)) return;
    // Every schedule starts from the initial state, so one that was refused halfway does no harm.
    run_stepwise(cell, call, layout);
}

}  // namespace trtrnn::cuda
