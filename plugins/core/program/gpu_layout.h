// This file lays out a program's workspace on a GPU.
#pragma once

#include "core/program/cell.h"

namespace trtrnn::program {

inline size_t gpu_workspace_bytes(const Plan&) { return 0; }

}  // namespace trtrnn::program
