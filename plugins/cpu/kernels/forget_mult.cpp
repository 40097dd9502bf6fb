#include "cells/forget_mult.h"

#include "cpu/launch.h"

namespace trtrnn {

template void run_on_cpu<KernelOf<ForgetMultForward>, cpu::kLevel>(const Call&);
template void run_on_cpu<KernelOf<ForgetMultBackward>, cpu::kLevel>(const Call&);

}  // namespace trtrnn
