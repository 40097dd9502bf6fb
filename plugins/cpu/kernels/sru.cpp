#include "cells/sru.h"

#include "cpu/launch.h"

namespace trtrnn {

template void run_on_cpu<SruForwardKernel, cpu::kLevel>(const Call&);
template void run_on_cpu<SruBackwardKernel, cpu::kLevel>(const Call&);

}  // namespace trtrnn
