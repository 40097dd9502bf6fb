// This file chooses the schedule of a layer, and divides it among threads.
#pragma once

#include "cpu/layer_by_rows.h"
#include "cpu/layer_by_units.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Returns whether vectors across rows are faster than vectors across units. The costs count lanes,
// idle ones too, with terms for transposing and for visiting a row that were fitted on Zen 3. The
// length plays no part, so that the chunks of a sequence round as the whole does.
inline bool is_faster_by_rows(const LayerLayout& layout) {
    if (!layout.is_small) return false;
    const int64_t by_rows =
        round_up(layout.batch, kPanel<float>) * (10 * layout.hidden_size + layout.input_size);
    const int64_t by_units = layout.batch * 8 * (round_up(layout.hidden_size, Floats::kLanes) + 3);
    return by_rows < by_units;
}

// Returns the number of float32 weights that take as long as so many of the layer's own.
inline int64_t as_floats(const LayerLayout& layout, int64_t weights) {
    return layout.packed_type == TRTRNN_INT8 ? weights / 2 : weights;
}

inline Workload workload_of(const LayerLayout& layout) {
    // The input weights are read once for each chunk.
    const int64_t read = layout.recurrent_weights + layout.input_weights / layout.chunk_steps;
    return {.steps = layout.steps,
            .batch = layout.batch,
            .directions = layout.directions,
            .weights = as_floats(layout, layout.input_weights + layout.recurrent_weights),
            .weight_bytes = read * size_of(layout.packed_type),
            .steps_per_stage = layout.chunk_steps,
            .most_rows = LayerLayout::kChunkRows};
}

// Returns among how many of a group's parts the units are divided. It is one if the steps are too
// short to repay waiting for each other, and the parts then share only the input product.
inline int unit_parts(const LayerLayout& layout, const WorkSplit& split) {
    const int64_t tiles = divide_up(layout.hidden_size, kTileUnits);
    if (split.parts == 1 || layout.recurrent_weights == 0)
        return int(std::min<int64_t>(split.parts, tiles));
    const int64_t rows = layout.batch / split.ranges;
    // With less than a block of rows for each part, the input product must be divided by units too.
    const bool is_short = layout.chunk_steps * rows < kBlockRows * split.parts;
    const int64_t work =
        rows * as_floats(layout, layout.recurrent_weights + (is_short ? layout.input_weights : 0));
    return int(std::clamp<int64_t>(std::min(work / WorkSplit::kStageGrain, tiles), 1, split.parts));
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
    WorkSplit split(call.executor, workload_of(layout));
    if constexpr (Cell::kRecurrent)
        if (is_faster_by_rows(layout)) {
            constexpr int kRows = ByRows<Cell>::kRows;
            const int64_t blocks = divide_up(layout.batch, kRows);
            return parallel_for(call.executor, split.threads, layout.directions * blocks,
                                [&](int64_t task) {
                                    const int64_t first = task % blocks * kRows;
                                    const RowRange range{int(task / blocks), first,
                                                         std::min(first + kRows, layout.batch)};
                                    ByRows<Cell>(cell, layout, tensors, packed, range).run();
                                });
        }
    const int sharing = unit_parts(layout, split);
    if (sharing > 1) split.parts = sharing;
    split.run(call.executor, [&](const RowRange& range, Member& member) {
        ByUnits<Cell>(cell, layout, tensors, packed, workspace, range, split.parts, sharing > 1)
            .run(member, call.is_odd);
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
