#include "cells/forget_mult.h"
#include "cuda/launch.cuh"

namespace trtrnn {

template void run_on_cuda<KernelOf<ForgetMultForward>>(const Call&);
template void run_on_cuda<KernelOf<ForgetMultBackward>>(const Call&);

}  // namespace trtrnn
