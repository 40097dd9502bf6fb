#include "core/program/cpu_layout.h"

#include <algorithm>
#include <utility>

#include "core/program/cell.h"

namespace trtrnn::program {
namespace {

// An int8 matrix of up to this many weights is widened.
constexpr int64_t kMostWidened = 8 << 10;
// While time * batch is at most this, packing the weights costs more than it saves.
constexpr int64_t kUnpackedRows = 2;
// Very wide programs take fewer rows in a chunk, so that it has at most this many elements.
constexpr int64_t kMostChunkElements = 1 << 20;
// A row has up to kMostParts frames, as long as the batch has at most kMostPartFrames.
constexpr int64_t kMostParts = 16, kMostPartFrames = 128;
// A core prefetches the rest of a page that it reads, and would take those lines from the cores
// that are writing them. So their memory lies this many elements apart.
constexpr int64_t kGap = 1024;

// Rows at a multiple of 1 KB would compete for a few sets of L1. The spare vector also takes what a
// kernel reads or writes back beyond a row's end.
int64_t pitch_for(int64_t width) {
    if (width == 0) return 0;
    const int64_t pitch = round_up(width, kVectorRoom) + kVectorRoom;
    return pitch % 256 ? pitch : pitch + kVectorRoom;
}

}  // namespace

CpuProfile::CpuProfile(const Lowered& program, bool is_int8) {
    for (const StoredMatrix& matrix : program.matrices) {
        const PackedMatrix layout{packed_size, round_up(matrix.outputs, kPanelRoom),
                                  round_up(matrix.inputs, 4),
                                  is_int8 && matrix.size() <= kMostWidened};
        const int64_t column = layout.is_widened ? layout.depth * sizeof(float)
                                                 : layout.depth + is_int8 * 3 * sizeof(float);
        packed.push_back(layout);
        packed_size += matrix.is_used * matrix.blocks * layout.columns * column;
    }
    for (const Stage& stage : program.stages) {
        for (const Instruction& instruction : stage.instructions) {
            const int64_t size = int64_t(instruction.outer) * instruction.inner;
            if (instruction.op != Opcode::product) {
                elements += size;
                continue;
            }
            const Matrix& matrix = program.matrices[instruction.matrix];
            const bool is_hoisted = stage.kind == Stage::product;
            (is_hoisted ? chunk_products : loop_products) += size * matrix.outputs;
            (is_hoisted ? chunk_weights : loop_weights) += matrix.size();
            if (instruction.result.region == Region::exchange)
                shared_product = std::max(shared_product, size * matrix.outputs);
        }
    }
}

CpuLayout::CpuLayout(const Lowered& program, const CpuProfile& profile, const Plan& plan)
    : weight_type(plan.op().is_node == TRTRNN_LAYER_NODE
                      ? static_cast<const Rules&>(plan).weight_type()
                      : plan.dtype()),
      frame_pitch(pitch_for(program.frame_width)),
      chunk_pitch(pitch_for(program.chunk_width)),
      exchange_pitch(pitch_for(program.exchange_width)),
      constants_pitch(pitch_for(program.constants_width)) {
    const int64_t steps = Cell::steps(plan), batch = Cell::batch(plan);
    require(batch <= int64_t(1) << 30, "the batch must be at most 2^30, got ", batch);
    const int64_t rows = std::max<int64_t>(batch, 1);
    packs = steps * batch > kUnpackedRows || weight_type == TRTRNN_INT8;

    const int64_t parts = profile.shared_product + profile.chunk_products > 0 ? kMostParts : 1;
    const int64_t frame_rows = std::max(batch, std::min(parts * batch, kMostPartFrames));
    most_parts = std::max<int64_t>(frame_rows / rows, 1);
    part_stride = batch * frame_pitch + kGap;
    exchange_stride = exchange_pitch ? batch * exchange_pitch + kGap : 0;

    const int64_t wanted = std::min(kMostChunkElements / (chunk_pitch + 1), kChunkRows);
    const int64_t chunk_rows = std::min(steps * batch, std::max(batch, wanted));
    chunk_steps = std::max<int64_t>(chunk_pitch ? chunk_rows / rows : steps, 1);

    int64_t end = 0;
    const auto add = [&](int64_t size) { return std::exchange(end, end + size); };
    frames = add(frame_rows * frame_pitch + (parts - 1) * kGap);
    chunk = add(chunk_rows * chunk_pitch);
    exchange = add(2 * exchange_stride);
    constants = add(batch * constants_pitch);
    numbers = add(pitch_for(int64_t(program.numbers.size())));
    packed = end;
    packed_bytes =
        profile.packed_size ? profile.packed_size * size_of(weight_type) + kAlignment : 0;
    workspace_bytes = end * size_of(role_dtype(TRTRNN_ROLE_STATE, plan.dtype())) + kAlignment +
                      (packs && !plan.is_packed() ? packed_bytes : 0);
}

}  // namespace trtrnn::program
