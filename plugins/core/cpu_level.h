// Which build of the CPU kernels this process runs.
#pragma once

namespace trtrnn {

enum class CpuLevel { baseline, avx2, avx512 };

// Fails if TRTRNN_CPU_LEVEL names no level.
CpuLevel cpu_level();

const char* name_of(CpuLevel level);

}  // namespace trtrnn
