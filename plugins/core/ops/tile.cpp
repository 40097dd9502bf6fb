// This file declares the ports, attributes and shapes of Tile.
#include "cells/tile.h"

#include "core/op.h"

namespace trtrnn {
namespace {

// `reps` has one value for each axis of x.
constexpr trtrnn_attribute_spec kAttributes[] = {{"reps", true, 0, INT64_MAX}};

constexpr trtrnn_port kInputs[] = {{"x", kData}};
constexpr trtrnn_port kOutputs[] = {{"y", kData}};

// Only the shape of x is read.
constexpr trtrnn_port kBackwardInputs[] = {{"x", kData}, {"d_y", kData}};
constexpr trtrnn_port kBackwardOutputs[] = {{"d_x", kData}};

void shapes(Rules& rules) {
    // These labels appear only in error messages.
    static constexpr const char* kLabels[TRTRNN_MAX_RANK] = {
        "axis 0", "axis 1", "axis 2", "axis 3", "axis 4", "axis 5", "axis 6", "axis 7"};
    const auto reps = rules.list("reps");
    // The number of copies must fit in 64 bits even if x is empty, since the kernels compute it.
    int64_t copies = 1;
    for (const int64_t times : reps)
        require(!__builtin_mul_overflow(copies, std::max<int64_t>(times, 1), &copies),
                "the result is too large to index: the product of reps exceeds 64 bits");
    Axis x[TRTRNN_MAX_RANK], y[TRTRNN_MAX_RANK];
    for (size_t a = 0; a < reps.size(); ++a) {
        x[a] = rules.axis(kLabels[a], "x", int(a));
        y[a] = x[a].times(reps[a]);
    }
    rules.tensor("x", std::span(x, reps.size()));
    rules.tensor("y", std::span(y, reps.size()));
    // Other ops treat an absent gradient as zero. This op has no other data, so it requires d_y.
    rules.tensor("d_y", std::span(y, reps.size()));
}

size_t backward_workspace(const Plan& plan) {
    const Tiling tiling(plan);
    const int64_t parts = tile_parts(plan);
    if (parts == 1) return 0;
    return parts * tiling.rows * tiling.run * size_of(role_dtype(kState, plan.dtype()));
}

}  // namespace

extern constexpr Op kTileCopies = make_op({
    .name = "TileCopies",
    .is_node = TRTRNN_PLUGIN_NODE,
    .inputs = kInputs,
    .outputs = kOutputs,
    .attributes = kAttributes,
    .shapes = shapes,
    .run = launch<TileForwardKernel>,
});

extern constexpr Op kTileBackward = make_op({
    .name = "TileBackward",
    .inputs = kBackwardInputs,
    .outputs = kBackwardOutputs,
    .attributes = kAttributes,
    .shapes = shapes,
    .workspace = backward_workspace,
    .run = launch<TileBackwardKernel>,
});

}  // namespace trtrnn
