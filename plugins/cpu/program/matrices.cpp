#include "cpu/program/matrices.h"

#include "cpu/program/packing.h"
#include "cpu/quantized_row.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace matrices {

// Calls work(W{}, P{}), where W is the type of a matrix's weights, and P that of its panels.
template <class Work>
TRTRNN_INLINE void with_weight_types(int32_t dtype, const program::PackedMatrix& layout,
                                     Work work) {
    if (dtype != TRTRNN_INT8) return with_type(dtype, [&](auto type) { work(type, type); });
    layout.is_widened ? work(int8_t{}, float{}) : work(int8_t{}, int8_t{});
}

// Calls visit(block, first panel, end panel) for each block in which a part has panels.
template <class P, class Visit>
TRTRNN_INLINE void for_blocks(const program::Matrix& matrix, PanelShare own, Visit visit) {
    const int64_t panels = divide_up(matrix.outputs, kPanel<P>);
    int64_t first = 0, end = matrix.blocks * panels, block = 0;
    if (own.parts > 1) {
        first = share(end, own.parts, own.part), end = share(end, own.parts, own.part + 1);
        block = first / panels;
    }
    for (; first < end; first = ++block * panels)
        visit(block, first - block * panels, std::min(end - block * panels, panels));
}

// These are evenly spaced lines of a product's operand, and the places of their results.
template <class S>
struct Lines {
    const S* from;
    S* to;
    int64_t count, from_pitch, to_pitch;

    Lines part(int64_t first, int64_t most) const {
        return {from + first * from_pitch, to + first * to_pitch, std::min(count - first, most),
                from_pitch, to_pitch};
    }
};

// Computes the outputs from `first` to `end` of one line, for calls too short to repay packing.
template <class W, class S>
TRTRNN_FLATTEN void multiply_unpacked(const Block<W> block, const S* line, S* to, int64_t first,
                                      int64_t end) {
    if (block.transposed) {
        std::fill(to + first, to + end, S(0));
        for (int64_t j = 0; j < block.inputs; ++j)
            for_vectors<S>(first, end, [&](auto lanes, int64_t output) {
                lanes.store(to + output,
                            lanes.load(to + output) + line[j] * lanes.load(block.at(output, j)));
            });
        return;
    }
    for_vectors<S>(first, end, [&](auto present, int64_t output) {
        std::array<Vec<S>, Vec<S>::kLanes> square{};
        for_vectors<S>(0, block.inputs, [&](auto lanes, int64_t j) {
            for (int i = 0; i < present.count; ++i)
                square[i] = square[i] + lanes.load(line + j) * lanes.load(block.at(output + i, j));
        });
        transpose(square);
        Vec<S> sum = 0;
        for (const Vec<S>& part : square) sum = sum + part;
        present.store(to + output, sum);
    });
}

// This multiplies lines by some panels of one block.
template <class P>
struct PanelProduct {
    using S = State<P>;

    PackedBlock<P> block;
    int64_t inputs, first, end;
    // This many results of a line may be written. It is at least the number of outputs.
    int64_t room;
    bool backwards;

    TRTRNN_INLINE void run(const Lines<S>& lines) const {
        if constexpr (std::is_same_v<P, int8_t>) return run_quantized(lines);
        run_staged(lines);
    }

private:
    __attribute__((noinline)) void run_quantized(const Lines<float>& lines) const {
        // One row of the most inputs that int8 allows fits, with its header and its overrun.
        constexpr int64_t kCapacity = (16 << 10) + 64;
        alignas(kLineBytes) float staged[kCapacity];
        const int64_t pitch = round_up(divide_up(inputs, 4), program::kVectorRoom) + 32;
        for (int64_t done = 0; done < lines.count; done += kCapacity / pitch) {
            Lines<float> some = lines.part(done, kCapacity / pitch);
            for (int64_t i = 0; i < some.count; ++i)
                quantize_row(some.from + i * some.from_pitch, inputs, staged + i * pitch);
            some.from = staged, some.from_pitch = pitch;
            run_staged(some);
        }
    }

    TRTRNN_INLINE void run_staged(const Lines<S>& lines) const {
        const int64_t whole = std::min(end, room / kPanel<P>);
        if (first < whole) run_panels(lines, first, whole - first, lines.to + first * kPanel<P>);
        if (whole < end) run_last_panel(lines);
    }

    // A product writes whole panels, so one that has no room goes through the stack.
    __attribute__((noinline)) void run_last_panel(const Lines<S>& lines) const {
        constexpr int kLines = 4 * kBlockRows;
        const int64_t column = (end - 1) * kPanel<P>;
        S sums[kLines * kPanel<P>];
        for (int64_t done = 0; done < lines.count; done += kLines) {
            const Lines<S> some = lines.part(done, kLines);
            run_panels({some.from, sums, some.count, some.from_pitch, kPanel<P>}, end - 1, 1, sums);
            for (int64_t i = 0; i < some.count; ++i)
                std::copy_n(sums + i * kPanel<P>, room - column,
                            some.to + i * some.to_pitch + column);
        }
    }

