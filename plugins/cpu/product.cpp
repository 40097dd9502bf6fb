// This file has the one micro-kernel of the CPU's matrix products, for every type of weight.
#include "cpu/product.h"

#include "cpu/byte_dot.h"
#include "cpu/quantized_row.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace micro_kernel {

constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;

// Computes a value into a register. GCC would load a weight again for each use, at half the speed.
template <class Register>
TRTRNN_INLINE Register pinned(Register value) {
#if defined(__AVX512F__) || (defined(__AVX__) && TRTRNN_VECTOR_BYTES <= 32)
    asm("" : "+v"(value));
#endif
    return value;
}

// An arithmetic says how the micro-kernel loads, multiplies and finishes one vector of columns.
// This one widens floating-point weights as it loads them.
template <class W>
struct Widening {
    using Weight = W;
    using S = State<W>;
    using Register = typename Vec<S>::Values;
    static constexpr int kSpareRegisters = 0;

    static TRTRNN_INLINE Register weights(const W* from) { return load(from).values; }
    static TRTRNN_INLINE Register input(const S* row, int64_t j) { return Vec<S>(row[j]).values; }
    static TRTRNN_INLINE Register add(Register sum, Register weights, Register input) {
        return sum + weights * input;
    }
    static TRTRNN_INLINE Vec<S> finish(Register sum, const Product<W>&, const S*, int64_t) {
        return sum;
    }
};

// This arithmetic multiplies bytes exactly, and scales the sums afterwards.
template <class Dot>
struct Quantized {
    using Weight = int8_t;
    using S = float;
    using Register = Words;
    static constexpr int kSpareRegisters = std::is_same_v<Dot, PairedDot> ? 2 : 0;

    static TRTRNN_INLINE const QuantizedRow& header(const float* row) {
        return *reinterpret_cast<const QuantizedRow*>(row);
    }
    static TRTRNN_INLINE Words weights(const int8_t* from) {
        return Words(read<kVectorBytes>(from));
    }
    static TRTRNN_INLINE Words input(const float* row, int64_t j) {
        uint32_t four;
        std::memcpy(&four, header(row).bytes() + 4 * j, sizeof four);
        return Words{} + four;
    }
    static TRTRNN_INLINE Words add(Words sum, Words weights, Words input) {
        return Dot::add(sum, weights, input);
    }
    static TRTRNN_INLINE Floats finish(Words sum, const Product<int8_t>& product, const float* row,
                                       int64_t column) {
        const auto& [scale, centre, excess, _] = header(row);
        const Floats dot = __builtin_convertvector(Integers(sum - excess), Floats::Values);
        // The compiler may fuse either product with the addition, and every block must round alike.
        const Floats scaled = pinned((dot * load(product.scales + column) * scale).values);
        return scaled + load(product.totals + column) * centre;
    }
};

// Returns how many panels a block of so many rows takes, with its sums and operands in registers.
template <class A>
constexpr int most_panels(int rows) {
    int panels = 4;
    while (panels > 0 &&
           2 * panels * rows + std::min(rows, 2 * panels) + 1 + A::kSpareRegisters > kRegisters)
        --panels;
    return panels;
}

template <class A>
constexpr int kMostRows = most_panels<A>(kBlockRows) ? kBlockRows : 4;

// A block is the part of a product that starts at this row and this panel.
struct Block {
    int64_t row, panel;
    const char* upcoming;
};

// With few rows, the weights are prefetched into L1 this many bytes before they are used.
constexpr int kBytesAhead = 512;
// This is the locality argument of __builtin_prefetch that selects L2.
constexpr int kIntoL2 = 2;

