#include "core/cpu_level.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/error.h"

namespace trtrnn {
namespace {

CpuLevel best_level() {
#ifdef TRTRNN_WITH_X86_LEVELS
    // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
        return wide ? CpuLevel::avx512 : CpuLevel::avx2;
    }
#endif
    return CpuLevel::baseline;
}

CpuLevel highest_allowed() {
    const char* cap = std::getenv("TRTRNN_CPU_LEVEL");
    if (!cap || !*cap) return CpuLevel::avx512;
    for (const CpuLevel level : {CpuLevel::baseline, CpuLevel::avx2, CpuLevel::avx512})
        if (std::strcmp(cap, name_of(level)) == 0) return level;
    fail(TRTRNN_FAILED, "TRTRNN_CPU_LEVEL must be avx512, avx2 or baseline, got '", cap, "'");
}

}  // namespace

CpuLevel cpu_level() {
    static const CpuLevel level = std::min(best_level(), highest_allowed());
    return level;
}

const char* name_of(CpuLevel level) {
    static constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
    return kNames[int(level)];
}

}  // namespace trtrnn
