// What the adapters, which see the core through its C interface, have in common.
#pragma once

#include "core/error.h"

namespace trtrnn {

constexpr char kDomain[] = "ai.trtrnn";
constexpr int kDomainVersion = 1;

inline void check(trtrnn_status status, const trtrnn_error& error) {
    if (status != TRTRNN_OK) throw Error(status, error.message);
}

}  // namespace trtrnn
