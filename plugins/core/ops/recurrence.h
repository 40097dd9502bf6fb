// This file joins a recurrence's two kernels to its entries in the op table.
#pragma once

#include "cells/kernel.h"
#include "core/op.h"

namespace trtrnn {

template <class Kernel>
size_t workspace_bytes_of(const Plan& plan) {
    size_t bytes = 0;
    Kernel::with_cell(plan, [&](auto cell) { bytes = workspace_bytes(cell, plan); });
    return bytes;
}

template <class Kernel>
size_t prepared_bytes_of(const Plan& plan) {
    size_t bytes = 0;
    Kernel::with_cell(plan, [&](auto cell) { bytes = prepared_bytes(cell, plan); });
    return bytes;
}

// Returns a recurrence's entries. Their launchers and workspace sizes all come from the two
// kernels, so a workspace always fits the cell that runs in it.
template <class Forward, class Backward>
consteval Recurrence recurrence_of(RecurrenceSpec spec) {
    spec.forward = launch<Forward>;
    spec.backward = launch<Backward>;
    spec.workspace = workspace_bytes_of<Forward>;
    spec.backward_workspace = workspace_bytes_of<Backward>;
    spec.prepared_bytes = prepared_bytes_of<Forward>;
    return make_recurrence(spec);
}

}  // namespace trtrnn