    TRTRNN_INLINE void run_panels(const Lines<S>& lines, int64_t panel, int64_t panels,
                                  S* sums) const {
        Product<P> product{.weights = block.panels + panel * block.panel_size,
                           .panels = panels,
                           .inputs = inputs,
                           .rows = lines.from,
                           .row_count = lines.count,
                           .pitch = lines.from_pitch,
                           .sums = sums,
                           .sum_pitch = lines.to_pitch,
                           .backwards = backwards};
        if constexpr (std::is_same_v<P, int8_t>) {
            product.bias = block.bias + panel * kPanel<P>;
            product.scales = block.scales + panel * kPanel<P>;
            product.totals = block.totals + panel * kPanel<P>;
        }
        cpu::multiply(product);
    }
};

// Calls visit(lines) until it has seen a block's lines in all rows. Each call takes one line of all
// rows, or all lines of one row, whichever are more.
template <class S, class Visit>
TRTRNN_INLINE void for_lines(const Instruction& product, const program::Matrix& matrix,
                             const Regions<S>& regions, int64_t rows, int64_t block, Visit visit) {
    const program::Operand& operand = product.operands[0];
    const int64_t lines = product.outer == 1 ? 1 : product.outer / matrix.blocks;
    const auto from = [&](int64_t row, int64_t line) {
        return regions.at(operand, row) + (block * lines + line) * operand.outer_stride;
    };
    const auto to = [&](int64_t row, int64_t line) {
        return regions.at(product.result, row) + (block * lines + line) * matrix.outputs;
    };
    for (int64_t i = 0; i < std::min(rows, lines); ++i)
        visit(rows >= lines
                  ? Lines<S>{from(0, i), to(0, i), rows, regions.pitch(operand),
                             regions.pitch(product.result)}
                  : Lines<S>{from(i, 0), to(i, 0), lines, operand.outer_stride, matrix.outputs});
}

}  // namespace matrices

void Matrices::pack(PanelShare share) const {
    using namespace matrices;
    for (size_t index = 0; index < cell_.for_cpu.matrices.size(); ++index) {
        const program::StoredMatrix& matrix = cell_.for_cpu.matrices[index];
        const program::PackedMatrix& layout = cell_.profile.packed[index];
        if (!matrix.is_used) continue;
        with_weight_types(type_, layout, [&]<class W, class P>(W, P) {
            for_blocks<P>(matrix, share, [&](int64_t block, int64_t first, int64_t end) {
                const float* scales = nullptr;
                if constexpr (std::is_same_v<W, int8_t>)
                    scales = call_.data<float>("scale_flat") + matrix.first_scale +
                             block * matrix.outputs;
                pack_panels(
                    Block(source_of<W>(matrix), matrix, block), scales,
                    PackedBlock<P>(packed_ + layout.offset * sizeof(W), matrix, layout, block),
                    first, end);
            });
        });
    }
}

template <class S>
void Matrices::multiply(const Instruction& product, const Regions<S>& regions, int64_t rows,
                        PanelShare share, bool backwards) const {
    using namespace matrices;
    const program::StoredMatrix& matrix = cell_.for_cpu.matrices[product.matrix];
    const program::PackedMatrix& layout = cell_.profile.packed[product.matrix];
    const int64_t room = product.outer == 1 ? layout.columns : matrix.outputs;
    // The commonest product is short enough for the general loops to show in its time.
    if (type_ == TRTRNN_FLOAT32 && packed_ && product.outer == 1 && share.parts == 1) {
        if constexpr (std::is_same_v<S, float>) {
            const PackedBlock<S> panels(packed_ + layout.offset * sizeof(S), matrix, layout, 0);
            const int64_t end = divide_up(matrix.outputs, kPanel<S>);
            return PanelProduct<S>{panels, matrix.inputs, 0, end, room, backwards}.run(
                {regions.at(product.operands[0], 0), regions.at(product.result, 0), rows,
                 regions.pitch(product.operands[0]), regions.pitch(product.result)});
        }
    }
    with_weight_types(type_, layout, [&]<class W, class P>(W, P) {
        if constexpr (std::is_same_v<State<P>, S>)
            for_blocks<P>(matrix, share, [&](int64_t block, int64_t first, int64_t end) {
                for_lines(product, matrix, regions, rows, block, [&](const Lines<S>& lines) {
                    if (packed_) {
                        const PackedBlock<P> panels(packed_ + layout.offset * sizeof(W), matrix,
                                                    layout, block);
                        PanelProduct<P>{panels, matrix.inputs, first, end, room, backwards}.run(
                            lines);
                    } else if constexpr (!std::is_same_v<W, int8_t>) {
                        for (int64_t i = 0; i < lines.count; ++i)
                            multiply_unpacked(Block(source_of<W>(matrix), matrix, block),
                                              lines.from + i * lines.from_pitch,
                                              lines.to + i * lines.to_pitch, first * kPanel<P>,
                                              std::min<int64_t>(end * kPanel<P>, matrix.outputs));
                    }
                });
            });
    });
}

template void Matrices::multiply(const Instruction&, const Regions<float>&, int64_t, PanelShare,
                                 bool) const;
template void Matrices::multiply(const Instruction&, const Regions<double>&, int64_t, PanelShare,
                                 bool) const;

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
