// The list of all ops. Each is defined in a file under ops/.
#include <vector>

#include "core/op.h"

namespace trtrnn {
namespace {

void add(std::vector<const Op*>& ops, const Op& op) { ops.push_back(&op); }

void add(std::vector<const Op*>& ops, const Recurrence& cell) {
    ops.insert(ops.end(), {&cell.node, &cell.training, &cell.backward});
}

}  // namespace

// Declares a definition from ops/ and adds it to the list, so that it is named only once here.
#define TRTRNN_ADD(Type, name) \
    extern const Type name;    \
    add(ops, name)

static std::vector<const Op*> all_ops() {
    std::vector<const Op*> ops;
    TRTRNN_ADD(Recurrence, kSru);
    TRTRNN_ADD(Recurrence, kForgetMult);
    TRTRNN_ADD(Recurrence, kQrnn);
    TRTRNN_ADD(Recurrence, kLstm);
    TRTRNN_ADD(Recurrence, kGru);
    TRTRNN_ADD(Recurrence, kElman);
    TRTRNN_ADD(Op, kTileCopies);
    TRTRNN_ADD(Op, kTileBackward);
    TRTRNN_ADD(Op, kLstmLayer);
    TRTRNN_ADD(Op, kGruLayer);
    TRTRNN_ADD(Op, kElmanLayer);
    TRTRNN_ADD(Op, kSruLayer);
    TRTRNN_ADD(Op, kQrnnLayer);
    TRTRNN_ADD(Op, kCellRecurrence);
    TRTRNN_ADD(Op, kCellLayer);
    TRTRNN_ADD(Op, kCellSequences);
    return ops;
}

std::span<const Op* const> op_table() {
    static const auto table = all_ops();
    return table;
}

}  // namespace trtrnn
