#include "cells/qrnn.h"
#include "cuda/launch.cuh"

namespace trtrnn {

template void run_on_cuda<KernelOf<QrnnForward>>(const Call&);
template void run_on_cuda<KernelOf<QrnnBackward>>(const Call&);

}  // namespace trtrnn
