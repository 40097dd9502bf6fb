#include "core/plugin.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/rules.h"

namespace trtrnn {
namespace {

template <class Integer>
int64_t value_at(const Field& field, int index) {
    Integer value;
    std::memcpy(&value, static_cast<const char*>(field.data) + index * sizeof value, sizeof value);
    return value;
}

// The core reports an attribute that is missing or too long, by its count.
trtrnn_attribute find_attribute(const char* name, std::span<const Field> fields) {
    trtrnn_attribute found{};
    for (const Field& field : fields) {
        if (!field.name || std::strcmp(field.name, name) != 0 || !field.data) continue;
        if (field.type != kInt32Field && field.type != kInt64Field) continue;
        const auto read = field.type == kInt32Field ? value_at<int32_t> : value_at<int64_t>;
        found.count = field.length;
        for (int i = 0; i < std::min(field.length, TRTRNN_MAX_RANK); ++i)
            found.values[i] = read(field, i);
    }
    return found;
}

}  // namespace

Plugin::Plugin(const trtrnn_op& op, std::span<const Field> fields)
    : op_(&op), rules_(port_count(op)) {
    for (const auto& spec : std::span(op.attributes, op.attribute_count))
        attributes_.push_back(find_attribute(spec.name, fields));
    const trtrnn_node self = node();
    trtrnn_error error;
    check(trtrnn_shape_rules(&self, rules_.data(), int32_t(rules_.size()), &error), error);
}

std::vector<Field> Plugin::fields() const {
    std::vector<Field> stored;
    for (int i = 0; i < op_->attribute_count; ++i)
        stored.push_back(
            {op_->attributes[i].name, attributes_[i].values, kInt64Field, attributes_[i].count});
    return stored;
}

int32_t Plugin::port_type(int port, int32_t first_input) const {
    const bool runs = first_input == TRTRNN_FLOAT32 || first_input == TRTRNN_FLOAT16 ||
                      first_input == TRTRNN_BFLOAT16;
    if (!runs || port < 0 || port >= port_count(*op_)) return TRTRNN_ABSENT;
    return trtrnn_role_dtype(port_at(*op_, port).role, first_input);
}

trtrnn_problem Plugin::problem(std::span<const trtrnn_tensor> inputs) const {
    return {node(), inputs.data(), int32_t(inputs.size()), op_->output_count, TRTRNN_CUDA};
}

size_t Plugin::plan(std::span<const trtrnn_tensor> inputs) const {
    const trtrnn_problem asked = problem(inputs);
    std::array<trtrnn_tensor, kMaxPorts> outputs;
    trtrnn_error error;
    size_t bytes = 0;
    check(trtrnn_plan(&asked, outputs.data(), &bytes, &error), error);
    return bytes;
}

size_t Plugin::workspace_bound(std::span<const trtrnn_tensor> largest) const {
    // A wrong count is for the core to report.
    if (int(largest.size()) != op_->input_count) return plan(largest);
    std::vector<trtrnn_tensor> agreed(largest.begin(), largest.end());
    for (size_t i = 0; i < agreed.size(); ++i) {
        for (int a = 0; a < rules_[i].rank; ++a) {
            const trtrnn_axis& axis = rules_[i].axes[a];
            const int64_t base = axis.input < 0 ? 1 : largest[axis.input].shape[axis.axis];
            require(!__builtin_mul_overflow(base, axis.factor, &agreed[i].shape[a]), op_->name,
                    ": ", axis.name, " is too large to index: ", base, " * ", axis.factor);
        }
    }
    return plan(agreed);
}

void Plugin::enqueue(std::span<const trtrnn_tensor> inputs, const void* const* input_data,
                     void* const* output_data, void* workspace, void* stream) const {
    const size_t bytes = plan(inputs);
    std::array<void*, kMaxPorts> data{};
    for (int i = 0; i < op_->input_count; ++i) data[i] = const_cast<void*>(input_data[i]);
    std::copy_n(output_data, op_->output_count, &data[op_->input_count]);

    const trtrnn_problem asked = problem(inputs);
    trtrnn_executor executor{};
    executor.stream = stream;
    trtrnn_error error;
    check(trtrnn_run(&asked, data.data(), workspace, bytes, &executor, &error), error);
}

}  // namespace trtrnn
