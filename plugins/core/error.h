// Failures inside the core are exceptions; the C interface turns them into a status and a message.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/trtrnn.h"

namespace trtrnn {

struct Error : std::runtime_error {
    Error(trtrnn_status code, const std::string& message) : runtime_error(message), status(code) {}
    trtrnn_status status;
};

template <class Part>
std::string to_text(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
        return std::to_string(part);
    } else {
        return std::string(part);
    }
}

// Throws an Error whose message is the parts, which are strings or integers, joined together.
template <class... Parts>
[[noreturn]] void fail(trtrnn_status status, const Parts&... parts) {
    throw Error(status, (to_text(parts) + ...));
}

// Throws TRTRNN_INVALID_ARGUMENT unless the condition holds. Only a failure builds the message.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
    if (!condition) fail(TRTRNN_INVALID_ARGUMENT, parts...);
}

}  // namespace trtrnn
