// This is the main schedule of layers, in which a vector holds neighbouring units of one row.
//
// It goes through time in chunks. One stage copies a chunk's inputs to the workspace, without the
// padded ones. Each part then multiplies them all by the input weights of its own units, and takes
// those units through the chunk's steps while the products are still in the cache.
//
// If the steps are too short for threads to share, the parts divide the input product by its rows
// instead, and the first then takes all the units through the chunk.
#pragma once

#include "cpu/layer_tensors.h"
#include "cpu/layer_weights.h"
#include "cpu/work_split.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// These lanes serve the units after the last whole tile. Masked stores are slow on AMD's CPUs, so a
// whole vector goes without.
struct TailLanes {
    using Real = Floats;
    int count;

    TRTRNN_INLINE Floats load(const float* from) const {
        return count >= Floats::kLanes ? cpu::load(from) : load_first(from, count);
    }
    TRTRNN_INLINE void store(float* to, Floats value) const {
        count >= Floats::kLanes ? cpu::store(to, value) : store_first(to, value, count);
    }
};

// This takes one range of rows through one direction of a layer.
template <class Cell>
class ByUnits {
public:
    ByUnits(const Cell& cell, const LayerLayout& layout, const LayerTensors& tensors,
            const char* packed, float* workspace, RowRange range, int parts, bool shares_units)
        : cell_(cell),
          layout_(layout),
          tensors_(tensors),
          packed_(packed + range.direction * layout.packed_direction),
          direction_(range.direction),
          parts_(parts),
          unit_parts_(shares_units ? parts : 1),
          first_row_(range.first),
          rows_(range.end - range.first) {
        const int64_t row = direction_ * layout.batch + first_row_;
        const int64_t chunk_row =
            direction_ * layout.chunk_rows + first_row_ * (layout.steps ? layout.chunk_steps : 0);
        slots_ = reinterpret_cast<uint32_t*>(workspace + layout.slots) + chunk_row + row;
        staged_ = workspace + layout.staged + chunk_row * layout.staged_pitch;
        input_products_ = workspace + layout.input_products + chunk_row * layout.product_pitch;
        recurrent_products_ = workspace + layout.recurrent_products + row * layout.product_pitch;
        states_ = workspace + layout.states + row * layout.state_pitch;
        quantized_ =
            workspace + layout.quantized + row * layout.kMostParts * layout.quantized_pitch;
    }

    // Products take their weights in alternating orders, and `backwards` gives that of the first.
    void run(Member& member, bool backwards) const {
        int64_t first = 0;
        do {
            const int64_t end = std::min(first + layout_.chunk_steps, layout_.steps);
            member.stage(false, [&](int part) {
                if (first == 0) load_states(part);
                const Share slots = stage_inputs(first, end, part);
                if (unit_parts_ < parts_)
                    cell_.each([&]<class P, class Index>(const P&, Index) {
                        const Share units{0, layout_.phases[Index::value].units};
                        if (P::kTakesInput) multiply_inputs<P, Index::value>(slots, units, false);
                    });
            });
            if (unit_parts_ == parts_) {
                run_chunk(member, first, end, backwards);
            } else {
                member.stage(false, [&](int part) {
                    Member alone(nullptr, 1, 0);
                    if (part == 0) run_chunk(alone, first, end, backwards);
                });
            }
            first = end;
        } while (first < layout_.steps);
        member.stage(false, [&](int part) { store_states(part); });
    }

private:
    enum Region { kEvenH, kOddH, kBetweenPhases, kCarried };
    static constexpr uint32_t kPadded = ~0u;

    // This is a part's share of some rows, slots or units.
    struct Share {
        int64_t first, end;
    };

    float* state(int region, int64_t row = 0) const {
        return states_ + region * layout_.state_region + row * layout_.state_pitch;
    }
    // Returns the h that enters a step.
    float* h(int64_t step, int64_t row = 0) const { return state(int(step % 2), row); }

    static Share share_of(int64_t count, int parts, int part, int64_t multiple = 1) {
        if (parts == 1) return {0, count};
        const auto edge = [&](int i) {
            return std::min(share(divide_up(count, multiple), parts, i) * multiple, count);
        };
        return {edge(part), edge(part + 1)};
    }

