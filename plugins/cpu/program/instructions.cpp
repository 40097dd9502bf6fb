// This file has the kernels that move a program's values, and the tables of all kernels.
#include "cpu/lanes.h"
#include "cpu/program/reductions.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace instructions {

template <class S>
void gather(const Instruction& instruction, const Regions<S>& regions, int64_t first, int64_t end) {
    const program::Operand operand = instruction.operands[0];
    const int64_t outer = instruction.outer, inner = instruction.inner;
    for (int64_t row = first; row < end; ++row) {
        S* to = regions.at(instruction.result, row);
        const S* from = regions.at(operand, row);
        for (int64_t line = 0; line < outer; ++line, from += operand.outer_stride)
            for (int64_t i = 0; i < inner; ++i) *to++ = from[i * operand.inner_stride];
    }
}

// Touches nothing beyond the line, since a tensor has no padding and other threads write nearby.
template <class To, class From>
TRTRNN_INLINE void convert(To* to, const From* from, int64_t begin, int64_t end) {
    for_vectors<State<To>>(begin, end, [&](auto lanes, int64_t i) __attribute__((always_inline)) {
        lanes.store(to + i, lanes.load(from + i));
    });
}

// Returns where a part's share of a line starts. Shares are whole cache lines.
template <class S>
TRTRNN_INLINE int64_t share_edge(const Regions<S>& regions, int64_t size, int part) {
    if (regions.parts == 1) return part * size;
    constexpr int kUnit = program::kPanelRoom;
    return std::min(share(divide_up(size, kUnit), regions.parts, part) * kUnit, size);
}

template <class T, class S = State<T>>
void load_sequence(const Instruction& instruction, const Regions<S>& regions, int64_t first,
                   int64_t end) {
    const auto [data, width] = regions.sequences[instruction.operands[0].slot];
    const T* const from = static_cast<const T*>(data) + instruction.operands[0].offset;
    for (int64_t row = first; row < end; ++row)
        convert(regions.at(instruction.result, row), from + (regions.position + row) * width, 0,
                instruction.inner);
}

template <class T, class S = State<T>>
void store_output(const Instruction& instruction, const Regions<S>& regions, int64_t first,
                  int64_t end) {
    const auto [data, width] = regions.outputs[instruction.result.slot];
    T* const to = static_cast<T*>(data) + instruction.result.offset;
    const int64_t left = share_edge(regions, instruction.inner, regions.part);
    const int64_t right = share_edge(regions, instruction.inner, regions.part + 1);
    for (int64_t row = first; row < end; ++row)
        convert(to + (regions.position + row) * width, regions.at(instruction.operands[0], row),
                left, right);
}

template <class S>
void spill(const Instruction& instruction, const Regions<S>& regions, int64_t first, int64_t end) {
    const int64_t left = share_edge(regions, instruction.inner, regions.part);
    const int64_t right = share_edge(regions, instruction.inner, regions.part + 1);
    for (int64_t row = first; row < end; ++row)
        convert(regions.at(instruction.result, row), regions.at(instruction.operands[0], row), left,
                right);
}

template <class T, class S = State<T>>
consteval InstructionKernels<S> table_for() {
    InstructionKernels<S> table{};
    [&]<int... I>(std::integer_sequence<int, I...>) {
        ((table[I / 8][I % 8] = elementwise_kernel<S, Opcode(I / 8), I % 8>()), ...);
    }(std::make_integer_sequence<int, 8 * int(Opcode::input)>{});
    table[int(Opcode::sum)].fill(Reduction<S, Opcode::add>::run);
    table[int(Opcode::max)].fill(Reduction<S, Opcode::maximum>::run);
    table[int(Opcode::gather)].fill(gather<S>);
    table[int(Opcode::load)].fill(load_sequence<T>);
    table[int(Opcode::store)].fill(store_output<T>);
    table[int(Opcode::spill)].fill(spill<S>);
    return table;
}

}  // namespace instructions

template <class T>
const InstructionKernels<State<T>>& instruction_kernels() {
    static constexpr auto kTable = instructions::table_for<T>();
    return kTable;
}

template const InstructionKernels<float>& instruction_kernels<float>();
template const InstructionKernels<float>& instruction_kernels<Half>();
template const InstructionKernels<float>& instruction_kernels<BFloat16>();
template const InstructionKernels<double>& instruction_kernels<double>();

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
