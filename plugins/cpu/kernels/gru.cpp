#include "cells/gru.h"

#include "cpu/launch.h"

namespace trtrnn {

template void run_on_cpu<GruForwardKernel, cpu::kLevel>(const Call&);
template void run_on_cpu<GruBackwardKernel, cpu::kLevel>(const Call&);

}  // namespace trtrnn
