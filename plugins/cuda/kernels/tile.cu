#include "cells/tile.h"
#include "cuda/launch.cuh"

namespace trtrnn {

template void run_on_cuda<KernelOf<TileForward>>(const Call&);
template void run_on_cuda<KernelOf<TileBackward>>(const Call&);

}  // namespace trtrnn
