// A kernel is a struct whose `with_cell(plan, visit)` picks the cell type that suits a plan's
// element type and attributes, and calls `visit(CellType<Cell>{})`. A launcher then constructs the
// cell from the call and runs it. The op table sizes the workspace from the same type.
//
// The build compiles, for the CPU and for CUDA, every kernel that a header in this folder declares
// at the start of a line as `struct <Name>ForwardKernel` or `struct <Name>BackwardKernel`. It
// compiles a `struct <Name>LayerKernel` for the CPU alone.
#pragma once

#include "core/plan.h"

namespace trtrnn {

template <class Cell>
struct CellType {};

// This is the kernel of a cell whose only template argument is the element type.
template <template <class> class Cell>
struct KernelFor {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        with_type(plan.dtype(), [&]<class T>(T) { visit(CellType<Cell<T>>{}); });
    }
};

}  // namespace trtrnn
