// This file has the one micro-kernel of the CPU's matrix products, for every type of weight.
#include "cpu/product.h"

#include "cpu/byte_dot.h"
#include "cpu/quantized_row.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace micro_kernel {

#ifdef TRTRNN_NEON
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

// An arithmetic says how the micro-kernel starts, adds to and finishes the sums of one vector of
// columns. This one widens floating-point weights as it loads them.
template <class W>
struct Widening {
    using Weight = W;
    using S = State<W>;
    using Register = typename Vec<S>::Values;
    static constexpr int kSpareRegisters = 0, kRowLimit = kBlockRows;

    static TRTRNN_INLINE Register start(const Product<W>& product, const S*, int64_t column) {
        return product.bias ? load(product.bias + column).values : Register{};
    }
    static TRTRNN_INLINE Register weights(const W* from) { return load(from).values; }
    static TRTRNN_INLINE Register input(const S* row, int64_t j) { return Vec<S>(row[j]).values; }
    static TRTRNN_INLINE Register add(Register sum, Register weights, Register input) {
        return sum + weights * input;
    }
    static TRTRNN_INLINE Vec<S> finish(Register sum, const Product<W>&, const S*, int64_t) {
        return sum;
    }
};

#if defined(__AVX512VL__) && TRTRNN_VECTOR_BYTES == 64
// Zen 4 widens float16 faster in two halves than in one vector, and with one row that is all that
// takes time. The results are the same.
struct WideningInHalves : Widening<Half> {
    struct Register {
        Native<float, 8> low, high;
    };
    static constexpr int kRowLimit = 1;

    static TRTRNN_INLINE Register start(const Product<Half>& product, const float*,
                                        int64_t column) {
        if (!product.bias) return {_mm256_setzero_ps(), _mm256_setzero_ps()};
        return {_mm256_loadu_ps(product.bias + column), _mm256_loadu_ps(product.bias + column + 8)};
    }
    static TRTRNN_INLINE Register weights(const Half* from) {
        return {_mm256_cvtph_ps(__m128i(read<8>(&from[0].bits))),
                _mm256_cvtph_ps(__m128i(read<8>(&from[8].bits)))};
    }
    static TRTRNN_INLINE Register input(const float* row, int64_t j) {
        return {_mm256_set1_ps(row[j]), _mm256_set1_ps(row[j])};
    }
    static TRTRNN_INLINE Register add(Register sum, Register weights, Register input) {
        return {sum.low + weights.low * input.low, sum.high + weights.high * input.high};
    }
    static TRTRNN_INLINE Floats finish(Register sum, const Product<Half>&, const float*, int64_t) {
        return Floats::Values(_mm512_insertf32x8(_mm512_castps256_ps512(sum.low), sum.high, 1));
    }
};
#endif

// This arithmetic multiplies bytes exactly, and scales the sums afterwards.
template <class Dot>
struct Quantized {
    using Weight = int8_t;
    using Register = Words;
    static constexpr int kSpareRegisters = std::is_same_v<Dot, PairedDot> ? 2 : 0;
    static constexpr int kRowLimit = kBlockRows;

    static TRTRNN_INLINE const QuantizedRow& header(const float* row) {
        return *reinterpret_cast<const QuantizedRow*>(row);
    }
    static TRTRNN_INLINE Words start(const Product<int8_t>&, const float* row, int64_t) {
        return Words{} + header(row).correction;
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
        const Floats dot = __builtin_convertvector(Integers(sum), Floats::Values);
        const Floats offset =
            load(product.totals + column) * header(row).centre + load(product.bias + column);
        return dot * load(product.scales + column) * header(row).scale + offset;
    }
};

// Keeps a value in a register. GCC would load it again for each use, at half the speed.
template <class Register>
TRTRNN_INLINE Register pinned(Register value) {
#if defined(__AVX512F__) || (defined(__AVX__) && TRTRNN_VECTOR_BYTES <= 32)
    asm("" : "+v"(value));
#endif
    return value;
}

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
constexpr int kMostRows = std::min(most_panels<A>(kBlockRows) ? kBlockRows : 4, A::kRowLimit);

// Returns the number of steps in the micro-kernel's loop.
template <class W>
TRTRNN_INLINE int64_t depth_of(const Product<W>& product) {
    return divide_up(product.inputs, kInputGroup<W>);
}

template <class W>
TRTRNN_INLINE int64_t panel_bytes(const Product<W>& product) {
    return depth_of(product) * kPanel<W> * kInputGroup<W> * sizeof(W);
}

// With few rows, 32-bit weights are prefetched into L1 this many bytes before they are used.
// Narrower ones take long enough to widen or to multiply for the hardware to keep up.
constexpr int kBytesAhead = 1024;

