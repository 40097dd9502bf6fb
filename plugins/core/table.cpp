#include "core/op.h"

namespace trtrnn {

// Each is declared in its own file under ops/.
extern const Op kSruRecurrence, kSruTraining, kSruBackward;
extern const Op kForgetMultRecurrence, kForgetMultTraining, kForgetMultBackward;
extern const Op kQrnnRecurrence, kQrnnTraining, kQrnnBackward;
extern const Op kTileCopies, kTileBackward;
extern const Op kLstmRecurrence, kLstmTraining, kLstmBackward;
extern const Op kGruRecurrence, kGruTraining, kGruBackward;
extern const Op kElmanRecurrence, kElmanTraining, kElmanBackward;

std::span<const Op* const> op_table() {
    static constexpr const Op* kTable[] = {
        &kSruRecurrence,      &kSruTraining,        &kSruBackward,    &kForgetMultRecurrence,
        &kForgetMultTraining, &kForgetMultBackward, &kQrnnRecurrence, &kQrnnTraining,
        &kQrnnBackward,       &kTileCopies,         &kTileBackward,   &kLstmRecurrence,
        &kLstmTraining,       &kLstmBackward,       &kGruRecurrence,  &kGruTraining,
        &kGruBackward,        &kElmanRecurrence,    &kElmanTraining,  &kElmanBackward,
    };
    return kTable;
}

const Op& table_entry(const trtrnn_op* op) {
    for (const Op* entry : op_table())
        if (entry == op) return *entry;
    fail(TRTRNN_INVALID_ARGUMENT, "op must come from trtrnn_op_at");
}

}  // namespace trtrnn
