// In a dense cell, such as LSTM or GRU, each time step multiplies h by a matrix and then updates
// every unit on its own. That product and update together are called a phase. Most cells have one
// phase. A step with several dependent products, such as an LSTM with a projection, has one phase
// for each. A backward pass is a dense cell too, which runs against time with transposed matrices.
//
// For each unit of each batch row, a phase
//
//   1. gets kGates products, which are its matrix times the vector that the phase before it wrote;
//   2. updates the unit's kStates states, such as h and c;
//   3. writes kExchanged values into the vector that the next phase multiplies.
//
// The first phase of a step follows the last phase of the step before. A forward LSTM has 4 gates
// and 2 states, and exchanges 1 value, h. Its backward pass has 1 product, the gradient of h, and
// exchanges 4 values, the gradients of the gates.
//
// A phase derives from `Phase` and provides the members below. `lanes` loads and stores a few
// neighbouring units as one value of type R, and `coord` or `position` says which units.
//
//   a constructor from a Call        passes the matrix and the ports of the states to `Phase`
//   Result<R>                        is the type in which `step` hands its outputs to `store`
//   constants(lanes, coord)          loads what depends on neither time nor the batch row, such as
//                                    biases; optional
//   fetch(lanes, position)           loads a step's inputs
//   step(constants, fetched, products, states, exchanged)
//                                    updates `states`, sets `exchanged` and returns a Result<R>
//   store(lanes, position, result)   stores a step's outputs
//
// Loads, arithmetic and stores are separate so that a GPU can load before the product, and store
// after the next phase has been given its vector. `fetch` may even run a step early, so it must not
// read what an earlier step stored. Where the mask `pad` marks a step as padding, `step` is not
// called: the states stay as they are, and `store` gets a Result of zeros.
//
// A phase may have up to 8 gates. dense_contract.h refuses to compile a cell that breaks a rule.
#pragma once

#include <tuple>

#include "cells/dense_tensors.h"
#include "cells/dense_workspace.h"
#include "core/error.h"

namespace trtrnn {

// A phase's `constants` gets this in place of a whole coordinate. It has no batch row, because a
// GPU thread may load the constants once and use them for several rows.
template <class Index>
struct UnitCoord {
    Index column;  // column = direction * hidden + unit
    int direction;
};

// These name the tensors that give a state's initial value and receive its final one.
struct StatePorts {
    Name initial, final;
};

// These are the ports of a phase whose only state is h, or the gradient of h.
inline constexpr std::array<StatePorts, 1> kOnlyH{StatePorts{"h0", "h"}};
inline constexpr std::array<StatePorts, 1> kOnlyHGradient{StatePorts{"d_h", "d_h0"}};

// This base of every phase holds its matrix and its states. T is the element type.
//
// The schedule, and not the cell, passes h from one step to the next, through the one phase that
// owns h. That phase's first state is h, or in a backward pass the gradient of h. The owner is the
// last phase of a forward pass, where it always exchanges h, whatever `step` sets. It is the first
// phase of a backward pass, where its product has been added to the gradient of h by the time that
// `step` is called.
//
// A sequence of n steps takes n + 1 iterations, each of which runs every phase. The extra iteration
// does no step. In a forward pass it comes first, to exchange the initial h. In a backward pass it
// comes last, to compute the gradient of the initial h.
template <class T, bool kIsBackward, int kGateCount, int kExchangedCount, int kStateCount,
          bool kIsOwnerOfH = true>
struct Phase : TimeLoop {
    using Element = T;        // Weights and exchanged values are stored in this type.
    using Scalar = State<T>;  // Arithmetic and states use this one.
    static constexpr bool kBackward = kIsBackward, kOwnsH = kIsOwnerOfH;
    static constexpr int kGates = kGateCount, kExchanged = kExchangedCount, kStates = kStateCount;
    // A phase that passes further values to a later one, through a `Scratch` tensor in the
    // workspace, redeclares this as their number for each unit.
    static constexpr int kScratch = 0;

    // Returns the number of units in one direction. A phase of another size redeclares this.
    static int64_t unit_count(const Plan& plan) { return plan.attribute("hidden_size"); }

    Matrix<T> matrix;
    InitialState<Scalar> initial[kStates];
    // Between iterations each state is kept in the tensor that receives its final value.
    Scalar* current[kStates];

