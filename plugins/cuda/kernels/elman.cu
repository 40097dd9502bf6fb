#include "cells/elman.h"
#include "cuda/launch.cuh"

namespace trtrnn {

template void run_on_cuda<ElmanForwardKernel>(const Call&);
template void run_on_cuda<ElmanBackwardKernel>(const Call&);

}  // namespace trtrnn
