// These are the layers of SRU and QRNN. They have no recurrent product, and their cells add the
// biases.
#pragma once

#include "cells/layer_layout.h"
#include "cells/qrnn.h"
#include "cells/sru.h"

namespace trtrnn {

// A fourth plane is the projected skip connection.
template <int kPlanes>
struct SruPlanes : LayerPhase<kPlanes> {
    static constexpr bool kRecurrent = false, kInterleaved = true;
    static constexpr int kCarried = 1;

    SruInputs<float, false> cell;

    explicit SruPlanes(const Call& call) : cell(call, false) {}

    template <class R>
    TRTRNN_INLINE R update(auto lanes, Coord coord, int64_t t, LayerUnit<R, kPlanes>& unit) const {
        const auto& u = unit.input;
        const R skip = kPlanes == 4 ? u[kPlanes - 1] : cell.skip.load_or_zero(lanes, t, coord);
        const auto constants = cell.constants(lanes, coord);
        const auto step = cell.prepare(constants, SruFetched<R>{{u[0], u[1], u[2]}, skip, {}});
        const R before = unit.carried[0], after = step.transition.apply(before);
        unit.carried[0] = after;
        return cell.output(constants, step, before, after);
    }
};

// The second carried value is the rounding error of c.
template <int kGates>
struct QrnnPooling : LayerPhase<kGates> {
    static constexpr bool kRecurrent = false;
    static constexpr int kCarried = 2;

    QrnnForward<float> cell;

    explicit QrnnPooling(const Call& call) : cell(call) {}

    template <class L, class R>
    TRTRNN_INLINE R update(L lanes, Coord coord, int64_t t, LayerUnit<R, kGates>& unit) const {
        const QrnnForward<float>::Fetched<L> in{
            {unit.input[0], unit.input[1], unit.input[kGates - 1]},
            cell.forget_scale.load_or_zero(lanes, t, coord)};
        const auto step = cell.prepare(cell.constants(lanes, coord), in);
        const auto [c, error] =
            step.transition.apply(Compensated<R>{unit.carried[0], unit.carried[1]});
        unit.carried = {c, error};
        return step.o * c;
    }
};

struct SruLayerKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        if (SruSkip(plan.attribute("skip")) == SruSkip::projected)
            return visit(CellType<Layer<SruPlanes<4>>>{});
        visit(CellType<Layer<SruPlanes<3>>>{});
    }
};

struct QrnnLayerKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        if (plan.attribute("output_gate")) return visit(CellType<Layer<QrnnPooling<3>>>{});
        visit(CellType<Layer<QrnnPooling<2>>>{});
    }
};

}  // namespace trtrnn
