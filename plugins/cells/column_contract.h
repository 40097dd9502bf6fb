// This file states the contract of a column cell, which columns.h describes, for the compiler.
#pragma once

#include "cells/columns.h"

namespace trtrnn {

// A GPU passes the transitions of at least 8 steps through shared memory, which bounds their size.
constexpr int kMostTransitionValues = 16;
// A CPU task keeps the constants and sums of several vectors of columns in 24 KB of its stack.
constexpr int kMostColumnValues = 64;

template <class Cell>
concept ColumnCell = std::derived_from<Cell, Columns> && std::floating_point<typename Cell::Scalar>;

namespace column_contract {

template <class Cell, class L>
using StateOf = decltype(std::declval<const Cell&>().initial_state(L{}, Coord{}));

template <class Cell, class L>
using FetchedOf = decltype(std::declval<const Cell&>().fetch(L{}, Coord{}, int64_t{}));

template <class Cell, class L>
using StepOf = decltype(std::declval<const Cell&>().prepare(std::declval<ConstantsOf<Cell, L>>(),
                                                            std::declval<FetchedOf<Cell, L>>()));

template <class Cell, class L>
using TransitionOf = decltype(StepOf<Cell, L>::transition);

template <class Cell, class L>
using SumsOf = GradientSums<typename L::Real, Cell::kParameterGradients>;

template <class Cell, class L>
concept HasInitialState = std::same_as<StateOf<Cell, L>, typename L::Real> ||
                          std::same_as<StateOf<Cell, L>, Compensated<typename L::Real>>;

template <class Cell, class L>
concept HasFetch = std::default_initializable<FetchedOf<Cell, L>>;

template <class Cell, class L>
concept HasTransition = requires(const TransitionOf<Cell, L> transition, StateOf<Cell, L> state) {
    { transition.apply(state) } -> std::same_as<StateOf<Cell, L>>;
};

template <class Cell, class L>
concept HasStore = requires(const Cell cell, const ConstantsOf<Cell, L> constants,
                            const StepOf<Cell, L> step, typename L::Real r, SumsOf<Cell, L> sums) {
    cell.store(L{}, Coord{}, int64_t{}, constants, step, r, r, sums);
};

template <class Cell, class L>
concept HasStoreZeros = requires(const Cell cell) { cell.store_zeros(L{}, Coord{}, int64_t{}); };

template <class Cell, class L>
concept HasStoreFinalState = requires(const Cell cell, StateOf<Cell, L> state) {
    cell.store_final_state(L{}, Coord{}, state);
};

template <class Cell>
concept HasParameterGradient = requires(const Cell cell) {
    { cell.parameter_gradient(0, int64_t{}) } -> std::same_as<typename Cell::Scalar*>;
};

// The scan takes a transition apart into its two numbers, and puts it together again.
template <class Cell, class L>
concept Composes =
    requires(const TransitionOf<Cell, L> transition, StateOf<Cell, L> state, typename L::Real r) {
        { TransitionOf<Cell, L>::identity() } -> std::same_as<TransitionOf<Cell, L>>;
        { transition.then(transition) } -> std::same_as<TransitionOf<Cell, L>>;
        { transition.apply(r) } -> std::same_as<typename L::Real>;
        { transition.compensate(state, r) } -> std::same_as<StateOf<Cell, L>>;
        TransitionOf<Cell, L>{r, r};
        requires sizeof(transition) == 2 * sizeof(r);
    };

}  // namespace column_contract

// Checks the part of the contract that calls none of the cell's functions. nvcc lets host code
// check no more than this, since it hides the return types of device functions there.
template <class Cell>
consteval bool check_column_cell() {
    static_assert(ColumnCell<Cell>,
                  "a cell must be Phases<...>, or derive from Columns and name its Scalar type");
    static_assert(FitsKernelParameters<Cell>, "a cell must be trivially copyable and within 3 KB");
    return true;
}

// This checks a cell's functions with lanes of type L, and names the types that they return. Every
// column schedule takes its types from here, so none can run a cell that was not checked.
template <class Cell, class L>
struct ColumnTraits {
    static_assert(HasConstants<Cell, L>, "a column cell needs constants(lanes, coord) const");
    static_assert(column_contract::HasInitialState<Cell, L>,
                  "a column cell needs initial_state(lanes, coord) const, which returns one "
                  "L::Real or one Compensated<L::Real>");
    static_assert(column_contract::HasFetch<Cell, L>,
                  "a column cell needs fetch(lanes, coord, t) const");
    static_assert(column_contract::HasTransition<Cell, L>,
                  "a column cell needs prepare(constants, fetched) const, whose result has a "
                  "transition with apply(state)");
    static_assert(column_contract::HasStore<Cell, L>,
                  "a column cell needs store(lanes, coord, t, constants, step, before, after, "
                  "sums) const, where sums is GradientSums<R, kParameterGradients>&");
    static_assert(column_contract::HasStoreZeros<Cell, L>,
                  "a column cell needs store_zeros(lanes, coord, t) const");
    static_assert(column_contract::HasStoreFinalState<Cell, L>,
                  "a column cell needs store_final_state(lanes, coord, state) const");
    static_assert(column_contract::HasParameterGradient<Cell> == (Cell::kParameterGradients > 0),
                  "a column cell needs Scalar* parameter_gradient(k, column) const if, and only "
                  "if, kParameterGradients is above 0");
    static_assert(!Cell::kLinear || column_contract::Composes<Cell, L>,
                  "with kLinear, the transition must be two numbers and have identity, then and "
                  "compensate, as Affine does");

    static constexpr bool kChecked = true;  // Naming this is enough to run the checks.
    using Constants = ConstantsOf<Cell, L>;
    using State = column_contract::StateOf<Cell, L>;
    using Fetched = column_contract::FetchedOf<Cell, L>;
    using Step = column_contract::StepOf<Cell, L>;
    using Transition = column_contract::TransitionOf<Cell, L>;
    using Sums = column_contract::SumsOf<Cell, L>;

    static_assert(sizeof(Transition) <= kMostTransitionValues * sizeof(typename L::Real),
                  "a transition may hold at most 16 numbers");
    static_assert(sizeof(Constants) / sizeof(typename L::Real) + Cell::kParameterGradients <=
                      kMostColumnValues,
                  "a column may have at most 64 constants and parameter gradients together");
};

}  // namespace trtrnn
