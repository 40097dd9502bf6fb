// These are the GPU schedules of a program.
#pragma once

#include "core/program/gpu_layout.h"

namespace trtrnn::cuda {

inline void run(const program::Cell&, const Call&) {
    fail(TRTRNN_FAILED, "this build cannot run a program on a GPU. Run it on the CPU.");
}

}  // namespace trtrnn::cuda
