#include <vector>

#include "core/op.h"

namespace trtrnn {

// These are defined under ops/.
extern const Recurrence kSru, kForgetMult, kQrnn, kLstm, kGru, kElman;
extern const Op kTileCopies, kTileBackward;

std::span<const Op* const> op_table() {
    static const auto table = [] {
        std::vector<const Op*> ops;
        for (const Recurrence* cell : {&kSru, &kForgetMult, &kQrnn, &kLstm, &kGru, &kElman})
            ops.insert(ops.end(), {&cell->node, &cell->training, &cell->backward});
        ops.insert(ops.end(), {&kTileCopies, &kTileBackward});
        return ops;
    }();
    return table;
}

const Op& table_entry(const trtrnn_op* op) {
    for (const Op* entry : op_table())
        if (entry == op) return *entry;
    fail(TRTRNN_INVALID_ARGUMENT, "op must come from trtrnn_op_at");
}

}  // namespace trtrnn