template <class A, int kRows, int kPanels>
__attribute__((noinline)) void multiply_block(const Product<typename A::Weight>& product,
                                              Block block) {
    using W = typename A::Weight;
    using Register = typename A::Register;
    constexpr int kColumns = 2 * kPanels, N = kPanel<W> / 2, kStep = N * kInputGroup<W>;
    const int64_t depth = divide_up(product.inputs, kInputGroup<W>), pitch = product.pitch;
    const int64_t panel_size = depth * 2 * kStep;
    const W* weights = product.weights + block.panel * panel_size;
    const auto* const rows = product.rows + block.row * pitch;

    Register sums[kRows][kColumns] = {};
    const auto column = [&](int c) __attribute__((always_inline)) {
        const Register loaded = A::weights(weights + c / 2 * panel_size + c % 2 * kStep);
        return kRows > 1 ? pinned(loaded) : loaded;
    };
    TRTRNN_UNROLL_TWICE
    for (int64_t j = 0; j < depth; ++j, weights += 2 * kStep) {
        // The operands of which there are fewer stay in registers, and the others pass by them.
        if constexpr (kRows < kColumns) {
            Register inputs[kRows];
            TRTRNN_UNROLL
            for (int r = 0; r < kRows; ++r) inputs[r] = A::input(rows + r * pitch, j);
            TRTRNN_UNROLL
            for (int c = 0; c < kColumns; ++c) {
                const Register loaded = column(c);
                TRTRNN_UNROLL
                for (int r = 0; r < kRows; ++r) sums[r][c] = A::add(sums[r][c], loaded, inputs[r]);
            }
        } else {
            Register loaded[kColumns];
            TRTRNN_UNROLL
            for (int c = 0; c < kColumns; ++c) loaded[c] = column(c);
            TRTRNN_UNROLL
            for (int r = 0; r < kRows; ++r) {
                const Register input = A::input(rows + r * pitch, j);
                TRTRNN_UNROLL
                for (int c = 0; c < kColumns; ++c)
                    sums[r][c] = A::add(sums[r][c], loaded[c], input);
            }
        }
        if constexpr (kRows > 3) {
            __builtin_prefetch(block.upcoming + j * kLineBytes, 0, kIntoL2);
        } else if constexpr (kVectorBytes < kLineBytes) {
            TRTRNN_UNROLL
            for (int p = 0; p < kPanels; ++p)
                __builtin_prefetch(weights + p * panel_size + kBytesAhead / sizeof(W));
        }
    }

    const Product<W> copy = product;  // The compiler knows that no store changes a copy.
    TRTRNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
        TRTRNN_UNROLL
        for (int c = 0; c < kColumns; ++c) {
            const int64_t at = (2 * block.panel + c) * N;
            const auto sum = A::finish(sums[r][c], copy, rows + r * pitch, at);
            store(copy.sums + (block.row + r) * copy.sum_pitch + at,
                  copy.bias ? sum + load(copy.bias + at) : sum);
        }
    }
}

template <class A>
using BlockFunction = void (*)(const Product<typename A::Weight>&, Block);

// This table has the block of each size, at [rows - 1][panels - 1].
template <class A>
constexpr auto kBlocks = []<int... I>(std::integer_sequence<int, I...>) {
    std::array<std::array<BlockFunction<A>, 4>, kBlockRows> table{};
    const auto add = [&]<int kRows, int kPanels>() {
        if constexpr (kRows <= kMostRows<A> && kPanels <= most_panels<A>(kRows))
            table[kRows - 1][kPanels - 1] = multiply_block<A, kRows, kPanels>;
    };
    (add.template operator()<I / 4 + 1, I % 4 + 1>(), ...);
    return table;
}(std::make_integer_sequence<int, 4 * kBlockRows>{});

// Returns the size of the next piece of `left` items. The last two pieces are about equal, since a
// tiny one would have too few sums to hide the latency of an addition.
constexpr int next_piece(int64_t left, int most) {
    return left <= most ? int(left) : left < 2 * most ? int(left + 1) / 2 : most;
}

template <class A>
void multiply_in_blocks(const Product<typename A::Weight>& product) {
    using W = typename A::Weight;
    constexpr auto kMostPanels = []<int... kRows>(std::integer_sequence<int, kRows...>) {
        return std::array{most_panels<A>(kRows)...};
    }(std::make_integer_sequence<int, kBlockRows + 1>{});
    const int64_t depth = divide_up(product.inputs, kInputGroup<W>);
    const int64_t panel_bytes = depth * kPanel<W> * kInputGroup<W> * sizeof(W);
    const int span = kMostPanels[next_piece(product.row_count, kMostRows<A>)];
    const char* given = reinterpret_cast<const char*>(product.upcoming);

    for (int64_t left = product.panels; left > 0;) {
        const int panels = next_piece(left, span);
        const int64_t panel = product.backwards ? left - panels : product.panels - left;
        left -= panels;
        const int64_t next = left == 0 ? panel : product.backwards ? panel - span : panel + panels;
        const char* const next_weights = reinterpret_cast<const char*>(product.weights) +
                                         std::max<int64_t>(next, 0) * panel_bytes;
        // Each block of rows prefetches the next `depth` cache lines.
        int64_t fetched = 0;
        for (int64_t row = 0; row < product.row_count;) {
            const int rows = next_piece(product.row_count - row, kMostRows<A>);
            kBlocks<A>[rows - 1][panels - 1](product,
                                             {row, panel, given ? given : next_weights + fetched});
            if (given) given += depth * kLineBytes;
            if (fetched + depth * kLineBytes < span * panel_bytes) fetched += depth * kLineBytes;
            row += rows;
        }
    }
}

}  // namespace micro_kernel

template <class W>
void multiply(const Product<W>& product) {
    using namespace micro_kernel;
    if constexpr (!std::is_same_v<W, int8_t>) {
        multiply_in_blocks<Widening<W>>(product);
    } else if (has_exact_dot()) {
        multiply_in_blocks<Quantized<ExactDot>>(product);
    } else {
        multiply_in_blocks<Quantized<PairedDot>>(product);
    }
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);
template void multiply(const Product<Half>&);
template void multiply(const Product<BFloat16>&);
template void multiply(const Product<int8_t>&);

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