// Multiplies kRows rows by kPanels panels, with all the sums in registers.
template <class A, int kRows, int kPanels>
TRTRNN_INLINE void multiply_block(const Product<typename A::Weight>& product, int64_t first_row,
                                  int64_t panel, const char* upcoming) {
    using W = typename A::Weight;
    using Register = typename A::Register;
    constexpr int kColumns = 2 * kPanels, N = kPanel<W> / 2, kStep = N * kInputGroup<W>;
    const int64_t depth = depth_of(product), pitch = product.pitch;
    const int64_t panel_size = depth * 2 * kStep, first_column = 2 * panel * N;
    const W* weights = product.weights + panel * panel_size;
    const auto* const rows = product.rows + first_row * pitch;

    Register sums[kRows][kColumns];
    TRTRNN_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i)
        sums[i / kColumns][i % kColumns] =
            A::start(product, rows + i / kColumns * pitch, first_column + i % kColumns * N);
    const auto column = [&](int c) __attribute__((always_inline)) {
        const Register loaded = A::weights(weights + c / 2 * panel_size + c % 2 * kStep);
        if constexpr (kRows > 1) return pinned(loaded);
        return loaded;
    };
    const auto step = [&](int64_t j) __attribute__((always_inline)) {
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
            __builtin_prefetch(upcoming + j * kLineBytes, 0, kIntoL2);
        } else if constexpr (kVectorBytes < kLineBytes && sizeof(W) >= 4) {
            TRTRNN_UNROLL
            for (int p = 0; p < kPanels; ++p)
                __builtin_prefetch(weights + p * panel_size + kBytesAhead / sizeof(W));
        }
        weights += 2 * kStep;
    };
    // If a loop with assembly is unrolled, GCC copies the sums and spills them.
    if constexpr (std::is_same_v<A, Quantized<ExactDot>>) {
        for (int64_t j = 0; j < depth; ++j) step(j);
    } else {
        TRTRNN_UNROLL_TWICE
        for (int64_t j = 0; j < depth; ++j) step(j);
    }

    TRTRNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
        TRTRNN_UNROLL
        for (int c = 0; c < kColumns; ++c) {
            const int64_t column = first_column + c * N;
            store(product.sums + (first_row + r) * product.sum_pitch + column,
                  A::finish(sums[r][c], product, rows + r * pitch, column));
        }
    }
}

// Multiplies the rows from `first` to `end` in blocks of kRows. Each block prefetches the next
// cache lines from `upcoming` on, one for each step of its loop, until it has fetched kPanels
// panels.
template <class A, int kRows, int kPanels>
__attribute__((noinline)) void multiply_rows(const Product<typename A::Weight>& given,
                                             int64_t first, int64_t end, int64_t panel,
                                             const char* upcoming) {
    const auto product = given;  // The compiler knows that no store changes a copy.
    const int64_t lines = depth_of(product) * kLineBytes;
    const char* const last = upcoming + kPanels * panel_bytes(product) - lines;
    for (; first < end; first += kRows) {
        multiply_block<A, kRows, kPanels>(product, first, panel, upcoming);
        if (upcoming < last) upcoming += lines;
    }
}

template <class A>
using BlockFunction = decltype(&multiply_rows<A, 1, 1>);

// This table has the block of each size, at [rows - 1][panels - 1].
template <class A>
constexpr auto kBlocks = []<int... I>(std::integer_sequence<int, I...>) {
    std::array<std::array<BlockFunction<A>, 4>, kBlockRows> table{};
    const auto add = [&]<int kRows, int kPanels>() {
        if constexpr (kRows <= kMostRows<A> && kPanels <= most_panels<A>(kRows))
            table[kRows - 1][kPanels - 1] = multiply_rows<A, kRows, kPanels>;
    };
    (add.template operator()<I / 4 + 1, I % 4 + 1>(), ...);
    return table;
}(std::make_integer_sequence<int, 4 * kBlockRows>{});

template <class A>
void multiply_in_blocks(const Product<typename A::Weight>& product) {
    static constexpr auto kMostPanels = []<int... kRows>(std::integer_sequence<int, kRows...>) {
        return std::array{most_panels<A>(kRows)...};
    }(std::make_integer_sequence<int, kBlockRows + 1>{});
    // A tiny block would have too few sums to hide the latency of an addition. So the blocks differ
    // by one row at most, and the last two spans of panels are about equal.
    const int64_t count = product.row_count, blocks = divide_up(count, kMostRows<A>);
    if (count == 0) return;
    const int rows = int(blocks == 1 ? count : divide_up(count, blocks));
    const int64_t in_full_blocks = (count - blocks * (rows - 1)) * rows;
    const int span = kMostPanels[rows];

    const char* upcoming = reinterpret_cast<const char*>(product.upcoming);
    for (int64_t left = product.panels; left > 0;) {
        const int panels = left <= span ? int(left) : left < 2 * span ? int(left + 1) / 2 : span;
        const int64_t panel = product.backwards ? left - panels : product.panels - left;
        left -= panels;
        const int64_t next = left == 0           ? panel
                             : product.backwards ? std::max<int64_t>(panel - span, 0)
                                                 : panel + panels;
        if (!product.upcoming)
            upcoming = reinterpret_cast<const char*>(product.weights) + next * panel_bytes(product);
        kBlocks<A>[rows - 1][panels - 1](product, 0, in_full_blocks, panel, upcoming);
        if (in_full_blocks < count)
            kBlocks<A>[rows - 2][panels - 1](product, in_full_blocks, count, panel, upcoming);
        upcoming += depth_of(product) * kLineBytes;
    }
}

}  // namespace micro_kernel

template <class W>
void multiply(const Product<W>& product) {
    using namespace micro_kernel;
#if defined(__AVX512VL__) && TRTRNN_VECTOR_BYTES == 64
    if constexpr (std::is_same_v<W, Half>)
        if (product.row_count == 1 && __builtin_cpu_is("amdfam19h"))
            return multiply_in_blocks<WideningInHalves>(product);
#endif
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
