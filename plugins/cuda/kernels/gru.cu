#include "cells/gru.h"
#include "cuda/launch.cuh"

namespace trtrnn {

template void run_on_cuda<GruForwardKernel>(const Call&);
template void run_on_cuda<GruBackwardKernel>(const Call&);

}  // namespace trtrnn
