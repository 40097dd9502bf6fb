// The LSTM is a dense cell. With [i, f, g, o] = gates + biases + weight_hh h, a step computes
//
//   c' = sigmoid(f) c + sigmoid(i) tanh(g)        h' = sigmoid(o) tanh(c')
//
// With proj_size, a second phase then multiplies h' by weight_hr.
#pragma once

#include "cells/dense.h"

namespace trtrnn {

constexpr int kLstmGates = 4;

// With a projection, h belongs to the projection's phase, and the gates' phase has only c.
template <bool kProjected>
constexpr auto lstm_states(StatePorts h, StatePorts c) {
    if constexpr (kProjected) {
        return std::array{c};
    } else {
        return std::array{h, c};
    }
}

template <class T, bool kProjected>
struct LstmForward : Phase<T, false, kLstmGates, 1, kProjected ? 1 : 2, !kProjected> {
    using Base = typename LstmForward::Phase;

    Gates<const T, kLstmGates> gates;
    Biases<State<T>> biases;
    Outputs<T> outputs;
    Gates<T, kLstmGates> activated;
    Units<State<T>> entering_c;

    explicit LstmForward(const Call& call)
        : Base(call, Matrix<T>::of(call, "weight_hh", kLstmGates),
               lstm_states<kProjected>({"h0", "h"}, {"c0", "c"})),
          gates(call, "gates"),
          biases(call, kLstmGates),
          outputs(call),
          activated(call, "activated"),
          entering_c(call, "entering_c") {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 4> constants(L lanes, auto coord) const {
        return {biases.load_sum(lanes, coord, 0), biases.load_sum(lanes, coord, 1),
                biases.load_sum(lanes, coord, 2), biases.load_sum(lanes, coord, 3)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return gates.template load<4>(lanes, position);
    }

    template <class R>
    struct Result {
        Values<R, 4> activated;
        R entering_c;
        HiddenUpdate<R> h;
    };

    template <class R, class Fetched>
    static TRTRNN_INLINE Result<R> step(const Values<R, 4>& bias, const Fetched& in,
                                        const Values<R, 4>& products,
                                        Values<R, Base::kStates>& states, Values<R, 1>& exchanged) {
        const auto gate = [&](int k) { return R(in[k]) + bias[k] + products[k]; };
        const R i = sigmoid(gate(0)), f = sigmoid(gate(1)), g = tanh(gate(2)), o = sigmoid(gate(3));
        R& c = states[Base::kStates - 1];
        const R entering = c;
        c = f * c + i * g;
        exchanged[0] = o * tanh(c);
        return {{i, f, g, o},
                entering,
                kProjected ? HiddenUpdate<R>{} : update_h(states[0], exchanged[0])};
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& result) const {
        activated.store(lanes, position, result.activated);
        entering_c.store_if_present(lanes, position, result.entering_c);
        if constexpr (!kProjected) outputs.store(lanes, position, result.h);
    }
};

template <class T>
struct ProjectionForward : Phase<T, false, 1, 1, 1> {
    Outputs<T> outputs;

    static int64_t unit_count(const Plan& plan) { return plan.attribute("proj_size"); }

    explicit ProjectionForward(const Call& call)
        : ProjectionForward::Phase(call, Matrix<T>::of(call, "weight_hr", 1), kOnlyH),
          outputs(call) {}

    template <class L>
    TRTRNN_INLINE int fetch(L, auto) const {
        return 0;
    }

    template <class R>
    using Result = HiddenUpdate<R>;

    template <class R>
    TRTRNN_INLINE Result<R> step(NoConstants<R>, int, const Values<R, 1>& products,
                                 Values<R, 1>& states, Values<R, 1>&) const {
        return update_h(states[0], products[0]);
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, Result<R> h) const {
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

    explicit LstmBackward(const Call& call)
        : Base(call,
               kProjected ? Matrix<T>::of(call, "weight_hr", 1).transposed(1)
                          : Matrix<T>::of(call, "weight_hh", kLstmGates).transposed(kLstmGates),
               lstm_states<kProjected>({"d_h", "d_h0"}, {"d_c", "d_c0"})),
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
    TRTRNN_INLINE Result<R> step(NoConstants<R>, const Fetched<L>& in, const Values<R, 1>& products,
                                 Values<R, Base::kStates>& states, Values<R, 4>& exchanged) const {
        const R i = in.gates[0], f = in.gates[1], g = in.gates[2], o = in.gates[3], c = in.c;
        const R d_h = kProjected ? products[0] : states[0] + R(in.d_y),
                tanh_c = tanh(f * c + i * g);
        const R d_c = states[Base::kStates - 1] + d_h * o * (1 - tanh_c * tanh_c);
        exchanged = {d_c * g * i * (1 - i), d_c * c * f * (1 - f), d_c * i * (1 - g * g),
                     d_h * tanh_c * o * (1 - o)};
        // Unlike c, h affects the next step only through the matrix, so no gradient carries over.
        states[0] = 0;
        states[Base::kStates - 1] = d_c * f;
        return exchanged;
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, const Result<R>& gradients) const {
        d_gates.store(lanes, position, gradients);
    }
};

template <class T>
struct ProjectionBackward : Phase<T, true, 1, 1, 1> {
    Units<const T> d_y;
    Units<T> d_projected;

    static int64_t unit_count(const Plan& plan) { return plan.attribute("proj_size"); }

    explicit ProjectionBackward(const Call& call)
        : ProjectionBackward::Phase(
              call, Matrix<T>::of(call, "weight_hh", kLstmGates).transposed(kLstmGates),
              kOnlyHGradient),
          d_y(call, "d_y"),
          d_projected(call, "d_projected") {}

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, auto position) const {
        return d_y.load_or_zero(lanes, position);
    }

    template <class R>
    using Result = R;

    template <class R, class Fetched>
    TRTRNN_INLINE R step(NoConstants<R>, Fetched in, const Values<R, 1>&, Values<R, 1>& states,
                         Values<R, 1>& exchanged) const {
        exchanged[0] = states[0] + R(in);
        states[0] = 0;
        return exchanged[0];
    }

    template <class L, class R>
    TRTRNN_INLINE void store(L lanes, auto position, R gradient) const {
        lanes.store(d_projected.at(position), gradient);
    }
};

struct LstmForwardKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        with_type(plan.dtype(), [&]<class T>(T) {
            if (plan.attribute("proj_size"))
                return visit(CellType<Phases<LstmForward<T, true>, ProjectionForward<T>>>{});
            visit(CellType<Phases<LstmForward<T, false>>>{});
        });
    }
};

struct LstmBackwardKernel {
    template <class Visit>
    static void with_cell(const Plan& plan, Visit&& visit) {
        with_type(plan.dtype(), [&]<class T>(T) {
            if (plan.attribute("proj_size"))
                return visit(CellType<Phases<ProjectionBackward<T>, LstmBackward<T, true>>>{});
            visit(CellType<Phases<LstmBackward<T, false>>>{});
        });
    }
};

}  // namespace trtrnn
