// An op table for tests. Its one op uses what no shipped op does yet: defaults and a long list.
//
// AddPattern computes y[i] = gain * x[i] + pattern[i % len(pattern)] + offsets[i % len(offsets)].
// The tests pretend that it was released with `pattern` alone, and gained the other two later.
#include "core/op.h"

namespace trtrnn {
namespace {

constexpr trtrnn_attribute_spec kAttributes[] = {
    {"pattern", TRTRNN_LONG_LIST, 0, 1 << 20},
    {"gain", false, 0, 100},
    {"offsets", true, 0, 100},
};
constexpr Default kDefaults[] = {{"gain", {3}}, {"offsets", {10, 20}}};

constexpr trtrnn_port kInputs[] = {{"x", kData}};
constexpr trtrnn_port kOutputs[] = {{"y", kData}};

void shapes(Rules& rules) {
    for (Name name : Names{"x", "y"}) rules.tensor(name, {rules.axis("length", "x", 0)});
}

// The tests' "CUDA" memory is on the host, so one loop serves both devices. The types other than
// float32 are only copied.
void run(const Call& call) {
    const int64_t length = call.size("x", "length");
    if (call.only_asks("cpu") || length == 0) return;
    std::memcpy(call.data<void>("y"), call.data<void>("x"), length * size_of(call.dtype()));
    if (call.dtype() != TRTRNN_FLOAT32) return;
    const auto pattern = call.list("pattern"), offsets = call.list("offsets");
    float* const y = call.data<float>("y");
    for (int64_t i = 0; i < length; ++i)
        y[i] = call.attribute("gain") * y[i] + pattern[i % pattern.size()] +
               offsets[i % offsets.size()];
}

constexpr Op kAddPattern = make_op({
    .name = "AddPattern",
    .is_node = true,
    .inputs = kInputs,
    .outputs = kOutputs,
    .attributes = kAttributes,
    .defaults = kDefaults,
    .shapes = shapes,
    .run = run,
});

}  // namespace

std::span<const Op* const> op_table() {
    static constexpr const Op* kTable[] = {&kAddPattern};
    return kTable;
}

}  // namespace trtrnn