    template <size_t kPorts>
    Phase(const Call& call, Matrix<T> weights, const std::array<StatePorts, kPorts>& ports)
        : TimeLoop(call, call.first_input(),
                   call.shape_of(ports[0].final).shape[2] * direction_count(call), kBackward),
          matrix(weights) {
        static_assert(kPorts == kStates, "a phase must name the ports of each of its states");
        for (int i = 0; i < kStates; ++i) {
            initial[i] = {call, ports[i].initial};
            current[i] = call.data<Scalar>(ports[i].final);
        }
    }

    template <class I>
    TRTRNN_INLINE bool is_extra(I iteration) const {
        return iteration == (kBackward ? I(steps) : 0);
    }

    // Tells whether there is a vector to multiply in this iteration. If not, the products are zero.
    constexpr bool multiplies(int64_t iteration) const {
        return kBackward && !kOwnsH ? iteration < steps : iteration > 0;
    }

    // Returns an iteration's index along the time axis. That of the extra iteration lies outside
    // the sequence, and nothing is loaded or stored there.
    template <class I>
    TRTRNN_INLINE I time_of(I iteration, int direction) const {
        return time<I>(kBackward ? iteration : iteration - 1, direction);
    }

    // Returns a unit's offsets in the phase's tensors at time t.
    template <class I>
    TRTRNN_INLINE Position<I> locate(CoordOf<I> coord, I t) const {
        const I first = coord.direction * I(hidden), unit = coord.column - first;
        return {(coord.direction * I(batch) + coord.row) * I(hidden) + unit,
                (t * I(batch) + coord.row) * I(width) + first, unit, I(hidden)};
    }

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, kStates> initial_states(L lanes, auto coord) const {
        Values<typename L::Real, kStates> states;
        TRTRNN_UNROLL
        for (int i = 0; i < kStates; ++i) states[i] = initial[i].load_or_zero(lanes, coord);
        return states;
    }

    template <class L>
    TRTRNN_INLINE Values<typename L::Real, kStates> load_states(L lanes, auto position) const {
        Values<typename L::Real, kStates> states;
        TRTRNN_UNROLL
        for (int i = 0; i < kStates; ++i) states[i] = lanes.load(current[i] + position.state);
        return states;
    }

    template <class L>
    TRTRNN_INLINE void store_states(L lanes, auto position,
                                    const Values<typename L::Real, kStates>& states) const {
        TRTRNN_UNROLL
        for (int i = 0; i < kStates; ++i) lanes.store(current[i] + position.state, states[i]);
    }

    template <class L>
    TRTRNN_INLINE NoConstants<typename L::Real> constants(L, auto) const {
        return {};
    }
};

// A dense cell is a list of any number of phases, in the order in which they run within a step.
template <class... P>
class Phases {
public:
    static constexpr int kCount = sizeof...(P);
    using First = std::tuple_element_t<0, std::tuple<P...>>;

    explicit Phases(const Call& call) : phases_{P(call)...} {
        // The sizes are not known at compile time, and a mismatch would overrun the workspace.
        const auto sizes = sizes_of(call);
        each([&](const auto& phase, int index) {
            const PhaseSize& before = sizes[(index + kCount - 1) % kCount];
            if (phase.hidden != sizes[index].units)
                fail(TRTRNN_FAILED, "the states of phase ", index, " must have unit_count units");
            if (phase.matrix.planes != before.exchanged || phase.matrix.plane_size != before.units)
                fail(TRTRNN_FAILED, "the matrix of phase ", index,
                     " must take the values that the phase before it exchanges");
        });
    }

    static DenseWorkspace workspace_layout(const Plan& plan) { return {plan, sizes_of(plan)}; }

    const First& first() const { return std::get<0>(phases_); }

    // Calls visit(phase, index) for each phase in order.
    template <class Visit>
    void each(Visit&& visit) const {
        int index = 0;
        std::apply([&](const P&... phase) { (visit(phase, index++), ...); }, phases_);
    }

private:
    static std::array<PhaseSize, kCount> sizes_of(const Plan& plan) {
        return {PhaseSize{P::unit_count(plan), P::kGates, P::kExchanged, P::kScratch}...};
    }

    std::tuple<P...> phases_;
};

template <class... P>
size_t workspace_bytes(CellType<Phases<P...>>, const Plan& plan) {
    return Phases<P...>::workspace_layout(plan).end;
}

// Returns the size of the weights that a host may have packed ahead of its calls, on the CPU only.
template <class... P>
size_t prepared_bytes(CellType<Phases<P...>>, const Plan& plan) {
    if (plan.device() != TRTRNN_CPU) return 0;
    return Phases<P...>::workspace_layout(plan).packed_bytes + DenseWorkspace::kAlignment;
}

}  // namespace trtrnn
