#include "core/cpu_level.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/error.h"

namespace trtrnn {
namespace {

CpuLevel highest_allowed() {
    const char* cap = std::getenv("TRTRNN_CPU_LEVEL");
    if (!cap || !*cap) return CpuLevel::avx512;
    for (const CpuLevel level : {CpuLevel::baseline, CpuLevel::avx2, CpuLevel::avx512})
        if (std::strcmp(cap, name_of(level)) == 0) return level;
    fail(TRTRNN_FAILED, "TRTRNN_CPU_LEVEL must be avx512, avx2 or baseline, got '", cap, "'");
}

CpuLevel highest_built_up_to(CpuLevel limit) {
    constexpr CpuLevel kBuilt[] = {TRTRNN_BUILT_LEVELS};
    const CpuLevel* above = std::ranges::upper_bound(kBuilt, limit);
    if (above == kBuilt)
        fail(TRTRNN_FAILED, "this build has no CPU kernels for ", name_of(limit),
             ". Build every level with: make install");
    return above[-1];
}

// Returns whether this CPU can run the level's ExactDot. Any can run its portable twin.
bool runs_exact_dot([[maybe_unused]] CpuLevel level) {
#ifdef __x86_64__
    if (level == CpuLevel::baseline) return true;
    if (level == CpuLevel::avx512) return __builtin_cpu_supports("avx512vnni");
    // Older compilers cannot ask about AVX-VNNI by name.
    unsigned features = 0, unused = 0;
    return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return true;
#endif
}

struct Choice {
    CpuLevel level;
    bool exact_dot;
};

// The environment is read once, so that no call mixes two choices.
const Choice& choice() {
    static const Choice made = [] {
        const CpuLevel level =
            highest_built_up_to(std::min(best_supported_level(), highest_allowed()));
        const char* no_vnni = std::getenv("TRTRNN_NO_VNNI");
        const bool refused = no_vnni && std::strcmp(no_vnni, "1") == 0;
        return Choice{level, !refused && runs_exact_dot(level)};
    }();
    return made;
}

}  // namespace

CpuLevel cpu_level() { return choice().level; }

bool has_exact_dot() { return choice().exact_dot; }

const char* name_of(CpuLevel level) {
    static constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
    return kNames[int(level)];
}

}  // namespace trtrnn
