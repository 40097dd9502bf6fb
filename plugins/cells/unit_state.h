// Every dense schedule runs a phase through `UnitState`, which handles padding, the extra iteration
// and the exchange of h. That leaves a cell nothing but its equations.
#pragma once

#include "cells/dense_contract.h"

namespace trtrnn {

// This holds what one unit, or one vector of units, has in registers during an iteration.
template <class P, class L>
struct UnitState {
    using Traits = PhaseTraits<P, L>;
    using R = typename L::Real;
    using Result = typename Traits::Result;

    // The default inputs count as padded, so the extra iteration leaves the states as they are.
    struct Inputs {
        typename Traits::Fetched fetched{};
        int32_t padded = 1;
    };

    typename Traits::Constants constants{};
    Values<R, P::kStates> states{};
    Inputs inputs{};
    Result result{};

    static TRTRNN_INLINE Inputs fetch(const P& phase, L lanes, auto position, auto t, auto row) {
        return {phase.fetch(lanes, position), phase.padded(t, row)};
    }

    // Loads all that an iteration needs, for a schedule that keeps nothing between iterations.
    // Returns the position to pass to `store`.
    template <class I>
    TRTRNN_INLINE Position<I> load(const P& phase, L lanes, CoordOf<I> coord, I iteration) {
        const I t = phase.time_of(iteration, coord.direction);
        const Position<I> position = phase.locate(coord, t);
        constants = phase.constants(lanes, UnitCoord<I>{coord.column, coord.direction});
        states =
            iteration > 0 ? phase.load_states(lanes, position) : phase.initial_states(lanes, coord);
        if (!phase.is_extra(iteration)) inputs = fetch(phase, lanes, position, t, coord.row);
        return position;
    }

    // Updates the states, and returns this unit's part of the vector for the next phase.
    TRTRNN_INLINE Values<R, P::kExchanged> step(const P& phase,
                                                const Values<R, P::kGates>& products) {
        Values<R, P::kExchanged> exchanged{};
        if constexpr (P::kOwnsH && P::kBackward) states[0] = states[0] + products[0];
        result = inputs.padded ? Result{}
                               : phase.step(constants, inputs.fetched, products, states, exchanged);
        if constexpr (P::kOwnsH && !P::kBackward) exchanged[0] = states[0];
        return exchanged;
    }

    // Stores the step's outputs and the states.
    template <class I>
    TRTRNN_INLINE void store(const P& phase, L lanes, Position<I> position, I iteration) const {
        if (!phase.is_extra(iteration)) phase.store(lanes, position, result);
        phase.store_states(lanes, position, states);
    }
};

}  // namespace trtrnn
