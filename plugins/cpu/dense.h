// This is the CPU schedule of dense cells. Threads split the directions first, then the batch. If
// there are few rows they also split the units, so that each core multiplies by weights that stay
// in its own cache.
//
// A stage is one phase of one iteration. Threads that split the units must all finish a stage
// before any starts the next. Stages write their vectors to two exchange buffers alternately.
#pragma once

#include "cells/dense_contract.h"
#include "cpu/phase.h"
#include "cpu/thread_group.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Waking a thread pays off from kDenseGrain multiplications in all, and sharing a stage with it
// from kStageGrain in that stage.
constexpr int64_t kDenseGrain = 128 << 10, kStageGrain = 24 << 10;

// Returns how many batch rows a thread needs for its arithmetic to outlast reading all the weights.
constexpr int64_t least_rows_for(int64_t weight_bytes) {
    return weight_bytes <= 128 << 10 ? 1 : weight_bytes <= 256 << 10 ? 4 : 16;
}

template <class P>
int64_t packed_size(const P& phase) {
    return tiles_of(phase).offset(phase.directions, 0);
}

// Packs the weights of all phases, one after another.
template <class... P, class S>
void pack_all(const Phases<P...>& cell, const Call& call, int64_t threads, S* packed) {
    cell.each([&](const auto& phase, int) {
        const auto tiles = tiles_of(phase);
        parallel_for(call.executor, threads, phase.directions * tiles.count(), [&](int64_t i) {
            tiles.pack(int(i / tiles.count()), i % tiles.count(), packed);
        });
        packed += packed_size(phase);
    });
}

template <class... P>
void run(const Phases<P...>& cell, const Call& call) {
    static_assert(check_dense_cell<P...>());
    using S = typename Phases<P...>::First::Scalar;
    static_assert((PhaseTraits<P, PairLanes<S>>::kChecked && ...));
    const auto& first = cell.first();
    if (call.preparing) return pack_all(cell, call, 1, DenseWorkspace::at<S>(call.preparing, 0));
    if (first.batch == 0) return;

    int64_t size = 0, packed_offsets[sizeof...(P)];
    cell.each([&](const auto& phase, int index) {
        packed_offsets[index] = size;
        size += packed_size(phase);
    });
    const int64_t weights = size / first.directions, uses = first.steps * first.batch;
    const int64_t threads =
        useful_threads(call.executor, std::min(uses, kDenseGrain) * size, kDenseGrain);
    const DenseWorkspace layout = cell.workspace_layout(call);
    S* packed = call.executor.prepared ? DenseWorkspace::at<S>(call.executor.prepared, 0) : nullptr;
    if (!packed && layout.packs)
        pack_all(cell, call, threads,
                 packed = DenseWorkspace::at<S>(call.workspace, layout.weights));

    const int64_t wanted = std::max<int64_t>(threads / first.directions, 1);
    const int64_t least_rows = least_rows_for(weights * sizeof(S));
    const int64_t row_ranges = std::clamp<int64_t>(first.batch / least_rows, 1, wanted);
    const int64_t group_count = first.directions * row_ranges;
    const int64_t most_parts = std::clamp<int64_t>(ThreadGroups::kMostPartsInAll / group_count, 1,
                                                   ThreadGroups::kMostParts);
    const int parts = int(std::clamp<int64_t>(
        std::min(wanted / row_ranges,
                 std::min(first.batch / row_ranges, kStageGrain) * weights / kStageGrain),
        1, most_parts));
    ThreadGroups groups(group_count, parts);

    S* const exchange = DenseWorkspace::at<S>(call.workspace, layout.exchange);
    const int64_t pitch = layout.exchange_pitch;
    parallel_for(call.executor, threads, group_count * parts, [&](int64_t task) {
        const int64_t group = task / parts, row_range = group % row_ranges;
        const int direction = int(group / row_ranges);
        const auto buffer = [&](int64_t stage) {
            return exchange +
                   (direction * 2 + stage % 2) *
                       (first.batch * pitch + DenseWorkspace::kCpuExchangeGap / sizeof(S));
        };
        groups.run(
            group, int(task % parts), parts, (first.steps + 1) * cell.kCount,
            [&](int64_t stage, int part) {
                cell.each([&](const auto& phase, int index) {
                    if (index != stage % cell.kCount) return;
                    run_phase(phase,
                              PhaseTask<S>{stage / cell.kCount, direction,
                                           share(first.batch, row_ranges, row_range),
                                           share(first.batch, row_ranges, row_range + 1), part,
                                           parts, packed ? packed + packed_offsets[index] : nullptr,
                                           buffer(stage + 1), buffer(stage), pitch});
                });
            });
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
