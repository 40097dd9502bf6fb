// This file states the contract of a dense cell, which dense.h describes, for the compiler.
#pragma once

#include "cells/dense.h"

namespace trtrnn {

// A GPU block holds its partial products of every gate in 48 KB of shared memory. Nothing limits
// the number of phases, states or exchanged values.
constexpr int kMostGates = 8;

template <class P>
concept DensePhase = std::derived_from<
    P, Phase<typename P::Element, P::kBackward, P::kGates, P::kExchanged, P::kStates, P::kOwnsH>>;

namespace dense_contract {

template <class P, class L>
using FetchedOf = decltype(std::declval<const P&>().fetch(L{}, Position<int64_t>{}));

template <class P, class L>
using ResultOf = typename P::template Result<typename L::Real>;

template <class P, class L>
concept HasFetch = std::default_initializable<FetchedOf<P, L>>;

template <class P, class L>
concept HasResult = std::default_initializable<ResultOf<P, L>>;

template <class P, class L, class R = typename L::Real>
concept HasStep = requires(const P phase, const ConstantsOf<P, L> constants,
                           const FetchedOf<P, L> fetched, const Values<R, P::kGates> products,
                           Values<R, P::kStates> states, Values<R, P::kExchanged> exchanged) {
    { phase.step(constants, fetched, products, states, exchanged) } -> std::same_as<ResultOf<P, L>>;
};

template <class P, class L>
concept HasStore = requires(const P phase, const ResultOf<P, L> result) {
    phase.store(L{}, Position<int64_t>{}, result);
};

template <class P>
consteval bool check_counts() {
    static_assert(DensePhase<P>,
                  "a phase must derive from Phase, and leave its counts as they are");
    static_assert(FitsKernelParameters<P>, "a phase must be trivially copyable and within 3 KB");
    static_assert(P::kGates >= 1 && P::kGates <= kMostGates, "a phase must have 1 to 8 gates");
    static_assert(P::kStates >= 1, "a phase needs a state, from which it takes its size");
    static_assert(P::kExchanged >= 1, "a phase must exchange at least one value");
    static_assert(!P::kOwnsH || P::kBackward || P::kExchanged == 1,
                  "the forward phase that owns h must exchange h and nothing else");
    static_assert(!P::kOwnsH || !P::kBackward || P::kGates == 1,
                  "the backward phase that owns h must have one product, the gradient of h");
    return true;
}

}  // namespace dense_contract

// Checks the part of the contract that calls none of the phases' functions. nvcc lets host code
// check no more than this, since it hides the return types of device functions there.
template <class... P>
consteval bool check_dense_cell() {
    static_assert((dense_contract::check_counts<P>() && ...));
    using First = typename Phases<P...>::First;
    static_assert((std::same_as<typename P::Element, typename First::Element> && ...),
                  "the phases of a cell must have the same element type");
    static_assert(((P::kBackward == First::kBackward) && ...),
                  "the phases of a cell must be all forward or all backward");
    constexpr bool kOwnsH[] = {P::kOwnsH...};
    static_assert((int(P::kOwnsH) + ...) == 1 && kOwnsH[First::kBackward ? 0 : sizeof...(P) - 1],
                  "exactly one phase must own h: the last of a forward pass, or the first of a "
                  "backward pass");
    constexpr int kScratch = std::max({P::kScratch...});
    static_assert(((P::kScratch == 0 || P::kScratch == kScratch) && ...),
                  "the phases that share the scratch tensor must have the same kScratch");
    return true;
}

// This checks a phase's functions with lanes of type L, and names the types that they return. Every
// dense schedule takes its types from here, so none can run a phase that was not checked.
template <class P, class L>
struct PhaseTraits {
    static_assert(HasConstants<P, L>, "a phase needs constants(lanes, coord) const");
    static_assert(dense_contract::HasFetch<P, L>, "a phase needs fetch(lanes, position) const");
    static_assert(dense_contract::HasResult<P, L>, "a phase needs a type Result<R>");
    static_assert(dense_contract::HasStep<P, L>,
                  "a phase needs Result<R> step(constants, fetched, products, states, exchanged) "
                  "const, where the last three are Values of kGates, kStates and kExchanged");
    static_assert(dense_contract::HasStore<P, L>,
                  "a phase needs store(lanes, position, result) const");

    static constexpr bool kChecked = true;  // Naming this is enough to run the checks.
    using Constants = ConstantsOf<P, L>;
    using Fetched = dense_contract::FetchedOf<P, L>;
    using Result = dense_contract::ResultOf<P, L>;
};

}  // namespace trtrnn
