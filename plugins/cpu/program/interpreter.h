// The interpreter takes a tile of batch rows through all of time, one chunk of steps after another.
//
// Several threads may share a tile, as its parts. They divide a product on a whole chunk by its
// panels, and the other stages outside the loop by their steps. If the loop has large products,
// each part runs all of its other instructions in frames of its own, and computes a share of each
// large product. So they wait for each other only once for each of those.
#pragma once

#include "cpu/program/matrices.h"
#include "cpu/thread_group.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

struct RowTile {
    int64_t first_row, rows;
    // The tile's frames and exchange buffers are those of the rows from this one on.
    int64_t home_row;
    int64_t chunk_steps;
    int parts;
    bool shares_loop;
};

template <class S>
class Interpreter {
public:
    Interpreter(const Call& call, const InstructionKernels<S>& kernels, const Matrices& matrices,
                const RowTile& tile)
        : call_(call),
          cell_(program::Cell::of(call)),
          program_(cell_.for_cpu),
          layout_(call.memo<program::CpuLayout>()),
          kernels_(kernels),
          matrices_(matrices),
          tile_(tile),
          steps_(cell_.steps(call)),
          batch_(cell_.batch(call)),
          group_(std::max<int64_t>(kGroupBytes / (layout_.frame_pitch * sizeof(S)), 1)) {
        S* const workspace = program::CpuLayout::aligned<S>(call.workspace);
        const auto rows = [&](int64_t offset, int64_t pitch, int64_t row) {
            return typename Regions<S>::Rows{workspace + offset + row * pitch, pitch};
        };
        const bool differ = call.stride("constants", "batch") != 0;
        start_[Region::frame] = rows(layout_.frames, layout_.frame_pitch, tile.home_row);
        start_[Region::chunk] =
            rows(layout_.chunk, layout_.chunk_pitch, tile.home_row * layout_.chunk_steps);
        start_[Region::exchange] = rows(layout_.exchange, layout_.exchange_pitch, tile.home_row);
        start_[Region::constants] =
            rows(layout_.constants, differ * layout_.constants_pitch, tile.first_row);
        start_[Region::numbers] = rows(layout_.numbers, 0, 0);
        for (int slot = 0; slot < cell_.slots; ++slot) {
            start_.sequences[slot] = {call.data_at<void>(cell_.sequence_port(slot)),
                                      program_.sequence_widths[slot]};
            start_.outputs[slot] = {call.data_at<void>(cell_.output_port(call, slot)),
                                    program_.output_widths[slot]};
        }
        start_.position = (cell_.is_reverse ? steps_ - 1 : 0) * batch_ + tile.first_row;
        start_.step_stride = cell_.is_reverse ? -batch_ : batch_;
        regions_ = start_;
    }

    void run(Member& member) {
        member.stage(false, [&](int part) { load_states(part); });
        for (first_step_ = 0; first_step_ < steps_; first_step_ = end_step_) {
            end_step_ = std::min(first_step_ + tile_.chunk_steps, steps_);
            for (const program::Stage& stage : program_.stages) {
                if (stage.kind == program::Stage::loop && tile_.shares_loop) {
                    share_loop(member, stage.instructions);
                } else {
                    member.stage(false, [&](int part) { run_stage(stage, part); });
                }
            }
        }
        member.stage(false, [&](int part) {
            if (part == 0) store_states();
        });
    }

private:
    using Instructions = std::span<const Instruction>;

    // Between two products, the instructions take as many rows at a time as have frames of this
    // size, which then stay in L1.
    static constexpr int64_t kGroupBytes = 12 << 10;

    S* frame(int part, int64_t row = 0) const {
        return start_.at({Region::frame, 0, 0}, row) + part * layout_.part_stride;
    }

    // Products take their weights in alternating orders.
    bool is_backwards(int64_t step) const { return (step + call_.is_odd) % 2; }

    void load_states(int part) const {
        const int64_t stride = call_.stride("h0", "batch");
        const S* const h0 = call_.data<S>("h0") + tile_.first_row * stride;
        for (int64_t row = 0; row < tile_.rows; ++row)
            for (const auto& [in_frame, in_tensor, width] : program_.states)
                std::copy_n(h0 + row * stride + in_tensor, width, frame(part, row) + in_frame);
    }

