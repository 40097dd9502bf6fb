// This is the CPU schedule of dense cells.
//
// A stage is one phase of one iteration. Threads that split the units must all finish a stage
// before any starts the next. Stages write their vectors to two exchange buffers alternately.
#pragma once

#include "cells/dense_contract.h"
#include "cpu/phase.h"
#include "cpu/work_split.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

template <class P>
int64_t packed_size(const P& phase) {
    return tiles_of(phase).offset(phase.directions, 0);
}

// Packs the weights of all phases, one after another.
template <class... P, class T>
void pack_all(const Phases<P...>& cell, const Call& call, int64_t threads, T* packed) {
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
    using T = typename Phases<P...>::First::Element;
    using S = State<T>;
    static_assert((PhaseTraits<P, PairLanes<S>>::kChecked && ...));
    const auto& first = cell.first();
    if (call.preparing) return pack_all(cell, call, 1, DenseWorkspace::at<T>(call.preparing, 0));
    if (first.batch == 0) return;

    int64_t size = 0, packed_offsets[sizeof...(P)];
    cell.each([&](const auto& phase, int index) {
        packed_offsets[index] = size;
        size += packed_size(phase);
    });
    const int64_t weights = size / first.directions;
    const WorkSplit split(call.executor, {.steps = first.steps,
                                          .batch = first.batch,
                                          .directions = first.directions,
                                          .weights = weights,
                                          .weight_bytes = weights * int64_t(sizeof(T))});
    const DenseWorkspace layout = cell.workspace_layout(call);
    T* packed = call.executor.prepared ? DenseWorkspace::at<T>(call.executor.prepared, 0) : nullptr;
    if (!packed && layout.packs)
        pack_all(cell, call, split.threads,
                 packed = DenseWorkspace::at<T>(call.workspace, layout.weights));

    S* const exchange = DenseWorkspace::at<S>(call.workspace, layout.exchange);
    const int64_t pitch = layout.exchange_pitch;
    split.run(call.executor, [&](const RowRange& range, Member& member) {
        const auto buffer = [&](int64_t stage) {
            return exchange +
                   (range.direction * 2 + stage % 2) *
                       (first.batch * pitch + DenseWorkspace::kCpuExchangeGap / sizeof(S));
        };
        for (int64_t iteration = 0; iteration <= first.steps; ++iteration)
            cell.each([&](const auto& phase, int index) {
                const int64_t stage = iteration * cell.kCount + index;
                member.stage(iteration % 2, [&](int part) {
                    run_phase(phase, PhaseTask<T>{iteration, range.direction, range.first,
                                                  range.end, part, split.parts,
                                                  packed ? packed + packed_offsets[index] : nullptr,
                                                  buffer(stage + 1), buffer(stage), pitch});
                });
            });
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
