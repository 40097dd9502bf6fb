// This pass drops dead instructions, divides the rest into stages, and adds the moves that connect
// them to the tensors and to each other.
#include <algorithm>
#include <utility>

#include "core/program/passes.h"

namespace trtrnn::program {
namespace {

class Staging {
public:
    Staging(const Program& program, Target target, int slots, Lowered& lowered)
        : program_(program), target_(target), slots_(slots), lowered_(lowered) {}

    Graph run() {
        for (const Value& value : program_.values) graph_.nodes.push_back({value});
        find_live_values();
        stage_instructions(program_.before, target_ == Target::cpu);
        graph_.loop_stage = stage_;
        stage_instructions(program_.inside, false);
        stage_instructions(program_.after, target_ == Target::cpu);
        place_inputs();
        add_stores(add_loads());
        add_spills();
        add_updates();

        std::ranges::stable_sort(turns_, {}, [&](const std::pair<Turn, int32_t>& turn) {
            return std::pair(node(turn.second).stage, turn.first);
        });
        for (const auto& [turn, index] : turns_) graph_.order.push_back(index);
        return std::move(graph_);
    }

private:
    // Within a stage, nodes run in this order. A state is saved early, so that its next value can
    // be computed in its place.
    enum Turn { kLoad, kSaveState, kCompute, kSave, kUpdate };

    Node& node(int32_t index) { return graph_.nodes[index]; }
    View whole(int32_t index) { return {index, 0, 1, node(index).width, 0, 1}; }
    uint8_t slot_of(int item) const { return uint8_t(std::min(item, slots_ - 1)); }
    Turn turn_to_save(int32_t index) const {
        return program_.states.contains(index) ? kSaveState : kSave;
    }

    int32_t add(Node added) {
        graph_.nodes.push_back(std::move(added));
        return int32_t(graph_.nodes.size()) - 1;
    }

    int32_t add_move(Opcode op, int32_t source, int stage, Turn turn, std::optional<Place> to) {
        turns_.emplace_back(turn, add({{op, node(source).width, {whole(source)}}, stage, to}));
        return turns_.back().second;
    }

    // Returns the place at the end of a row that has `width` elements so far, and widens the row.
    static Place append(Region region, uint8_t slot, int32_t& width, int32_t added) {
        return {region, slot, std::exchange(width, width + added)};
    }

    void find_live_values() {
        is_live_.resize(program_.values.size());
        for (const int32_t index : program_.next_states) is_live_[index] = true;
        for (const int32_t index : program_.outputs) is_live_[index] = true;
        for (int32_t index = program_.after.end - 1; index >= 0; --index)
            for (const View& view : node(index).views)
                if (is_live_[index]) is_live_[view.value] = true;
    }

    void stage_instructions(Range range, bool hoists) {
        for (int32_t index = range.first; index < range.end; ++index) {
            if (!is_live_[index]) continue;
            const int32_t operand = node(index).views[0].value;
            // Constants and numbers have no row for each step.
            const bool is_hoisted = hoists && node(index).op == Opcode::product &&
                                    !program_.constants.contains(operand) &&
                                    !program_.numbers.contains(operand);
            node(index).stage = stage_ + is_hoisted;
            stage_ += 2 * is_hoisted;
            turns_.emplace_back(kCompute, index);
        }
    }

    void place_inputs() {
        for (int32_t index = program_.states.first; index < program_.states.end; ++index) {
            Node& state = node(index);
            state.stage = graph_.loop_stage;
            state.place = append(Region::frame, 0, lowered_.frame_width,
                                 room_for(target_, state.op, state.width));
            lowered_.states.push_back({state.place->offset, lowered_.states_width, state.width});
            lowered_.states_width += state.width;
        }
        for (int32_t index = program_.constants.first; index < program_.constants.end; ++index)
            node(index).place =
                append(Region::constants, 0, lowered_.constants_width, node(index).width);
        for (int32_t i = 0; i < program_.numbers.size(); ++i)
            node(program_.numbers.first + i).place = {Region::numbers, 0, i};
    }

    // Loads each sequence in the first stage that needs it. Returns the last stage that has a load.
    int add_loads() {
        std::vector<int> needed(program_.values.size(), stage_);
        for (const auto& [turn, index] : turns_)
            for (const View& view : node(index).views)
                needed[view.value] = std::min(needed[view.value], node(index).stage / 2 * 2);
        for (const int32_t index : program_.next_states)
            needed[index] = std::min(needed[index], graph_.loop_stage);

        int last_stage = 0;
        for (int32_t index = 0; index < program_.sequences.end; ++index) {
            const uint8_t slot = slot_of(index);
            const int32_t width = node(index).width;
            const Place from =
                append(Region::sequences, slot, lowered_.sequence_widths[slot], width);
            if (!is_live_[index]) continue;
            const View source = whole(add({{Opcode::input, width}, -1, from}));
            node(index) = {{Opcode::load, width, {source}}, needed[index]};
            turns_.emplace_back(kLoad, index);
            last_stage = std::max(last_stage, needed[index]);
        }
        return last_stage;
    }

    // An output may share its memory with a sequence, so its store waits for the last load.
    void add_stores(int last_load_stage) {
        for (int i = 0; i < int(program_.outputs.size()); ++i) {
            const int32_t source = program_.outputs[i];
            const uint8_t slot = slot_of(i);
            const Place to =
                append(Region::outputs, slot, lowered_.output_widths[slot], node(source).width);
            const int ready = (node(source).stage + 1) / 2 * 2;
            const Turn turn = turn_to_save(source);
            add_move(Opcode::store, source,
                     turn == kSaveState ? ready : std::max(ready, last_load_stage), turn, to);
        }
    }

    // Threads that share the loop each compute all of its values, in frames of their own. So what a
    // later stage reads reaches the chunk by a separate move, which they divide among them.
    void add_spills() {
        std::vector<int32_t> spills(graph_.nodes.size(), -1);
        for (size_t i = 0, count = turns_.size(); i < count; ++i) {
            const int32_t reader = turns_[i].second;
            if (node(reader).stage <= graph_.loop_stage) continue;
            for (size_t v = 0; v < node(reader).views.size(); ++v) {
                const int32_t source = node(reader).views[v].value;
                if (node(source).stage != graph_.loop_stage) continue;
                if (spills[source] < 0)
                    spills[source] = add_move(Opcode::spill, source, graph_.loop_stage,
                                              turn_to_save(source), {});
                node(reader).views[v].value = spills[source];
            }
        }
    }

    void add_updates() {
        for (int32_t i = 0; i < program_.states.size(); ++i)
            add_move(Opcode::join, program_.next_states[i], graph_.loop_stage, kUpdate,
                     node(program_.states.first + i).place);
    }

    const Program& program_;
    const Target target_;
    const int slots_;
    Lowered& lowered_;

    Graph graph_;
    std::vector<bool> is_live_;
    std::vector<std::pair<Turn, int32_t>> turns_;
    int stage_ = 0;
};

}  // namespace

Graph stage(const Program& program, Target target, int slots, Lowered& lowered) {
    return Staging(program, target, slots, lowered).run();
}

}  // namespace trtrnn::program
