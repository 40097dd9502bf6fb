// The CPU kernels are compiled for several instruction sets, called levels. This picks one.
#pragma once

namespace trtrnn {

enum class CpuLevel { baseline, avx2, avx512 };

// Returns the best level that both the CPU and the environment variable TRTRNN_CPU_LEVEL allow.
// Throws if that variable holds anything but the name of a level.
CpuLevel cpu_level();

const char* name_of(CpuLevel level);

}  // namespace trtrnn
