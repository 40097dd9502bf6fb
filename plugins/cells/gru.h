// The GRU, as a dense cell. With [r, z, n] = gates + bias_ih, and W and b the blocks of weight_hh
// and bias_hh:
//
//   r = sigmoid(r + W_r h + b_r)        z = sigmoid(z + W_z h + b_z)        h' = n + z (h - n)
//   n = tanh(n + r (W_n h + b_n)) with linear_before_reset, else tanh(n + W_n (r h) + b_n)
//
// The second form needs r before its product, so it has two phases.
#pragma once

#include "cells/dense.h"
#include "cells/dense_workspace.h"

namespace trtrnn {

constexpr int kGruGates = 3;

// What every forward phase has.
template <class T, int kSums, bool kHoldsH>
struct GruForwardPhase : Phase<T, false, kSums, 1, 1, kHoldsH> {
    Gates<const T> gates;
    Biases<State<T>> biases;
    Outputs<T> outputs;
    Gates<T> activated;
    Sequence<T> recurrent_n;  // what W_n gave, with linear_before_reset; otherwise what it took
    State<T>* scratch;

    GruForwardPhase(const Call& call, int first_gate)
        : GruForwardPhase::Phase(call, Matrix<T>::of(call, "weight_hh", kGruGates, first_gate),
                                 {{"h0", "h"}}),
          gates(call, "gates", kGruGates),
          biases(call, kGruGates),
          outputs(call),
          activated(call, "activated", kGruGates),
          recurrent_n(call, "recurrent_n"),
          scratch(DenseWorkspace::at<State<T>>(call.workspace, 0)) {}

    TRTRNN_INLINE State<T>* handed(Site site) const {
        return scratch + site.row * this->width + site.column;
    }

    template <class L, class R>
    TRTRNN_INLINE void update(L lanes, Site site, int64_t t, R& h, R z, R n) const {
        outputs.replace(lanes, site, t, h, n + z * (h - n));
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, Site site, int64_t t) const {
        if constexpr (!kHoldsH) return;
        activated.template store<3>(lanes, t, site, {});
        recurrent_n.store_if_present(lanes, t, site, 0);
        outputs.blank(lanes, site, t);
    }
};

template <class T>
struct GruForward : GruForwardPhase<T, 3, true> {
    explicit GruForward(const Call& call) : GruForward::GruForwardPhase(call, 0) {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 4> constants(L lanes, Site site) const {
        const auto& b = this->biases;
        return {b.both(lanes, site, 0), b.both(lanes, site, 1), b.one(lanes, b.input, site, 2),
                b.one(lanes, b.recurrent, site, 2)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, Site site, int64_t t) const {
        return this->gates.template load<3>(lanes, t, site);
    }

    template <class L, class R, class Fetched>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, const Values<R, 4>& bias,
                            const Fetched& in, const Values<R, 3>& sums, Values<R, 1>& carried,
                            Values<R, 1>&) const {
        const R r = sigmoid(R(in[0]) + bias[0] + sums[0]),
                z = sigmoid(R(in[1]) + bias[1] + sums[1]);
        const R recurrent = sums[2] + bias[3], n = tanh(R(in[2]) + bias[2] + r * recurrent);
        this->activated.template store<3>(lanes, t, site, {r, z, n});
        this->recurrent_n.store_if_present(lanes, t, site, recurrent);
        this->update(lanes, site, t, carried[0], z, n);
    }
};

// Sends r h, and hands z on.
template <class T>
struct GruResetForward : GruForwardPhase<T, 2, false> {
    explicit GruResetForward(const Call& call) : GruResetForward::GruForwardPhase(call, 0) {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 2> constants(L lanes, Site site) const {
        return {this->biases.both(lanes, site, 0), this->biases.both(lanes, site, 1)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, Site site, int64_t t) const {
        return this->gates.template load<2>(lanes, t, site);
    }

    template <class L, class R, class Fetched>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, const Values<R, 2>& bias,
                            const Fetched& in, const Values<R, 2>& sums, Values<R, 1>& carried,
                            Values<R, 1>& sent) const {
        const R r = sigmoid(R(in[0]) + bias[0] + sums[0]),
                z = sigmoid(R(in[1]) + bias[1] + sums[1]);
        this->activated.template store<2>(lanes, t, site, {r, z});
        this->recurrent_n.store_if_present(lanes, t, site, sent[0] = r * carried[0]);
        lanes.store(this->handed(site), z);
    }
};

template <class T>
struct GruCandidateForward : GruForwardPhase<T, 1, true> {
    explicit GruCandidateForward(const Call& call)
        : GruCandidateForward::GruForwardPhase(call, 2) {}

    template <class L>
    TRTRNN_INLINE auto constants(L lanes, Site site) const {
        return this->biases.both(lanes, site, 2);
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, Site site, int64_t t) const {
        return lanes.load(this->gates.at(t, site, 2));
    }

