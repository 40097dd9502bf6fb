// The CPU schedule of dense cells. Threads split the directions, then the batch, and where rows
// are few the units, so that each core multiplies by weights that stay in its own cache.
#pragma once

#include <vector>

#include "cells/dense_workspace.h"
#include "cpu/product.h"
#include "cpu/team.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Multiplications that repay waking a thread, and those in one turn that repay a barrier.
constexpr int64_t kDenseGrain = 128 << 10, kTurnGrain = 24 << 10;
// Weights up to this size stay in L2, so every thread may read them all for a row or two.
constexpr int64_t kCachedWeightBytes = 256 << 10;
// Larger ones must serve this many rows in each thread, or their traffic sets the time.
constexpr int64_t kRowsToHideWeights = 16;
// Up to this many rows in all steps, packing the weights costs more than it saves.
constexpr int64_t kUnpackedRows = 2;

// Lanes that only ask the cache for what they are told to load or store.
template <class S>
struct Prefetcher {
    using Real = Vec<S>;

    TRTRNN_INLINE Real load(const void* from) const {
        __builtin_prefetch(from);
        return 0;
    }
    TRTRNN_INLINE void store(void* to, Real) const { __builtin_prefetch(to, 1); }
};

template <class P>
Tiles<typename P::Element, P::kSums> tiles_of(const P& phase) {
    return {phase.matrix, phase.hidden};
}

template <class P>
int64_t packed_size(const P& phase) {
    return tiles_of(phase).offset(phase.directions, 0);
}

template <class S>
struct Turn {
    int64_t round;
    int direction;
    int64_t first_row, end_row;
    int part, parts;
    const S *packed, *heard;  // messages are (batch, pitch)
    S* said;
    int64_t pitch;
};

template <class P, class S>
TRTRNN_FLATTEN void take_turn(const P& phase, const Turn<S> turn) {
    const auto tiles = tiles_of(phase);
    constexpr int kColumns = decltype(tiles)::kColumns, kRows = kMostRows<kColumns>;
    const int64_t first = share(tiles.count(), turn.parts, turn.part),
                  end = share(tiles.count(), turn.parts, turn.part + 1);
    const int64_t all_rows = turn.end_row - turn.first_row, chunks = divide_up(all_rows, kRows);
    const int64_t t = phase.time_of(turn.round, turn.direction);

    for (int64_t i = first; i < end; ++i) {
        // Back and forth: a turn starts on the weights that the last one left in the cache.
        const int64_t tile = turn.round % 2 ? first + end - 1 - i : i;
        for (int64_t chunk = 0, row = turn.first_row; chunk < chunks; ++chunk) {
            const int rows = int(divide_up(turn.end_row - row, chunks - chunk));
            const auto site = [&](int r, int64_t unit) {
                return Site{row + r, turn.direction * phase.hidden + unit, turn.direction};
            };
            if (!phase.is_extra(turn.round))
                for (int r = 0; r < rows; ++r)
                    tiles.for_units(tile, [&](auto, int, int64_t unit) {
                        phase.fetch(Prefetcher<S>{}, site(r, unit), t);
                        phase.blank(Prefetcher<S>{}, site(r, unit), t);
                    });

            Vec<S> sums[kRows * kColumns];
            const S* const heard = turn.heard + row * turn.pitch;
            if (!phase.multiplies(turn.round)) {
                std::fill_n(sums, rows * kColumns, Vec<S>(0));
            } else if (turn.packed) {
                multiply<kColumns>(rows, turn.packed + tiles.offset(turn.direction, tile),
                                   phase.matrix.inputs(), heard, turn.pitch, sums);
            } else {
                for (int r = 0; r < rows; ++r)
                    tiles.multiply_unpacked(turn.direction, tile, heard + r * turn.pitch,
                                            sums + r * kColumns);
            }

            for (int r = 0; r < rows; ++r)
                tiles.for_units(tile, [&]<class L>(L lanes, int vector, int64_t unit) {
                    Values<Vec<S>, P::kSums> own;
                    for (int k = 0; k < P::kSums; ++k)
                        own[k] = sums[r * kColumns + vector * P::kSums + k];
                    Player<P, L> player{};
                    player.join(phase, lanes, site(r, unit), turn.round);
                    const auto sent = player.play(phase, lanes, site(r, unit), turn.round, own);
                    phase.keep(lanes, site(r, unit), player.carried);
                    for (int k = 0; k < P::kSent; ++k)
                        lanes.store(turn.said + (row + r) * turn.pitch + k * phase.hidden + unit,
                                    sent[k]);
                });
            row += rows;
        }
    }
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
    if (!packed && uses > kUnpackedRows)
        pack_all(cell, call, threads,
                 packed = DenseWorkspace::at<S>(call.workspace, layout.matrices));

    const int64_t wanted = std::max<int64_t>(threads / lead.directions, 1);
    const int64_t least_rows =
        weights * int64_t(sizeof(S)) <= kCachedWeightBytes ? 1 : kRowsToHideWeights;
    const int64_t bands = std::clamp<int64_t>(lead.batch / least_rows, 1, wanted);
    const int parts = int(std::clamp<int64_t>(
        std::min(wanted / bands, std::min(lead.batch / bands, kTurnGrain) * weights / kTurnGrain),
        1, Team::kMostParts));
    std::vector<Team> teams(lead.directions * bands);

    S* const messages = DenseWorkspace::at<S>(call.workspace, layout.messages);
    const int64_t pitch = layout.message_pitch;
    parallel_for(call.executor, threads, teams.size() * parts, [&](int64_t task) {
        const int64_t team = task / parts, band = team % bands;
        const int direction = int(team / bands);
        const auto message = [&](int64_t turn) {
            return messages + (direction * 2 + turn % 2) * lead.batch * pitch;
        };
        teams[team].serve(
            int(task % parts), parts, (lead.steps + 1) * cell.kCount, [&](int64_t turn, int part) {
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
