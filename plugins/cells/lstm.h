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

    Gates<const T> gates;
    Biases<State<T>> biases;
    Outputs<T> outputs;
    Gates<T> activated;
    Sequence<State<T>> entering_c;

    LstmForward(const Call& call, CarriedNames carried)
        : Base(call, Matrix<T>::of(call, "weight_hh", kLstmGates), carried),
          gates(call, "gates", kLstmGates),
          biases(call, kLstmGates),
          outputs(call),
          activated(call, "activated", kLstmGates),
          entering_c(call, "entering_c") {}

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, 4> constants(L lanes, Site site) const {
        return {biases.both(lanes, site, 0), biases.both(lanes, site, 1),
                biases.both(lanes, site, 2), biases.both(lanes, site, 3)};
    }

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, Site site, int64_t t) const {
        return gates.template load<4>(lanes, t, site);
    }

    template <class L, class R, class Fetched>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, const Values<R, 4>& bias,
                            const Fetched& in, const Values<R, 4>& sums,
                            Values<R, Base::kCarried>& carried, Values<R, 1>& sent) const {
        const auto gate = [&](int k) { return R(in[k]) + bias[k] + sums[k]; };
        const R i = sigmoid(gate(0)), f = sigmoid(gate(1)), g = tanh(gate(2)), o = sigmoid(gate(3));
        R& c = carried[Base::kCarried - 1];
        activated.template store<4>(lanes, t, site, {i, f, g, o});
        entering_c.store_if_present(lanes, t, site, c);
        c = f * c + i * g;
        sent[0] = o * tanh(c);
        if constexpr (!kProjected) outputs.replace(lanes, site, t, carried[0], sent[0]);
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, Site site, int64_t t) const {
        activated.template store<4>(lanes, t, site, {});
        entering_c.store_if_present(lanes, t, site, 0);
        if constexpr (!kProjected) outputs.blank(lanes, site, t);
    }
};

template <class T>
struct ProjectionForward : Phase<T, false, 1, 1, 1> {
    Outputs<T> outputs;

    explicit ProjectionForward(const Call& call)
        : ProjectionForward::Phase(call, Matrix<T>::of(call, "weight_hr", 1), {{"h0", "h"}}),
          outputs(call) {}

    template <class L>
    TRTRNN_INLINE int fetch(L, Site, int64_t) const {
        return 0;
    }

    template <class L, class R>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, NoConstants<R>, int,
                            const Values<R, 1>& sums, Values<R, 1>& carried, Values<R, 1>&) const {
        outputs.replace(lanes, site, t, carried[0], sums[0]);
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, Site site, int64_t t) const {
        outputs.blank(lanes, site, t);
    }
};

template <class T, bool kProjected>
struct LstmBackward : Phase<T, true, 1, kLstmGates, kProjected ? 1 : 2, !kProjected> {
    using Base = typename LstmBackward::Phase;

    Gates<const T> activated;
    Sequence<const State<T>> entering_c;
    Sequence<const T> d_y;
    Gates<T> d_gates;

    LstmBackward(const Call& call, Matrix<T> weights, CarriedNames carried)
        : Base(call, weights, carried),
          activated(call, "activated", kLstmGates),
          entering_c(call, "entering_c"),
          d_y(call, "d_y"),
          d_gates(call, "d_gates", kLstmGates) {}

    template <class L>
    struct Fetched {
        Values<LoadedBy<L, T>, 4> gates;
        LoadedBy<L, State<T>> c;
        LoadedBy<L, T> d_y;
    };

    template <class L>
    TRTRNN_INLINE Fetched<L> fetch(L lanes, Site site, int64_t t) const {
        return {activated.template load<4>(lanes, t, site), lanes.load(entering_c.at(t, site)),
                kProjected ? LoadedBy<L, T>{} : d_y.load_or_zero(lanes, t, site)};
    }

    template <class L, class R>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, NoConstants<R>, const Fetched<L>& in,
                            const Values<R, 1>& sums, Values<R, Base::kCarried>& carried,
                            Values<R, 4>& sent) const {
        const R i = in.gates[0], f = in.gates[1], g = in.gates[2], o = in.gates[3], c = in.c;
        const R d_h = kProjected ? sums[0] : carried[0] + R(in.d_y), squashed = tanh(f * c + i * g);
        const R d_c = carried[Base::kCarried - 1] + d_h * o * (1 - squashed * squashed);
        sent = {d_c * g * i * (1 - i), d_c * c * f * (1 - f), d_c * i * (1 - g * g),
                d_h * squashed * o * (1 - o)};
        d_gates.store(lanes, t, site, sent);
        carried[0] = 0;  // h reaches the next step through the matrix alone
        carried[Base::kCarried - 1] = d_c * f;
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, Site site, int64_t t) const {
        d_gates.template store<4>(lanes, t, site, {});
    }
};

template <class T>
struct ProjectionBackward : Phase<T, true, 1, 1, 1> {
    Sequence<const T> d_y;
    Sequence<T> d_projected;

    ProjectionBackward(const Call& call, Matrix<T> weights)
        : ProjectionBackward::Phase(call, weights, {{"d_h", "d_h0"}}),
          d_y(call, "d_y"),
          d_projected(call, "d_projected") {}

    template <class L>
    TRTRNN_INLINE auto fetch(L lanes, Site site, int64_t t) const {
        return d_y.load_or_zero(lanes, t, site);
    }

    template <class L, class R>
    TRTRNN_INLINE void step(L lanes, Site site, int64_t t, NoConstants<R>, LoadedBy<L, T> in,
                            const Values<R, 1>&, Values<R, 1>& carried, Values<R, 1>& sent) const {
        lanes.store(d_projected.at(t, site), sent[0] = carried[0] + R(in));
        carried[0] = 0;
    }

    template <class L>
    TRTRNN_INLINE void blank(L lanes, Site site, int64_t t) const {
        lanes.store(d_projected.at(t, site), 0);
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