    template <class L, class R>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, R bias, LoadedBy<L, T> in,
                            const Values<R, 1>& sums, Values<R, 1>& carried, Values<R, 1>&) const {
        const R n = tanh(R(in) + bias + sums[0]);
        this->activated.template store<1>(lanes, t, site, {n}, 2);
        this->update(lanes, site, t, carried[0], R(lanes.load(this->handed(site))), n);
    }
};

// What every backward phase has.
template <class T, int kSent, bool kHoldsH>
struct GruBackwardPhase : Phase<T, true, 1, kSent, 1, kHoldsH> {
    Gates<const T> activated;
    Sequence<const T> recurrent_n, entering, d_y;
    Gates<T> d_gates;
    Sequence<T> d_product_n;  // the gradient of what W_n gave
    State<T>* scratch;

    // A second phase finds the gradient of h where the first has left it.
    GruBackwardPhase(const Call& call, int first_gate, int gates)
        : GruBackwardPhase::Phase(
              call, Matrix<T>::of(call, "weight_hh", kGruGates, first_gate).transposed(gates),
              {{kHoldsH ? "d_h" : "d_h0", "d_h0"}}),
          activated(call, "activated", kGruGates),
          recurrent_n(call, "recurrent_n"),
          entering(call, "entering_h"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates", kGruGates),
          d_product_n(call, "d_product_n"),
          scratch(DenseWorkspace::at<State<T>>(call.workspace, 0)) {}

    TRTRNN_INLINE State<T>* handed(Site site) const {
        return scratch + site.row * this->width + site.column;
    }

    template <class L>
    struct Fetched {
        Values<LoadedBy<L, T>, 3> gates;
        LoadedBy<L, T> recurrent_n, h, d_y;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, Site site, int64_t t) const {
        return {activated.template load<3>(lanes, t, site), lanes.load(recurrent_n.at(t, site)),
                lanes.load(entering.at(t, site)), d_y.load_or_zero(lanes, t, site)};
    }

    // Through h' = n + z (h - n): the gradients of z's and n's inputs, and in `d_h` that of h.
    template <class L, class R>
    static TRTRNN_INLINE Values<R, 2> through_update(const Fetched<L>& in, R& d_h) {
        const R z = in.gates[1], n = in.gates[2], whole = d_h + R(in.d_y);
        d_h = whole * z;
        return {d_h * (R(in.h) - n) * (1 - z), whole * (1 - z) * (1 - n * n)};
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, Site site, int64_t t) const {
        if constexpr (!kHoldsH) return;
        d_gates.template store<3>(lanes, t, site, {});
        lanes.store(d_product_n.at(t, site), 0);
    }
};

template <class T>
struct GruBackward : GruBackwardPhase<T, 3, true> {
    explicit GruBackward(const Call& call) : GruBackward::GruBackwardPhase(call, 0, 3) {}

    template <class L, class R, class Fetched>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, NoConstants<R>, const Fetched& in,
                            const Values<R, 1>&, Values<R, 1>& carried, Values<R, 3>& sent) const {
        const auto d = this->through_update(in, carried[0]);
        const R r = in.gates[0], d_z = d[0], d_n = d[1];
        sent = {d_n * R(in.recurrent_n) * r * (1 - r), d_z, d_n * r};
        this->d_gates.template store<3>(lanes, t, site, {sent[0], d_z, d_n});
        lanes.store(this->d_product_n.at(t, site), sent[2]);
    }
};

// Sends the gradient of n's input, and hands on that of z's.
template <class T>
struct GruCandidateBackward : GruBackwardPhase<T, 1, true> {
    explicit GruCandidateBackward(const Call& call)
        : GruCandidateBackward::GruBackwardPhase(call, 0, 2) {}

    template <class L, class R, class Fetched>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, NoConstants<R>, const Fetched& in,
                            const Values<R, 1>&, Values<R, 1>& carried, Values<R, 1>& sent) const {
        const auto d = this->through_update(in, carried[0]);
        this->d_gates.store(lanes, t, site, d, 1);
        lanes.store(this->handed(site), d[0]);
        lanes.store(this->d_product_n.at(t, site), sent[0] = d[1]);
    }
};

template <class T>
struct GruResetBackward : GruBackwardPhase<T, 2, false> {
    explicit GruResetBackward(const Call& call) : GruResetBackward::GruBackwardPhase(call, 2, 1) {}

    template <class L, class R, class Fetched>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, NoConstants<R>, const Fetched& in,
                            const Values<R, 1>& sums, Values<R, 1>& carried,
                            Values<R, 2>& sent) const {
        const R r = in.gates[0];
        carried[0] = carried[0] + sums[0] * r;
        sent = {sums[0] * R(in.h) * r * (1 - r), lanes.load(this->handed(site))};
        lanes.store(this->d_gates.at(t, site, 0), sent[0]);
    }
};

template <template <class> class Whole, template <class> class First, template <class> class Second>
struct GruKernel {
    template <class Schedule>
    static void with_cell(const Call& call, Schedule&& schedule) {
        with_type(call.dtype(), [&]<class T>(T) {
            if (call.attribute("linear_before_reset")) return schedule(phases(Whole<T>(call)));
            schedule(phases(First<T>(call), Second<T>(call)));
        });
    }
};

struct GruForwardKernel : GruKernel<GruForward, GruResetForward, GruCandidateForward> {};
struct GruBackwardKernel : GruKernel<GruBackward, GruCandidateBackward, GruResetBackward> {};

}  // namespace trtrnn
