// This file rounds a row of activations to bytes, for a product with int8 weights. Each row has a
// scale of its own, so it affects no other row, and a sequence may be cut anywhere.
#pragma once

#include "cpu/memory.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// This header is followed by the row's bytes. A byte b stands for `scale * b + centre`.
struct QuantizedRow {
    // The scale is NaN if the row holds a NaN or an infinity.
    float scale, centre;
    // A dot product that starts from this cancels what the weights' offset adds to it.
    uint32_t correction;
    uint32_t unused;

    const int8_t* bytes() const { return reinterpret_cast<const int8_t*>(this + 1); }
};

// Writes a QuantizedRow to `to`, and up to one vector beyond its end.
void quantize_row(const float* from, int64_t count, float* to);

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
