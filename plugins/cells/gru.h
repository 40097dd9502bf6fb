// The GRU is a dense cell. With [r, z, n] = gates + bias_ih, and with W and b the blocks of
// weight_hh and bias_hh, a step computes
//
//   r = sigmoid(r + W_r h + b_r)        z = sigmoid(z + W_z h + b_z)        h' = n + z (h - n)
//   n = tanh(n + r (W_n h + b_n)) with linear_before_reset, else tanh(n + W_n (r h) + b_n)
//
// The second form needs r before its product, so it has two phases.
#pragma once

#include "cells/dense.h"

namespace trtrnn {

constexpr int kGruGates = 3;

// This base holds the tensors that the forward phases share.
template <class T, int kGates, bool kOwnsH>
struct GruForwardPhase : Phase<T, false, kGates, 1, 1, kOwnsH> {
    Gates<const T, kGruGates> gates;
    Biases<State<T>> biases;
    Outputs<T> outputs;
    Gates<T, kGruGates> activated;
    // The backward pass needs W_n h + b_n with linear_before_reset, and r h without it.
    Units<T> recurrent_n;

    static constexpr int kScratch = 1;
    Scratch<State<T>, kScratch> scratch;

    GruForwardPhase(const Call& call, int first_gate)
        : GruForwardPhase::Phase(call, Matrix<T>::of(call, "weight_hh", kGruGates, first_gate),
                                 kOnlyH),
          gates(call, "gates"),
          biases(call, kGruGates),
          outputs(call),
          activated(call, "activated"),
          recurrent_n(call, "recurrent_n"),
          scratch(this, call) {}

