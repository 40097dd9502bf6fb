// This file chooses the schedule of a layer, and divides it among threads.
#pragma once

#include "cpu/layer_by_rows.h"
#include "cpu/layer_by_units.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Returns whether vectors across rows leave fewer lanes idle than vectors across units do. The
// length plays no part, so that chunks of a sequence round as the whole does.
inline bool is_faster_by_rows(const LayerLayout& layout) {
    if (!layout.is_small) return false;
    if (const char* e = std::getenv("BYROWS")) return *e == '1';
    return false;
}

template <class... P>
void run(const Layer<P...>& cell, const Call& call) {
    using Cell = Layer<P...>;
    static_assert(LayerLayout::kMostParts == Member::kMostParts);
    const LayerLayout& layout = call.memo<LayerLayout>();
    if (call.preparing)
        return pack_layer<P...>(call, layout, DenseWorkspace::at<char>(call.preparing, 0));
    if (layout.batch == 0) return;
    float* const workspace = DenseWorkspace::at<float>(call.workspace, 0);
    char* const packed = DenseWorkspace::at<char>(
        call.executor.prepared ? call.executor.prepared : workspace + layout.packed, 0);
    if (!call.executor.prepared) pack_layer<P...>(call, layout, packed);

    const LayerTensors tensors(call, layout);
    const int64_t element = size_of(layout.packed_type);
    const int64_t chunk_steps = layout.chunk_rows / layout.batch;
    Workload work{.steps = layout.steps,
                  .batch = layout.batch,
                  .directions = layout.directions,
                  .weights = layout.weights * std::max<int64_t>(element, 2) / 4,
                  .weight_bytes = layout.weights * element,
                  .steps_per_stage = Cell::kRecurrent ? 1 : chunk_steps,
                  .most_parts = divide_up(layout.phases[0].units, kTileUnits)};
    if constexpr (Cell::kRecurrent)
        if (is_faster_by_rows(layout)) {
            constexpr int kRows = ByRows<Cell>::kRows;
            const int64_t blocks = divide_up(layout.batch, kRows);
            return parallel_for(call.executor, WorkSplit(call.executor, work).threads,
                                layout.directions * blocks, [&](int64_t task) {
                                    const int64_t first = task % blocks * kRows;
                                    const RowRange range{int(task / blocks), first,
                                                         std::min(first + kRows, layout.batch)};
                                    ByRows<Cell>(cell, layout, tensors, packed, range).run();
                                });
        }
    work.most_rows = LayerLayout::kChunkRows;
    const WorkSplit split(call.executor, work);
    split.run(call.executor, [&](const RowRange& range, Member& member) {
        ByUnits<Cell>(cell, layout, tensors, packed, workspace, range, split.parts).run(member, call.is_odd);
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
