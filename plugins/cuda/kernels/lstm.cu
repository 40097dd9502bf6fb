#include "cells/lstm.h"
#include "cuda/launch.cuh"

namespace trtrnn {

template void run_on_cuda<LstmForwardKernel>(const Call&);
template void run_on_cuda<LstmBackwardKernel>(const Call&);

}  // namespace trtrnn
