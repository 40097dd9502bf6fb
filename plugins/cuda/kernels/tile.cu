#include "cells/tile.h"
#include "cuda/launch.cuh"

namespace trtrnn {

int cuda_version() { return CUDART_VERSION; }

template void run_on_cuda<KernelOf<TileForward>>(const Call&);
template void run_on_cuda<KernelOf<TileBackward>>(const Call&);

}  // namespace trtrnn
