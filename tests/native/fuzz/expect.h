// The fuzzer's assertions. A failure aborts, so that the seed is reported.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/trtrnn.h"

extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const void*, size_t),
                                                         void (*)(const void*));

namespace fuzz {

inline void expect(bool holds, const char* claim, const char* detail = "") {
    if (holds) return;
    std::fprintf(stderr, "Expected that %s. %s\n", claim, detail);
    std::abort();
}

// Calls a function of the C interface, and returns whether it succeeded. A failure must give a
// message.
template <class Function, class... Arguments>
bool accepts(Function function, Arguments... arguments) {
    trtrnn_error error{};
    const bool accepted = function(arguments..., &error) == TRTRNN_OK;
    expect(accepted || error.message[0], "a refusal has a message");
    return accepted;
}

// Returns how many blocks the process has allocated since the first call of this function.
inline int64_t allocations() {
    static int64_t count = 0;
    static const int installed = __sanitizer_install_malloc_and_free_hooks(
        [](const void*, size_t) { ++count; }, [](const void*) {});
    expect(installed, "AddressSanitizer can count allocations");
    return count;
}

}  // namespace fuzz