    void load_states(int part) const {
        for (auto [r, end] = share_of(rows_, parts_, part); r < end; ++r) {
            if constexpr (Cell::kRecurrent) tensors_.h.load(direction_, first_row_ + r, h(0, r));
            if constexpr (Cell::kCarries)
                tensors_.c.load(direction_, first_row_ + r, state(kCarried, r));
            if constexpr (!Cell::kRecurrent)
                std::fill_n(state(kCarried + 1, r), tensors_.c.size, 0.f);
        }
    }

    void store_states(int part) const {
        for (auto [r, end] = share_of(rows_, parts_, part); r < end; ++r) {
            const bool zero = tensors_.ends_in_zeros(first_row_ + r);
            tensors_.h.store(direction_, first_row_ + r, h(layout_.steps, r), zero);
            tensors_.c.store(direction_, first_row_ + r, state(kCarried, r), zero);
        }
    }

    // Gives each step and row that is not padded the next slot, and copies its input there. The
    // first entry of `slots_` counts them, and the others hold their numbers. Returns the slots
    // that this part has filled.
    Share stage_inputs(int64_t first_step, int64_t end_step, int part) const {
        const auto [first, end] = share_of((end_step - first_step) * rows_, parts_, part);
        uint32_t count = 0;
        Share own{0, 0};
        for (int64_t step = first_step, i = 0; step < end_step; ++step) {
            const int64_t t = tensors_.time(step, direction_);
            for (int64_t row = first_row_; row < first_row_ + rows_; ++row, ++i) {
                if (i == first) own = {count, count};
                const uint32_t slot = tensors_.is_padded(t, row) ? kPadded : count++;
                if (i < first || i >= end) continue;
                slots_[1 + i] = slot, own.end = count;
                if (slot != kPadded)
                    stage_row(layout_.packed_type, tensors_.input.at(0, t, row), layout_.input_size,
                              staged_ + slot * layout_.staged_pitch);
            }
        }
        if (part == 0) slots_[0] = count;
        return own;
    }

    void run_chunk(Member& member, int64_t first, int64_t end, bool& backwards) const {
        // Without a recurrent product no part needs another's results, so a chunk is one stage.
        const int64_t stage_steps = Cell::kRecurrent ? 1 : end - first;
        for (int64_t step = first; step < end; step += stage_steps, backwards = !backwards)
            cell_.each([&]<class P, class Index>(const P& phase, Index) {
                member.stage(backwards, [&](int part) {
                    constexpr int kIndex = Index::value;
                    const Share units =
                        share_of(layout_.phases[kIndex].units, unit_parts_, part, kTileUnits);
                    if (units.first == units.end) return;
                    const bool starts_chunk =
                        P::kTakesInput && step == first && unit_parts_ == parts_;
                    const uint32_t* const slots = slots_ + 1 + (step - first) * rows_;
                    if (starts_chunk && !backwards)
                        multiply_inputs<P, kIndex>({0, slots_[0]}, units, backwards);
                    if constexpr (P::kRecurrent)
                        multiply_states<P, kIndex>(step, slots, units, part, backwards);
                    if (starts_chunk && backwards)
                        multiply_inputs<P, kIndex>({0, slots_[0]}, units, backwards);
                    for (int64_t i = 0; i < stage_steps; ++i)
                        update<P, kIndex>(phase, step + i, slots + i * rows_, units);
                });
            });
    }

    template <class P, int kIndex>
    void multiply_inputs(Share slots, Share units, bool backwards) const {
        const LayerLayout::Phase& sizes = layout_.phases[kIndex];
        float* const products = input_products_ + slots.first * layout_.product_pitch;
        multiply(layout_, sizes.input, packed_,
                 {units.first * P::kGates, units.end * P::kGates,
                  staged_ + slots.first * layout_.staged_pitch, slots.end - slots.first,
                  layout_.staged_pitch, products + sizes.first_column, backwards});
    }

