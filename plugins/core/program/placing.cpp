// This pass gives each value its place. It reuses the memory of dead values, so that a frame stays
// in the cache, and computes values where a copy would otherwise have to take them.
#include <algorithm>

#include "core/program/passes.h"

namespace trtrnn::program {
namespace {

// A product of fewer multiplications does not repay the wait of threads that share it.
constexpr int64_t kLeastSharedProduct = 16 << 10;

// This hands out the stretches of one region.
class Arena {
public:
    explicit Arena(int32_t start) : start_(start), width_(start) {}

    int32_t width() const { return width_; }

    // Returns the first free stretch of this size.
    int32_t find(int32_t size) const {
        int32_t offset = start_;
        for (const Stretch& used : used_) {
            if (offset + size <= used.first) break;
            offset = used.end;
        }
        return offset;
    }

    void take(int32_t offset, int32_t size, int last_use) {
        used_.insert(std::ranges::lower_bound(used_, offset, {}, &Stretch::first),
                     {offset, offset + size, last_use});
        width_ = std::max(width_, offset + size);
    }

    void free_before(int position) {
        std::erase_if(used_, [&](const Stretch& used) { return used.last_use < position; });
    }

private:
    struct Stretch {
        int32_t first, end;
        int last_use;
    };

    const int32_t start_;
    int32_t width_;
    std::vector<Stretch> used_;  // These are sorted by their offsets.
};

class Placing {
public:
    Placing(Graph& graph, const Program& program, Target target, Lowered& lowered)
        : graph_(graph),
          program_(program),
          target_(target),
          lowered_(lowered),
          lives_(graph.nodes.size()),
          frame_(lowered.frame_width) {}

    void run() {
        find_lives();
        place_next_states();
        if (target_ == Target::cpu) place_large_products();
        nest_pieces();
        for (const int32_t index : graph_.order) {
            if (node(index).place) continue;
            const Life& life = lives_[index];
            if (!node(life.owner).place) allocate(life.owner, life.made);
            Place within = *node(life.owner).place;
            within.offset += life.offset;
            node(index).place = within;
        }
        lowered_.frame_width = frame_.width();
        lowered_.chunk_width = chunk_.width();
    }

private:
    // Positions count along the graph's order. A value lies at `offset` within its `owner`, which
    // is a join or the value itself.
    struct Life {
        int made = -1, last_use = -1;
        int32_t owner = 0, offset = 0;
    };

    Node& node(int32_t index) const { return graph_.nodes[index]; }
    Node& node_at(int position) const { return node(graph_.order[position]); }

    void find_lives() {
        for (size_t index = 0; index < lives_.size(); ++index) lives_[index].owner = int32_t(index);
        for (int position = 0; position < int(graph_.order.size()); ++position) {
            lives_[graph_.order[position]].made = position;
            for (const View& view : node_at(position).views) lives_[view.value].last_use = position;
        }
    }

    // Returns whether a node reads each element of `owner` only to write that same element.
    bool may_overwrite(const Node& writer, int32_t owner) const {
        return is_elementwise(writer.op) &&
               std::ranges::all_of(writer.views, [&](const View& view) {
                   const Life& life = lives_[view.value];
                   return life.owner != owner ||
                          (view.is_contiguous() && life.offset + view.offset == 0);
               });
    }

    void place_next_states() {
        for (int32_t i = 0; i < program_.states.size(); ++i) {
            const int32_t state = program_.states.first + i, index = program_.next_states[i];
            Node& next = node(index);
            if (next.place || next.stage != graph_.loop_stage || next.op == Opcode::product)
                continue;
            const int made = lives_[index].made, last_use = lives_[state].last_use;
            if (last_use < made || (last_use == made && may_overwrite(next, state)))
                next.place = node(state).place;
        }
    }

    void place_large_products() {
        for (const int32_t index : graph_.order) {
            Node& product = node(index);
            if (product.op != Opcode::product || product.stage != graph_.loop_stage ||
                int64_t(product.width) * product.views[0].inner < kLeastSharedProduct)
                continue;
            product.place = {Region::exchange, 0, lowered_.exchange_width};
            lowered_.exchange_width += room_for(target_, product.op, product.width);
        }
    }

    // Makes a join the owner of the pieces that it takes whole. A product may write past its end,
    // so it keeps its own memory.
    void nest_pieces() {
        for (int position = int(graph_.order.size()) - 1; position >= 0; --position) {
            const Node& join = node_at(position);
            if (join.op != Opcode::join || join.place) continue;
            const int32_t owner = lives_[graph_.order[position]].owner;
            int32_t offset = lives_[graph_.order[position]].offset;
            for (const View& view : join.views) {
                const Node& piece = node(view.value);
                Life& life = lives_[view.value];
                if (!piece.place && life.owner == view.value && piece.stage == join.stage &&
                    piece.op != Opcode::product && view.is_contiguous() &&
                    view.size() == piece.width) {
                    life.owner = owner, life.offset = offset;
                    lives_[owner].last_use = std::max(lives_[owner].last_use, life.last_use);
                }
                offset += view.size();
            }
        }
    }

    // Finds memory for an owner, whose first element is written at `position`.
    void allocate(int32_t owner, int position) {
        Node& value = node(owner);
        const int32_t size = room_for(target_, value.op, value.width);
        int last_use = lives_[owner].last_use;
        const int last_stage = node_at(last_use).stage;
        if (last_stage != value.stage) {
            // Threads are at different points of one stage, so nothing is reused before it ends.
            while (last_use + 1 < int(graph_.order.size()) &&
                   node_at(last_use + 1).stage == last_stage)
                ++last_use;
            chunk_.free_before(position);
            value.place = {Region::chunk, 0, chunk_.find(size)};
            return chunk_.take(value.place->offset, size, last_use);
        }
        const std::optional<Place> reused = dying_operand(value, position);
        frame_.free_before(position + reused.has_value());
        value.place = reused.value_or(Place{Region::frame, 0, frame_.find(size)});
        frame_.take(value.place->offset, size, last_use);
    }

    // Returns the place of an operand that a value may overwrite, because nothing reads it later.
    std::optional<Place> dying_operand(const Node& value, int position) const {
        if (!is_elementwise(value.op)) return {};
        for (const View& view : value.views) {
            const int32_t owner = lives_[view.value].owner;
            const Place& place = *node(owner).place;
            const bool is_temporary =
                place.region == Region::frame && place.offset >= lowered_.frame_width;
            if (is_temporary && lives_[owner].last_use == position && may_overwrite(value, owner))
                return place;
        }
        return {};
    }

    Graph& graph_;
    const Program& program_;
    const Target target_;
    // Until the end, its frame_width is that of the states alone.
    Lowered& lowered_;
    std::vector<Life> lives_;
    Arena frame_, chunk_{0};
};

}  // namespace

void place(Graph& graph, const Program& program, Target target, Lowered& lowered) {
    Placing(graph, program, target, lowered).run();
}

}  // namespace trtrnn::program