    void store_states() const {
        const int64_t stride = program_.states_width;
        S* const h = call_.data<S>("h") + tile_.first_row * stride;
        for (int64_t row = 0; row < tile_.rows; ++row)
            for (const auto& [in_frame, in_tensor, width] : program_.states)
                std::copy_n(frame(0, row) + in_frame, width, h + row * stride + in_tensor);
    }

    // Points the regions to a part's values at a step.
    TRTRNN_INLINE void seek(int part, int64_t step) {
        regions_[Region::frame].first = frame(part);
        regions_[Region::chunk].first =
            start_.at({Region::chunk, 0, 0}, (step - first_step_) * tile_.rows);
        regions_.position = start_.position + step * start_.step_stride;
    }

    // A part may still be reading one step's exchange buffer while another writes the next step's.
    TRTRNN_INLINE void seek_shared(int part, int64_t step) {
        seek(part, step);
        regions_[Region::exchange].first =
            start_[Region::exchange].first + step % 2 * layout_.exchange_stride;
    }

    void execute(Instructions instructions, bool backwards) const {
        const int64_t rows = tile_.rows;
        for (auto next = instructions.begin(), end = instructions.end(); next != end;) {
            if (next->op == Opcode::product) {
                matrices_.multiply(*next++, regions_, rows, {}, backwards);
                continue;
            }
            const auto first = next;
            for (int64_t row = 0; row < rows; row += group_)
                for (next = first; next != end && next->op != Opcode::product; ++next)
                    kernels_[int(next->op)][next->broadcasts](*next, regions_, row,
                                                              std::min(row + group_, rows));
        }
    }

    void run_stage(const program::Stage& stage, int part) {
        const int64_t steps = end_step_ - first_step_;
        if (stage.kind == program::Stage::product) {
            seek(part, first_step_);
            return matrices_.multiply(stage.instructions[0], regions_, steps * tile_.rows,
                                      {part, tile_.parts}, is_backwards(first_step_));
        }
        const int parts = stage.kind == program::Stage::loop ? 1 : tile_.parts;
        if (part >= parts) return;
        regions_.part = 0, regions_.parts = 1;
        const int64_t end = first_step_ + share(steps, parts, part + 1);
        for (int64_t step = first_step_ + share(steps, parts, part); step < end; ++step) {
            seek(part, step);
            execute(stage.instructions, is_backwards(step));
        }
    }

    // Each of the member's stages ends with a large product. What follows a step's last one waits
    // for the next stage.
    void share_loop(Member& member, Instructions instructions) {
        Instructions waiting;
        const auto finish_step = [&](int part, int64_t step) {
            regions_.part = part, regions_.parts = tile_.parts;
            if (waiting.empty()) return;
            seek_shared(part, step);
            execute(waiting, false);
        };
        for (int64_t step = first_step_; step < end_step_; ++step) {
            auto first = instructions.begin();
            for (auto product = first; product != instructions.end(); ++product) {
                if (product->result.region != Region::exchange) continue;
                member.stage(is_backwards(step), [&](int part) {
                    finish_step(part, step - 1);
                    seek_shared(part, step);
                    execute({first, product}, false);
                    matrices_.multiply(*product, regions_, tile_.rows, {part, tile_.parts},
                                       is_backwards(step));
                });
                first = product + 1, waiting = {};
            }
            waiting = {first, instructions.end()};
        }
        member.stage(false, [&](int part) { finish_step(part, end_step_ - 1); });
    }

    const Call& call_;
    const program::Cell& cell_;
    const program::Lowered& program_;
    const program::CpuLayout& layout_;
    const InstructionKernels<S>& kernels_;
    const Matrices& matrices_;
    const RowTile tile_;
    const int64_t steps_, batch_, group_;
    // These are the regions of the first part at the first step, and those in use.
    Regions<S> start_, regions_;
    // The present chunk has these steps.
    int64_t first_step_ = 0, end_step_ = 0;
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