    template <class P, int kIndex>
    TRTRNN_INLINE void multiply_states(int64_t step, const uint32_t* slots, Share units, int part,
                                       bool backwards) const {
        // Padded rows at either end are left out. In a batch that is sorted by length, that is all.
        int64_t first = 0, end = rows_;
        while (first < end && slots[first] == kPadded) ++first;
        while (first < end && slots[end - 1] == kPadded) --end;
        if (first == end) return;

        const LayerLayout::Phase& sizes = layout_.phases[kIndex];
        const int64_t inputs = sizes.recurrent.inputs;
        LayerProduct product{
            units.first * P::kGates,
            units.end * P::kGates,
            kIndex == 0 ? h(step, first) : state(kBetweenPhases, first),
            end - first,
            layout_.state_pitch,
            recurrent_products_ + first * layout_.product_pitch + sizes.first_column,
            backwards};
        const auto row = [&](int64_t r) { return product.rows + r * product.pitch; };
        product.rows_are_zero = step == 0 && kIndex == 0;
        for (int64_t r = 0; r < product.row_count && product.rows_are_zero; ++r)
            product.rows_are_zero =
                std::all_of(row(r), row(r) + inputs, [](float x) { return x == 0; });
        // Other cores wrote the rows. Without a prefetch their lines would arrive one at a time.
        if (unit_parts_ > 1)
            for (int64_t r = 0; r < std::min<int64_t>(product.row_count, kBlockRows); ++r)
                prefetch(row(r), inputs);
        if (layout_.packed_type == TRTRNN_INT8) {
            float* const bytes = quantized_ + part * rows_ * layout_.quantized_pitch;
            for (int64_t r = 0; r < product.row_count; ++r)
                stage_row(TRTRNN_INT8, row(r), inputs, bytes + r * layout_.quantized_pitch);
            product.rows = bytes, product.pitch = layout_.quantized_pitch;
        }
        multiply(layout_, sizes.recurrent, packed_, product);
    }

    template <class P, int kIndex>
    __attribute__((noinline)) TRTRNN_FLATTEN void update(const P& given, int64_t step,
                                                         const uint32_t* slots, Share units) const {
        constexpr bool kIsLast = kIndex == Cell::kCount - 1;
        const P phase = given;  // The compiler knows that no store changes a copy.
        const LayerLayout::Phase& sizes = layout_.phases[kIndex];
        const int64_t t = tensors_.time(step, direction_), region = layout_.state_region;
        const int64_t tail = units.end - (units.end - units.first) % kTileUnits;
        const int64_t first_column = direction_ * sizes.units;
        for (int64_t r = 0; r < rows_; ++r) {
            const int64_t row = first_row_ + r;
            const float* const before = h(step, r);
            float* const after = kIsLast ? h(step + 1, r) : state(kBetweenPhases, r);
            float* const carried = state(kCarried, r);
            float* const output = tensors_.output.at(direction_, t, row);
            if (slots[r] == kPadded) {
                if (kIsLast) std::fill(output + units.first, output + units.end, 0.f);
                if (kIsLast && P::kRecurrent)
                    std::copy(before + units.first, before + units.end, after + units.first);
                continue;
            }
            const float* const input =
                input_products_ + slots[r] * layout_.product_pitch + sizes.first_column;
            const float* const recurrent =
                recurrent_products_ + r * layout_.product_pitch + sizes.first_column;

            // The first gate of unit `u` is at `column`, and each further one `stride` later.
            const auto update_units = [&]<class L>(L lanes, int64_t u, int64_t column,
                                                   int64_t stride) {
                using R = typename L::Real;
                LayerUnit<R, P::kGates> unit;
                TRTRNN_UNROLL
                for (int k = 0; k < P::kGates; ++k) {
                    if (P::kTakesInput) unit.input[k] = load_whole<R>(input + column + k * stride);
                    if (P::kRecurrent)
                        unit.recurrent[k] = load_whole<R>(recurrent + column + k * stride);
                }
                if (P::kRecurrent) unit.h = load_whole<R>(before + u);
                for (int k = 0; k < P::kCarried; ++k)
                    unit.carried[k] = load_whole<R>(carried + k * region + u);
                const R value =
                    phase.update(lanes, Coord{row, first_column + u, direction_}, t, unit);
                for (int k = 0; k < P::kCarried; ++k)
                    store_whole(carried + k * region + u, unit.carried[k]);
                if (P::kRecurrent) store_whole(after + u, value);
                if (kIsLast) lanes.store(output + u, value);
            };
            for (int64_t u = units.first; u < tail; u += kTileUnits)
                update_units(PairLanes<float>{}, u, u * P::kGates, kTileUnits);
            for (int64_t u = tail; u < units.end; u += Floats::kLanes)
                update_units(TailLanes{int(units.end - u)}, u, tail * P::kGates + u - tail,
                             units.end - tail);
        }
    }

    const Cell& cell_;
    const LayerLayout& layout_;
    const LayerTensors& tensors_;
    const char* const packed_;
    const int direction_, parts_, unit_parts_;
    const int64_t first_row_, rows_;
    // These point to the range's own rows in each region of the workspace.
    uint32_t* slots_;
    float *staged_, *input_products_, *recurrent_products_, *states_, *quantized_;
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
