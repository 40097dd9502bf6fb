#include "cells/elman.h"

#include "cpu/launch.h"

namespace trtrnn {

template void run_on_cpu<ElmanForwardKernel, cpu::kLevel>(const Call&);
template void run_on_cpu<ElmanBackwardKernel, cpu::kLevel>(const Call&);

}  // namespace trtrnn
