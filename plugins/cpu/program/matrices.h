// This file packs a program's matrices, and multiplies by them in whichever type they have.
#pragma once

#include "core/program/cell.h"
#include "cpu/program/instructions.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Threads divide a matrix by its panels, which they count through all its blocks.
struct PanelShare {
    int part = 0, parts = 1;
};

class Matrices {
public:
    // Products read the call's own weights if `packed` is null.
    Matrices(const Call& call, char* packed)
        : call_(call),
          cell_(program::Cell::of(call)),
          type_(call.memo<program::CpuLayout>().weight_type),
          packed_(packed) {}

    void pack(PanelShare share) const;

    // Runs a product on the first `rows` rows. See Product for `backwards`.
    template <class S>
    void multiply(const Instruction& product, const Regions<S>& regions, int64_t rows,
                  PanelShare share, bool backwards) const;

private:
    template <class W>
    const W* source_of(const program::StoredMatrix& matrix) const {
        return call_.data_at<const W>(cell_.weight_port(matrix.slot)) + matrix.offset;
    }

    const Call& call_;
    const program::Cell& cell_;
    const int32_t type_;
    char* const packed_;
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
