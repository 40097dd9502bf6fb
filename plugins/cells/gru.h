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
    Gates<const T, kGruGates> gates;
    Biases<State<T>> biases;
    Outputs<T> outputs;
    Gates<T, kGruGates> activated;
    Units<T> recurrent_n;  // what W_n gave, with linear_before_reset; otherwise what it took
    State<T>* scratch;

    GruForwardPhase(const Call& call, int first_gate)
        : GruForwardPhase::Phase(call, Matrix<T>::of(call, "weight_hh", kGruGates, first_gate),
                                 {{"h0", "h"}}),
          gates(call, "gates"),
          biases(call, kGruGates),
          outputs(call),
          activated(call, "activated"),
          recurrent_n(call, "recurrent_n"),
          scratch(DenseWorkspace::at<State<T>>(call.workspace, 0)) {}

    TRTRNN_INLINE State<T>* handed(auto position) const { return scratch + position.state; }

    template <class R>
    static TRTRNN_INLINE Transition<R> update(R& h, R z, R n) {
        return replace(h, n + z * (h - n));
    }
};

template <class T>
struct GruForward : GruForwardPhase<T, 3, true> {
    explicit GruForward(const Call& call) : GruForward::GruForwardPhase(call, 0) {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 4> constants(L lanes, auto site) const {
        const auto& b = this->biases;
        return {b.both(lanes, site, 0), b.both(lanes, site, 1), b.one(lanes, b.input, site, 2),
                b.one(lanes, b.recurrent, site, 2)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return this->gates.template load<3>(lanes, position);
    }

    template <class R>
    struct Result {
        Values<R, 3> activated;
        R recurrent_n;
        Transition<R> h;
    };

    template <class R, class Fetched>
    TRTRNN_INLINE Result<R> step(const Values<R, 4>& bias, const Fetched& in,
                                 const Values<R, 3>& sums, Values<R, 1>& carried,
                                 Values<R, 1>&) const {
        const R r = sigmoid(R(in[0]) + bias[0] + sums[0]),
                z = sigmoid(R(in[1]) + bias[1] + sums[1]);
        const R recurrent = sums[2] + bias[3], n = tanh(R(in[2]) + bias[2] + r * recurrent);
        return {{r, z, n}, recurrent, this->update(carried[0], z, n)};
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, const Result<R>& result) const {
        this->activated.store(lanes, position, result.activated);
        this->recurrent_n.store_if_present(lanes, position, result.recurrent_n);
        this->outputs.store(lanes, position, result.h);
    }
};

// Sends r h, and hands z on.
template <class T>
struct GruResetForward : GruForwardPhase<T, 2, false> {
    explicit GruResetForward(const Call& call) : GruResetForward::GruForwardPhase(call, 0) {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 2> constants(L lanes, auto site) const {
        return {this->biases.both(lanes, site, 0), this->biases.both(lanes, site, 1)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return this->gates.template load<2>(lanes, position);
    }

    template <class R>
    struct Result {
        R r, z, reset_h;
    };

    template <class R, class Fetched>
    TRTRNN_INLINE Result<R> step(const Values<R, 2>& bias, const Fetched& in,
                                 const Values<R, 2>& sums, Values<R, 1>& carried,
                                 Values<R, 1>& sent) const {
        const R r = sigmoid(R(in[0]) + bias[0] + sums[0]),
                z = sigmoid(R(in[1]) + bias[1] + sums[1]);
        sent[0] = r * carried[0];
        return {r, z, sent[0]};
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, const Result<R>& result) const {
        this->activated.template store<2>(lanes, position, {result.r, result.z});
        this->recurrent_n.store_if_present(lanes, position, result.reset_h);
        lanes.store(this->handed(position), result.z);
    }
};

template <class T>
struct GruCandidateForward : GruForwardPhase<T, 1, true> {
    explicit GruCandidateForward(const Call& call)
        : GruCandidateForward::GruForwardPhase(call, 2) {}

    template <class L>
    TRTRNN_INLINE auto constants(L lanes, auto site) const {
        return this->biases.both(lanes, site, 2);
    }

    template <class L>
    struct Fetched {
        LoadedBy<L, T> n;
        LoadedBy<L, State<T>> z;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto position) const {
        return {lanes.load(this->gates.at(position, 2)), lanes.load(this->handed(position))};
    }

    template <class R>
    struct Result {
        R n;
        Transition<R> h;
    };

    template <class L, class R>
    TRTRNN_INLINE Result<R> step(R bias, const Fetched<L>& in, const Values<R, 1>& sums,
                                 Values<R, 1>& carried, Values<R, 1>&) const {
        const R n = tanh(R(in.n) + bias + sums[0]);
        return {n, this->update(carried[0], R(in.z), n)};
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, const Result<R>& result) const {
        this->activated.template store<1>(lanes, position, {result.n}, 2);
        this->outputs.store(lanes, position, result.h);
    }
};

// What every backward phase has.
template <class T, int kSent, bool kHoldsH>
struct GruBackwardPhase : Phase<T, true, 1, kSent, 1, kHoldsH> {
    Gates<const T, kGruGates> activated;
    Units<const T> recurrent_n, entering, d_y;
    Gates<T, kGruGates> d_gates;
    Units<T> d_product_n;  // the gradient of what W_n gave
    State<T>* scratch;

    // A second phase finds the gradient of h where the first has left it.
    GruBackwardPhase(const Call& call, int first_gate, int gates)
        : GruBackwardPhase::Phase(
              call, Matrix<T>::of(call, "weight_hh", kGruGates, first_gate).transposed(gates),
              {{kHoldsH ? "d_h" : "d_h0", "d_h0"}}),
          activated(call, "activated"),
          recurrent_n(call, "recurrent_n"),
          entering(call, "entering_h"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates"),
          d_product_n(call, "d_product_n"),
          scratch(DenseWorkspace::at<State<T>>(call.workspace, 0)) {}

    TRTRNN_INLINE State<T>* handed(auto position) const { return scratch + position.state; }

    template <class L>
    struct Fetched {
        Values<LoadedBy<L, T>, 3> gates;
        LoadedBy<L, T> recurrent_n, h, d_y;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto position) const {
        return {activated.template load<3>(lanes, position), lanes.load(recurrent_n.at(position)),
                lanes.load(entering.at(position)), d_y.load_or_zero(lanes, position)};
    }

    // Through h' = n + z (h - n): the gradients of z's and n's inputs, and in `d_h` that of h.
    template <class L, class R>
    static TRTRNN_INLINE Values<R, 2> through_update(const Fetched<L>& in, R& d_h) {
        const R z = in.gates[1], n = in.gates[2], whole = d_h + R(in.d_y);
        d_h = whole * z;
        return {d_h * (R(in.h) - n) * (1 - z), whole * (1 - z) * (1 - n * n)};
    }
};

template <class T>
struct GruBackward : GruBackwardPhase<T, 3, true> {
    explicit GruBackward(const Call& call) : GruBackward::GruBackwardPhase(call, 0, 3) {}

    template <class R>
    struct Result {
        Values<R, 3> d_gates;
        R d_product_n;
    };

    template <class R, class Fetched>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const Fetched& in, const Values<R, 1>&,
                                 Values<R, 1>& carried, Values<R, 3>& sent) const {
        const auto d = this->through_update(in, carried[0]);
        const R r = in.gates[0], d_z = d[0], d_n = d[1];
        sent = {d_n * R(in.recurrent_n) * r * (1 - r), d_z, d_n * r};
        return {{sent[0], d_z, d_n}, sent[2]};
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, const Result<R>& result) const {
        this->d_gates.store(lanes, position, result.d_gates);
        lanes.store(this->d_product_n.at(position), result.d_product_n);
    }
};

// Sends the gradient of n's input, and hands on that of z's.
template <class T>
struct GruCandidateBackward : GruBackwardPhase<T, 1, true> {
    explicit GruCandidateBackward(const Call& call)
        : GruCandidateBackward::GruBackwardPhase(call, 0, 2) {}

    template <class R>
    using Result = Values<R, 2>;

    template <class R, class Fetched>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const Fetched& in, const Values<R, 1>&,
                                 Values<R, 1>& carried, Values<R, 1>& sent) const {
        const auto d = this->through_update(in, carried[0]);
        sent[0] = d[1];
        return d;
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, const Result<R>& d) const {
        this->d_gates.store(lanes, position, d, 1);
        lanes.store(this->handed(position), d[0]);
        lanes.store(this->d_product_n.at(position), d[1]);
    }
};

template <class T>
struct GruResetBackward : GruBackwardPhase<T, 2, false> {
    explicit GruResetBackward(const Call& call) : GruResetBackward::GruBackwardPhase(call, 2, 1) {}

    template <class L>
    struct Fetched {
        LoadedBy<L, T> r, h;
        LoadedBy<L, State<T>> d_z;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto position) const {
        return {lanes.load(this->activated.at(position, 0)),
                lanes.load(this->entering.at(position)), lanes.load(this->handed(position))};
    }

    template <class R>
    using Result = R;

    template <class L, class R>
    TRTRNN_INLINE R step(NoConstants<R>, const Fetched<L>& in, const Values<R, 1>& sums,
                         Values<R, 1>& carried, Values<R, 2>& sent) const {
        const R r = in.r;
        carried[0] = carried[0] + sums[0] * r;
        sent = {sums[0] * R(in.h) * r * (1 - r), in.d_z};
        return sent[0];
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, R d_r) const {
        lanes.store(this->d_gates.at(position, 0), d_r);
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
