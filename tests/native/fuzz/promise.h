// How the fuzzer holds the core to its word.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/trtrnn.h"

namespace fuzz {

inline void expect(bool holds, const char* promise, const char* detail = "") {
    if (holds) return;
    std::fprintf(stderr, "Broken promise: %s. %s\n", promise, detail);
    std::abort();
}

// Calls a function of the C interface.
template <class Function, class... Arguments>
bool accepts(Function function, Arguments... arguments) {
    trtrnn_error error{};
    const bool accepted = function(arguments..., &error) == TRTRNN_OK;
    expect(accepted || error.message[0], "a refusal has a message");
    return accepted;
}

}  // namespace fuzz
