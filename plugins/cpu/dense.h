// The CPU schedule of dense cells. Threads split the directions, then the batch, and where rows
// are few the units, so that each core multiplies by weights that stay in its own cache.
#pragma once

#include "cells/dense_workspace.h"
#include "cpu/team.h"
#include "cpu/turn.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Multiplications that repay waking a thread, and those in one turn that repay a barrier.
constexpr int64_t kDenseGrain = 128 << 10, kTurnGrain = 24 << 10;

// How many rows a thread must have, to read all the weights without their traffic setting the time.
constexpr int64_t rows_to_hide(int64_t weight_bytes) {
    return weight_bytes <= 128 << 10 ? 1 : weight_bytes <= 256 << 10 ? 4 : 16;
}

template <class P>
int64_t packed_size(const P& phase) {
    return tiles_of(phase).offset(phase.directions, 0);
}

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
    const auto& lead = cell.first;
    using S = typename std::decay_t<decltype(lead)>::Scalar;
    if (call.preparing) return pack_all(cell, call, 1, DenseWorkspace::at<S>(call.preparing, 0));
    if (lead.batch == 0) return;

    int64_t size = 0;
    cell.each([&](const auto& phase, int) { size += packed_size(phase); });
    const int64_t weights = size / lead.directions, uses = lead.steps * lead.batch;
    const int64_t threads =
        useful_threads(call.executor, std::min(uses, kDenseGrain) * size, kDenseGrain);
    const DenseWorkspace layout(call);
    S* packed = call.executor.prepared ? DenseWorkspace::at<S>(call.executor.prepared, 0) : nullptr;
    if (!packed && layout.packs)
        pack_all(cell, call, threads,
                 packed = DenseWorkspace::at<S>(call.workspace, layout.matrices));

    const int64_t wanted = std::max<int64_t>(threads / lead.directions, 1);
    const int64_t least_rows = rows_to_hide(weights * sizeof(S));
    const int64_t bands = std::clamp<int64_t>(lead.batch / least_rows, 1, wanted);
    const int64_t team_count = lead.directions * bands;
    const int64_t most_parts =
        std::clamp<int64_t>(Teams::kMostPartsInAll / team_count, 1, Teams::kMostParts);
    const int parts = int(std::clamp<int64_t>(
        std::min(wanted / bands, std::min(lead.batch / bands, kTurnGrain) * weights / kTurnGrain),
        1, most_parts));
    Teams teams(team_count, parts);

    S* const messages = DenseWorkspace::at<S>(call.workspace, layout.messages);
    const int64_t pitch = layout.message_pitch;
    parallel_for(call.executor, threads, team_count * parts, [&](int64_t task) {
        const int64_t team = task / parts, band = team % bands;
        const int direction = int(team / bands);
        const auto message = [&](int64_t turn) {
            return messages + (direction * 2 + turn % 2) *
                                  (lead.batch * pitch + DenseWorkspace::kCpuMessageGap / sizeof(S));
        };
        teams.serve(
            team, int(task % parts), parts, (lead.steps + 1) * cell.kCount,
            [&](int64_t turn, int part) {
                cell.each([&](const auto& phase, int index) {
                    if (index != turn % cell.kCount) return;
                    take_turn(phase,
                              Turn<S>{turn / cell.kCount, direction, share(lead.batch, bands, band),
                                      share(lead.batch, bands, band + 1), part, parts,
                                      packed && index ? packed + packed_size(lead) : packed,
                                      message(turn + 1), message(turn), pitch});
                });
            });
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
