// The scheduler runs a grid with one fiber for each GPU thread, in an order that a seed shuffles.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace simt {

// Returns a description of the fault, or an empty string. Blocks run one after another unless
// `together` is set.
std::string run_grid(dim3 grid, dim3 block, bool together, unsigned seed,
                     const std::function<void()>& thread);

}  // namespace simt