    template <class R>
    static TRTRNN_INLINE HiddenUpdate<R> update(R& h, R z, R n) {
        return update_h(h, n + z * (h - n));
    }
};

template <class T>
struct GruForward : GruForwardPhase<T, 3, true> {
    explicit GruForward(const Call& call) : GruForward::GruForwardPhase(call, 0) {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 4> constants(L lanes, auto coord) const {
        const auto& b = this->biases;
        return {b.load_sum(lanes, coord, 0), b.load_sum(lanes, coord, 1),
                b.load(lanes, b.input, coord, 2), b.load(lanes, b.recurrent, coord, 2)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return this->gates.template load<3>(lanes, position);
    }

    template <class R>
    struct Result {
        Values<R, 3> activated;
        R recurrent_n;
        HiddenUpdate<R> h;
    };

    template <class R, class Fetched>
    static TRTRNN_INLINE Result<R> step(const Values<R, 4>& bias, const Fetched& in,
                                        const Values<R, 3>& products, Values<R, 1>& states,
                                        Values<R, 1>&) {
        const R r = sigmoid(R(in[0]) + bias[0] + products[0]),
                z = sigmoid(R(in[1]) + bias[1] + products[1]);
        const R recurrent = products[2] + bias[3], n = tanh(R(in[2]) + bias[2] + r * recurrent);
        return {{r, z, n}, recurrent, GruForward::update(states[0], z, n)};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        this->activated.store(lanes, position, result.activated);
        this->recurrent_n.store_if_present(lanes, position, result.recurrent_n);
        this->outputs.store(lanes, position, result.h);
    }
};

// Without linear_before_reset, this first phase exchanges r h, and leaves z in the scratch tensor.
template <class T>
struct GruResetForward : GruForwardPhase<T, 2, false> {
    explicit GruResetForward(const Call& call) : GruResetForward::GruForwardPhase(call, 0) {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 2> constants(L lanes, auto coord) const {
        return {this->biases.load_sum(lanes, coord, 0), this->biases.load_sum(lanes, coord, 1)};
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
    static TRTRNN_INLINE Result<R> step(const Values<R, 2>& bias, const Fetched& in,
                                        const Values<R, 2>& products, Values<R, 1>& states,
                                        Values<R, 1>& exchanged) {
        const R r = sigmoid(R(in[0]) + bias[0] + products[0]),
                z = sigmoid(R(in[1]) + bias[1] + products[1]);
        exchanged[0] = r * states[0];
        return {r, z, exchanged[0]};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        this->activated.template store<2>(lanes, position, {result.r, result.z});
        this->recurrent_n.store_if_present(lanes, position, result.reset_h);
        lanes.store(this->scratch.at(position), result.z);
    }
};

// This second phase computes the candidate n, and then h.
template <class T>
struct GruCandidateForward : GruForwardPhase<T, 1, true> {
    explicit GruCandidateForward(const Call& call)
        : GruCandidateForward::GruForwardPhase(call, 2) {}

    template <class L>
    TRTRNN_INLINE auto constants(L lanes, auto coord) const {
        return this->biases.load_sum(lanes, coord, 2);
    }

    template <class L>
    struct Fetched {
        LoadedBy<L, T> n;
        LoadedBy<L, State<T>> z;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto position) const {
        return {lanes.load(this->gates.at(position, 2)), lanes.load(this->scratch.at(position))};
    }

    template <class R>
    struct Result {
        R n;
        HiddenUpdate<R> h;
    };

    template <class L, class R>
    static TRTRNN_INLINE Result<R> step(R bias, const Fetched<L>& in, const Values<R, 1>& products,
                                        Values<R, 1>& states, Values<R, 1>&) {
        const R n = tanh(R(in.n) + bias + products[0]);
        return {n, GruCandidateForward::update(states[0], R(in.z), n)};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        this->activated.template store<1>(lanes, position, {result.n}, 2);
        this->outputs.store(lanes, position, result.h);
    }
};

// This base holds the tensors that the backward phases share.
template <class T, int kExchanged, bool kOwnsH>
struct GruBackwardPhase : Phase<T, true, 1, kExchanged, 1, kOwnsH> {
    Gates<const T, kGruGates> activated;
    Units<const T> recurrent_n, entering, d_y;
    Gates<T, kGruGates> d_gates;
    // This receives the gradient of the product with W_n.
    Units<T> d_product_n;

    static constexpr int kScratch = 1;
    Scratch<State<T>, kScratch> scratch;

    // A phase that does not own h starts from the gradient that the owner has left in d_h0.
    GruBackwardPhase(const Call& call, int first_gate, int gates)
        : GruBackwardPhase::Phase(
              call, Matrix<T>::of(call, "weight_hh", kGruGates, first_gate).transposed(gates),
              kOwnsH ? kOnlyHGradient : std::array{StatePorts{"d_h0", "d_h0"}}),
          activated(call, "activated"),
          recurrent_n(call, "recurrent_n"),
          entering(call, "entering_h"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates"),
          d_product_n(call, "d_product_n"),
          scratch(this, call) {}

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

    // Differentiates h' = n + z (h - n). Returns the gradients of z and n before their activations,
    // and replaces the gradient of h' in `d_h` with that of h.
    template <class L, class R>
    static TRTRNN_INLINE Values<R, 2> update_gradients(const Fetched<L>& in, R& d_h) {
        const R z = in.gates[1], n = in.gates[2], d_next = d_h + R(in.d_y);
        d_h = d_next * z;
        return {d_h * (R(in.h) - n) * (1 - z), d_next * (1 - z) * (1 - n * n)};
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
                                 Values<R, 1>& states, Values<R, 3>& exchanged) const {
        const auto d = this->update_gradients(in, states[0]);
        const R r = in.gates[0], d_z = d[0], d_n = d[1];
        exchanged = {d_n * R(in.recurrent_n) * r * (1 - r), d_z, d_n * r};
        return {{exchanged[0], d_z, d_n}, exchanged[2]};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        this->d_gates.store(lanes, position, result.d_gates);
        lanes.store(this->d_product_n.at(position), result.d_product_n);
    }
};

// Without linear_before_reset, this first phase exchanges the gradient of n, and leaves that of z
// in the scratch tensor.
template <class T>
struct GruCandidateBackward : GruBackwardPhase<T, 1, true> {
    explicit GruCandidateBackward(const Call& call)
        : GruCandidateBackward::GruBackwardPhase(call, 0, 2) {}

    template <class R>
    using Result = Values<R, 2>;

    template <class R, class Fetched>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const Fetched& in, const Values<R, 1>&,
                                 Values<R, 1>& states, Values<R, 1>& exchanged) const {
        const auto d = this->update_gradients(in, states[0]);
        exchanged[0] = d[1];
        return d;
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& d) const {
        this->d_gates.store(lanes, position, d, 1);
        lanes.store(this->scratch.at(position), d[0]);
        lanes.store(this->d_product_n.at(position), d[1]);
    }
};

// This second phase differentiates r h, and exchanges the gradients of r and z.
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
                lanes.load(this->entering.at(position)), lanes.load(this->scratch.at(position))};
    }

    template <class R>
    using Result = R;

    template <class L, class R>
    TRTRNN_INLINE R step(NoConstants<R>, const Fetched<L>& in, const Values<R, 1>& products,
                         Values<R, 1>& states, Values<R, 2>& exchanged) const {
        const R r = in.r;
        states[0] = states[0] + products[0] * r;
        exchanged = {products[0] * R(in.h) * r * (1 - r), in.d_z};
        return exchanged[0];
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, R d_r) const {
        lanes.store(this->d_gates.at(position, 0), d_r);
    }
};

template <template <class> class Only, template <class> class First, template <class> class Second>
struct GruKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        with_type(plan.dtype(), [&]<class T>(T) {
            if (plan.attribute("linear_before_reset")) return visit(CellType<Phases<Only<T>>>{});
            visit(CellType<Phases<First<T>, Second<T>>>{});
        });
    }
};

struct GruForwardKernel : GruKernel<GruForward, GruResetForward, GruCandidateForward> {};
struct GruBackwardKernel : GruKernel<GruBackward, GruCandidateBackward, GruResetBackward> {};

}  // namespace trtrnn
