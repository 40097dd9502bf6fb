#include "cells/lstm.h"

#include "cpu/launch.h"

namespace trtrnn {

template void run_on_cpu<LstmForwardKernel, cpu::kLevel>(const Call&);
template void run_on_cpu<LstmBackwardKernel, cpu::kLevel>(const Call&);

}  // namespace trtrnn
