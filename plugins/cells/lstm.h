// The LSTM, as a dense cell. With [i, f, g, o] = gates + biases + weight_hh h:
//
//   c' = sigmoid(f) c + sigmoid(i) tanh(g)        h' = sigmoid(o) tanh(c'), or its projection
#pragma once

#include "cells/dense.h"

namespace trtrnn {

constexpr int kLstmGates = 4;

template <class T, bool kProjected>
struct LstmForward : Phase<T, false, kLstmGates, 1, kProjected ? 1 : 2, !kProjected> {
    using Base = typename LstmForward::Phase;

    Gates<const T, kLstmGates> gates;
    Biases<State<T>> biases;
    Outputs<T> outputs;
    Gates<T, kLstmGates> activated;
    Units<State<T>> entering_c;

    LstmForward(const Call& call, CarriedNames carried)
        : Base(call, Matrix<T>::of(call, "weight_hh", kLstmGates), carried),
          gates(call, "gates"),
          biases(call, kLstmGates),
          outputs(call),
          activated(call, "activated"),
          entering_c(call, "entering_c") {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 4> constants(L lanes, auto site) const {
        return {biases.both(lanes, site, 0), biases.both(lanes, site, 1),
                biases.both(lanes, site, 2), biases.both(lanes, site, 3)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return gates.template load<4>(lanes, position);
    }

    template <class R>
    struct Result {
        Values<R, 4> activated;
        R entering_c;
        Transition<R> h;
    };

    template <class R, class Fetched>
    TRTRNN_INLINE Result<R> step(const Values<R, 4>& bias, const Fetched& in,
                                 const Values<R, 4>& sums, Values<R, Base::kCarried>& carried,
                                 Values<R, 1>& sent) const {
        const auto gate = [&](int k) { return R(in[k]) + bias[k] + sums[k]; };
        const R i = sigmoid(gate(0)), f = sigmoid(gate(1)), g = tanh(gate(2)), o = sigmoid(gate(3));
        R& c = carried[Base::kCarried - 1];
        const R entering = c;
        c = f * c + i * g;
        sent[0] = o * tanh(c);
        return {
            {i, f, g, o}, entering, kProjected ? Transition<R>{} : replace(carried[0], sent[0])};
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, const Result<R>& result) const {
        activated.store(lanes, position, result.activated);
        entering_c.store_if_present(lanes, position, result.entering_c);
        if constexpr (!kProjected) outputs.store(lanes, position, result.h);
    }
};

template <class T>
struct ProjectionForward : Phase<T, false, 1, 1, 1> {
    Outputs<T> outputs;

    explicit ProjectionForward(const Call& call)
        : ProjectionForward::Phase(call, Matrix<T>::of(call, "weight_hr", 1), {{"h0", "h"}}),
          outputs(call) {}

    template <class L>
    TRTRNN_INLINE int fetch(L, auto) const {
        return 0;
    }

    template <class R>
    using Result = Transition<R>;

    template <class R>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, int, const Values<R, 1>& sums,
                                 Values<R, 1>& carried, Values<R, 1>&) const {
        return replace(carried[0], sums[0]);
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, Result<R> h) const {
        outputs.store(lanes, position, h);
    }
};

template <class T, bool kProjected>
struct LstmBackward : Phase<T, true, 1, kLstmGates, kProjected ? 1 : 2, !kProjected> {
    using Base = typename LstmBackward::Phase;

    Gates<const T, kLstmGates> activated;
    Units<const State<T>> entering_c;
    Units<const T> d_y;
    Gates<T, kLstmGates> d_gates;

    LstmBackward(const Call& call, Matrix<T> weights, CarriedNames carried)
        : Base(call, weights, carried),
          activated(call, "activated"),
          entering_c(call, "entering_c"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates") {}

    template <class L>
    struct Fetched {
        Values<LoadedBy<L, T>, 4> gates;
        LoadedBy<L, State<T>> c;
        LoadedBy<L, T> d_y;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, auto position) const {
        return {activated.template load<4>(lanes, position), lanes.load(entering_c.at(position)),
                kProjected ? LoadedBy<L, T>{} : d_y.load_or_zero(lanes, position)};
    }

    template <class R>
    using Result = Values<R, 4>;

    template <class L, class R>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const Fetched<L>& in, const Values<R, 1>& sums,
                                 Values<R, Base::kCarried>& carried, Values<R, 4>& sent) const {
        const R i = in.gates[0], f = in.gates[1], g = in.gates[2], o = in.gates[3], c = in.c;
        const R d_h = kProjected ? sums[0] : carried[0] + R(in.d_y), squashed = tanh(f * c + i * g);
        const R d_c = carried[Base::kCarried - 1] + d_h * o * (1 - squashed * squashed);
        sent = {d_c * g * i * (1 - i), d_c * c * f * (1 - f), d_c * i * (1 - g * g),
                d_h * squashed * o * (1 - o)};
        carried[0] = 0;  // h reaches the next step through the matrix alone
        carried[Base::kCarried - 1] = d_c * f;
        return sent;
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, const Result<R>& gradients) const {
        d_gates.store(lanes, position, gradients);
    }
};

template <class T>
struct ProjectionBackward : Phase<T, true, 1, 1, 1> {
    Units<const T> d_y;
    Units<T> d_projected;

    ProjectionBackward(const Call& call, Matrix<T> weights)
        : ProjectionBackward::Phase(call, weights, {{"d_h", "d_h0"}}),
          d_y(call, "d_y"),
          d_projected(call, "d_projected") {}

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return d_y.load_or_zero(lanes, position);
    }

    template <class R>
    using Result = R;

    template <class R, class Fetched>
    TRTRNN_INLINE R step(NoConstants<R>, Fetched in, const Values<R, 1>&, Values<R, 1>& carried,
                         Values<R, 1>& sent) const {
        sent[0] = carried[0] + R(in);
        carried[0] = 0;
        return sent[0];
    }

    template <class L, class R>
    TRTRNN_INLINE void emit(L lanes, auto position, R gradient) const {
        lanes.store(d_projected.at(position), gradient);
    }
};

struct LstmForwardKernel {
    template <class Schedule>
    static void with_cell(const Call& call, Schedule&& schedule) {
        with_type(call.dtype(), [&]<class T>(T) {
            if (call.attribute("proj_size"))
                return schedule(
                    phases(LstmForward<T, true>(call, {{"c0", "c"}}), ProjectionForward<T>(call)));
            schedule(phases(LstmForward<T, false>(call, {{"h0", "h"}, {"c0", "c"}})));
        });
    }
};

struct LstmBackwardKernel {
    template <class Schedule>
    static void with_cell(const Call& call, Schedule&& schedule) {
        with_type(call.dtype(), [&]<class T>(T) {
            const auto recurrent =
                Matrix<T>::of(call, "weight_hh", kLstmGates).transposed(kLstmGates);
            if (!call.attribute("proj_size"))
                return schedule(phases(
                    LstmBackward<T, false>(call, recurrent, {{"d_h", "d_h0"}, {"d_c", "d_c0"}})));
            const auto projection = Matrix<T>::of(call, "weight_hr", 1).transposed(1);
            schedule(phases(ProjectionBackward<T>(call, recurrent),
                            LstmBackward<T, true>(call, projection, {{"d_c", "d_c0"}})));
        });
    }
};

}  // namespace trtrnn
