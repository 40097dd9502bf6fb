// Runs a grid as one fiber for each thread, in an order that a seed shuffles.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace simt {

// Returns what went wrong, or nothing. Blocks run one after another unless `together`.
std::string run_grid(dim3 grid, dim3 block, bool together, unsigned seed,
                     const std::function<void()>& thread);

}  // namespace simt
