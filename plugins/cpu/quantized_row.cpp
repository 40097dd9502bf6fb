#include "cpu/quantized_row.h"

#include <cmath>

#include "cpu/byte_dot.h"
#include "cpu/product.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {
namespace quantizing {

constexpr int N = Floats::kLanes;

// Rounding a value and the centre may each add half a step, so this keeps a byte within 127, and
// the sum of two within 128.
constexpr float kMostSteps = 125.9f;
// A step is at least this fraction of the centre, so that float32 still resolves it.
constexpr float kFinestStep = 0x1p-15f;
// Adding this rounds to an integer, and leaves it in the low bits.
constexpr float kShifter = 0x1.8p23f;

template <int kDistance>
struct Partner {
    static constexpr unsigned lane(int i) { return i ^ kDistance; }
};

TRTRNN_INLINE Floats larger(Floats a, Floats b) { return if_less(b, a, a, b); }
TRTRNN_INLINE Floats smaller(Floats a, Floats b) { return if_less(a, b, a, b); }
TRTRNN_INLINE Floats sum(Floats a, Floats b) { return a + b; }

template <auto kCombine, int kDistance = N / 2>
TRTRNN_INLINE float reduce(Floats x) {
    x = kCombine(x, shuffle<Partner<kDistance>>(x, x));
    if constexpr (kDistance > 1) return reduce<kCombine, kDistance / 2>(x);
    return x.values[0];
}

struct Range {
    Floats low = INFINITY, high = -INFINITY;

    TRTRNN_INLINE void include(Floats x) { low = smaller(low, x), high = larger(high, x); }
};

struct Grid {
    float scale, centre;
};

// Returns the finest grid that holds the row. If pairs can saturate, it must also hold the sum of
// each pair of neighbours, which costs about half a bit. Halves and quarters cannot overflow.
template <bool kPaired>
TRTRNN_INLINE Grid grid_for(const float* from, int64_t count) {
    Range halves, pairs;
    Floats nan_unless_finite = 0;
    for_vectors<float>(0, count, [&](auto lanes, int64_t j) __attribute__((always_inline)) {
        const Floats half = 0.5f * lanes.load(from + j);
        halves.include(half);
        if constexpr (kPaired) pairs.include(half + shuffle<Partner<1>>(half, half));
        nan_unless_finite = nan_unless_finite + half * 0;
    });
    const float low = reduce<smaller>(halves.low), high = reduce<larger>(halves.high);
    float half_centre = low / 2 + high / 2, half_reach = 0;
    if constexpr (kPaired) {
        const float least = reduce<smaller>(pairs.low), most = reduce<larger>(pairs.high);
        half_centre = least / 4 + most / 4;
        half_reach = most / 2 - least / 2;
    }
    half_reach = std::max({half_reach, high - half_centre, half_centre - low});
    const float scale = std::max(
        {half_reach * (2 / kMostSteps), std::abs(half_centre) * (2 * kFinestStep), 1e-30f});
    return {scale + reduce<sum>(nan_unless_finite), 2 * half_centre};
}

// Returns the low byte of each lane of four vectors.
TRTRNN_INLINE Native<uint8_t, 4 * N> low_bytes(const Words (&words)[4]) {
    using Shorts = Native<uint16_t, 2 * N>;
    const auto evens = []<class V>(V a, V b) __attribute__((always_inline)) {
        return shuffle_lanes<EveryOther<0>>(a, b);
    };
    using Bytes = Native<uint8_t, 4 * N>;
    return evens(Bytes(evens(Shorts(words[0]), Shorts(words[1]))),
                 Bytes(evens(Shorts(words[2]), Shorts(words[3]))));
}

}  // namespace quantizing

TRTRNN_FLATTEN void quantize_row(const float* from, int64_t count, float* to) {
    using namespace quantizing;
    const Grid grid =
        has_exact_dot() ? grid_for<false>(from, count) : grid_for<kPairsSaturate>(from, count);
    // The centre is a whole number of steps, so that a zero stays exactly zero.
    const float inverse = 1 / grid.scale, centre = (grid.centre * inverse + kShifter) - kShifter;
    const float shifter = kShifter - centre;

    auto* const bytes = reinterpret_cast<uint8_t*>(to) + sizeof(QuantizedRow);
    Words total{};
    for (int64_t first = 0; first < count; first += 4 * N) {
        Words words[4] = {};
        TRTRNN_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int64_t j = first + i * N, left = count - j;
            if (left <= 0) break;
            const Floats x = left >= N ? load(from + j) : load_first(from + j, int(left));
            words[i] = Words((x * inverse + shifter).values) - Words(Floats(kShifter).values);
            if (left < N) words[i] &= Words(lane_numbers() < int(left));
            total += words[i];
        }
        write<4 * N>(bytes + first, low_bytes(words));
    }
    const Floats exact_total = __builtin_convertvector(Integers(total), Floats::Values);
    // A row with a NaN has arbitrary bytes, whose total may not fit an integer.
    const int32_t sum_of_bytes = std::isnan(grid.scale) ? 0 : int32_t(reduce<sum>(exact_total));
    new (to)
        QuantizedRow{grid.scale, centre * grid.scale, uint32_t(-kWeightOffset * sum_of_bytes), 0};
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
