// These are the layers of LSTM, GRU and Elman. The biases are in the products already, so the cells
// get zeros for them.
#pragma once

#include "cells/elman.h"
#include "cells/gru.h"
#include "cells/layer_layout.h"
#include "cells/lstm.h"

namespace trtrnn {

// Unlike the addition of a positive zero, that of a negative one is optimized away.
template <class R, int kCount>
TRTRNN_INLINE Values<R, kCount> no_biases() {
    Values<R, kCount> zeros;
    TRTRNN_UNROLL
    for (int k = 0; k < kCount; ++k) zeros[k] = -0.f;
    return zeros;
}

struct LstmGates : LayerPhase<kLstmGates> {
    static constexpr int kCarried = 1;

    explicit LstmGates(const Call&) {}

    template <class R>
    TRTRNN_INLINE R update(auto, Coord, int64_t, LayerUnit<R, 4>& unit) const {
        Values<R, 1> c{unit.carried[0]}, h;
        LstmForward<float, true>::step(no_biases<R, 4>(), unit.input, unit.recurrent, c, h);
        unit.carried[0] = c[0];
        return h[0];
    }
};

struct LstmProjection : LayerPhase<1> {
    static constexpr bool kTakesInput = false;
    // The op has no port bias_hr, so the product has no bias.
    static constexpr Name kWeight = "weight_hr", kScale = "scale_hr", kBias = "bias_hr";
    static constexpr Name kUnits = "proj_size";

    explicit LstmProjection(const Call&) {}

    template <class R>
    TRTRNN_INLINE R update(auto, Coord, int64_t, LayerUnit<R, 1>& unit) const {
        return unit.recurrent[0];
    }
};

struct GruGates : LayerPhase<kGruGates> {
    explicit GruGates(const Call&) {}

    template <class R>
    TRTRNN_INLINE R update(auto, Coord, int64_t, LayerUnit<R, 3>& unit) const {
        Values<R, 1> h{unit.h}, unused;
        GruForward<float>::step(no_biases<R, 4>(), unit.input, unit.recurrent, h, unused);
        return h[0];
    }
};

// Without linear_before_reset, this first phase gives r h, and carries z to the second.
struct GruReset : LayerPhase<2> {
    static constexpr int kLayerGates = kGruGates, kCarried = 1;

    explicit GruReset(const Call&) {}

    template <class R>
    TRTRNN_INLINE R update(auto, Coord, int64_t, LayerUnit<R, 2>& unit) const {
        Values<R, 1> h{unit.h}, reset_h;
        unit.carried[0] =
            GruResetForward<float>::step(no_biases<R, 2>(), unit.input, unit.recurrent, h, reset_h)
                .z;
        return reset_h[0];
    }
};

struct GruCandidate : LayerPhase<1> {
    static constexpr int kLayerGates = kGruGates, kFirstGate = 2, kCarried = 1;

    explicit GruCandidate(const Call&) {}

    template <class L, class R>
    TRTRNN_INLINE R update(L, Coord, int64_t, LayerUnit<R, 1>& unit) const {
        using Cell = GruCandidateForward<float>;
        Values<R, 1> h{unit.h}, unused;
        Cell::step(R(-0.f), Cell::Fetched<L>{unit.input[0], unit.carried[0]}, unit.recurrent, h,
                   unused);
        return h[0];
    }
};

struct ElmanGate : LayerPhase<1> {
    Activation activation;

    explicit ElmanGate(const Call& call) : activation(Activation(call.attribute("activation"))) {}

    template <class R>
    TRTRNN_INLINE R update(auto, Coord, int64_t, LayerUnit<R, 1>& unit) const {
        return activate(activation, unit.input[0] + unit.recurrent[0]);
    }
};

struct LstmLayerKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        if (plan.attribute("proj_size")) return visit(CellType<Layer<LstmGates, LstmProjection>>{});
        visit(CellType<Layer<LstmGates>>{});
    }
};

struct GruLayerKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        if (plan.attribute("linear_before_reset")) return visit(CellType<Layer<GruGates>>{});
        visit(CellType<Layer<GruReset, GruCandidate>>{});
    }
};

struct ElmanLayerKernel {
    template <class Visit>
    static void with_cell(const Plan&, Visit&& visit) {
        visit(CellType<Layer<ElmanGate>>{});
    }
};

}  // namespace trtrnn
