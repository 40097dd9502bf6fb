// Joins kernels to the CPU schedules. Each kernel's file instantiates this for the level at hand.
#pragma once

#include "core/op.h"
#include "cpu/columns.h"
#include "cpu/dense.h"
#include "cpu/tile.h"

namespace trtrnn {

template <class Kernel, CpuLevel level>
void run_on_cpu(const Call& call) {
    Kernel::with_cell(call, [&](const auto& cell) { cpu::run(cell, call); });
}

}  // namespace trtrnn
