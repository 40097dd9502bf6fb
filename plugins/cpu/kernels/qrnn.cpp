#include "cells/qrnn.h"

#include "cpu/launch.h"

namespace trtrnn {

template void run_on_cpu<KernelOf<QrnnForward>, cpu::kLevel>(const Call&);
template void run_on_cpu<KernelOf<QrnnBackward>, cpu::kLevel>(const Call&);

}  // namespace trtrnn
