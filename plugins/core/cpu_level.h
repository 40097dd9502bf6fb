// The CPU kernels are compiled for several instruction sets, called levels. This picks one.
#pragma once

namespace trtrnn {

enum class CpuLevel { baseline, avx2, avx512 };

// The build defines this as the list of levels for which it compiles the kernels.
#ifndef TRTRNN_BUILT_LEVELS
#define TRTRNN_BUILT_LEVELS CpuLevel::baseline
#endif

// Returns the highest level whose instructions this CPU has.
inline CpuLevel best_supported_level() {
#ifdef __x86_64__
    // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
        return wide ? CpuLevel::avx512 : CpuLevel::avx2;
    }
#endif
    return CpuLevel::baseline;
}

// Returns the best level of this build that the CPU and the environment variable TRTRNN_CPU_LEVEL
// allow. Throws if there is none, or if that variable holds anything but the name of a level.
CpuLevel cpu_level();

// Returns whether products of bytes add four at a time without saturating. They do with VNNI, with
// Arm's sdot and in portable code, unless the environment variable TRTRNN_NO_VNNI is 1.
bool has_exact_dot();

const char* name_of(CpuLevel level);

}  // namespace trtrnn
