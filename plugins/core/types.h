// The element types, and the switch from a run-time type to a template argument.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/trtrnn.h"

namespace trtrnn {

// The 16-bit types are only for storage. Arithmetic on a T is done in State<T>.
struct Half {
    uint16_t bits;
};
struct BFloat16 {
    uint16_t bits;
};

template <class T>
using State = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr int64_t size_of(int32_t dtype) {
    if (dtype == TRTRNN_INT8) return 1;
    if (dtype == TRTRNN_FLOAT64) return 8;
    return dtype == TRTRNN_FLOAT16 || dtype == TRTRNN_BFLOAT16 ? 2 : 4;
}

constexpr int64_t divide_up(int64_t count, int64_t group) { return (count + group - 1) / group; }

constexpr int64_t round_up(int64_t count, int64_t group) { return divide_up(count, group) * group; }

// Returns the first item of part i when `count` items are split evenly into `parts` parts.
constexpr int64_t share(int64_t count, int64_t parts, int64_t i) {
    return count / parts * i + (i < count % parts ? i : count % parts);
}

// Calls work(T{}), where T is the C++ type of `dtype`, which must be a floating-point type.
template <class Work>
void with_type(int32_t dtype, Work&& work) {
    switch (dtype) {
        case TRTRNN_FLOAT16: return work(Half{});
        case TRTRNN_BFLOAT16: return work(BFloat16{});
        case TRTRNN_FLOAT64: return work(double{});
        default: return work(float{});
    }
}

}  // namespace trtrnn
