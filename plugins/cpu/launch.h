// This file connects kernels to the CPU schedules. The build instantiates `run_on_cpu` for each
// kernel and each instruction set.
#pragma once

#include "core/op.h"
#include "cpu/columns.h"
#include "cpu/dense.h"
#include "cpu/layer.h"
#include "cpu/tile.h"

namespace trtrnn {

template <class Kernel, CpuLevel level>
void run_on_cpu(const Call& call) {
    Kernel::with_cell(call, [&]<class Cell>(CellType<Cell>) { cpu::run(Cell(call), call); });
}

}  // namespace trtrnn
