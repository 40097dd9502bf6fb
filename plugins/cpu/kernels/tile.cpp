#include "cells/tile.h"

#include "cpu/launch.h"

namespace trtrnn {

template void run_on_cpu<KernelOf<TileForward>, cpu::kLevel>(const Call&);
template void run_on_cpu<KernelOf<TileBackward>, cpu::kLevel>(const Call&);

}  // namespace trtrnn
