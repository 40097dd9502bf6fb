#include "core/plugin.h"

#include <algorithm>
#include <cstring>

namespace trtrnn {
namespace {

template <class Integer>
int64_t value_at(const Field& field, int index) {
    Integer value;
    std::memcpy(&value, static_cast<const char*>(field.data) + index * sizeof value, sizeof value);
    return value;
}

AttributeValues read_attribute(const trtrnn_op& op, int index, std::span<const Field> fields) {
    AttributeValues values;
    bool is_present = false;
    for (const Field& field : fields) {
        if (!field.name || !field.data || std::strcmp(field.name, op.attributes[index].name) != 0)
            continue;
        is_present = true;
        if (field.type != kInt32Field && field.type != kInt64Field) continue;
        const auto read = field.type == kInt32Field ? value_at<int32_t> : value_at<int64_t>;
        values.resize(std::max(field.length, 0));
        for (int i = 0; i < field.length; ++i) values[i] = read(field, i);
    }
    return values.empty() ? default_values(op, index, is_present) : values;
}

std::vector<AttributeValues> read_attributes(const trtrnn_op& op, std::span<const Field> fields) {
    std::vector<AttributeValues> attributes;
    for (int i = 0; i < op.attribute_count; ++i)
        attributes.push_back(read_attribute(op, i, fields));
    return attributes;
}

}  // namespace

Plugin::Plugin(const trtrnn_op& op, std::span<const Field> fields)
    : op_(&op),
      attributes_(read_attributes(op, fields)),
      handle_(op, attributes_, TRTRNN_CUDA),
      rules_(op.input_count + op.output_count),
      outputs_(op.output_count),
      data_(rules_.size()) {
    handle_.rules(rules_);
}

std::vector<Field> Plugin::fields() const {
    std::vector<Field> stored;
    for (int i = 0; i < op_->attribute_count; ++i)
        stored.push_back({op_->attributes[i].name, attributes_[i].data(), kInt64Field,
                          int32_t(attributes_[i].size())});
    return stored;
}

int32_t Plugin::port_type(int port, int32_t first_input) const {
    const bool runs = first_input == TRTRNN_FLOAT32 || first_input == TRTRNN_FLOAT16 ||
                      first_input == TRTRNN_BFLOAT16;
    if (!runs || port < 0 || port >= int(rules_.size())) return TRTRNN_ABSENT;
    const int output = port - op_->input_count;
    return trtrnn_role_dtype((output < 0 ? op_->inputs[port] : op_->outputs[output]).role,
                             first_input);
}

size_t Plugin::workspace_bound(std::span<const trtrnn_tensor> largest) const {
    Handle handle = handle_;
    std::vector<trtrnn_tensor> outputs(op_->output_count);
    // The core has the message for a wrong number of inputs.
    if (int(largest.size()) != op_->input_count) return handle.plan(largest, outputs);
    std::vector<trtrnn_tensor> agreed(largest.begin(), largest.end());
    for (size_t i = 0; i < agreed.size(); ++i) {
        for (int a = 0; a < rules_[i].rank; ++a) {
            const trtrnn_axis& axis = rules_[i].axes[a];
            const int64_t base = axis.input < 0 ? 1 : largest[axis.input].shape[axis.axis];
            require(!__builtin_mul_overflow(base, axis.factor, &agreed[i].shape[a]), op_->name,
                    ": ", axis.name, " is too large to index: ", base, " * ", axis.factor);
        }
    }
    return handle.plan(agreed, outputs);
}

void Plugin::enqueue(std::span<const trtrnn_tensor> inputs, const void* const* input_data,
                     void* const* output_data, void* workspace, void* stream) {
    // This only compares the shapes, unless they have changed since the last plan.
    const size_t bytes = plan(inputs);
    for (int i = 0; i < op_->input_count; ++i) data_[i] = const_cast<void*>(input_data[i]);
    std::copy_n(output_data, op_->output_count, &data_[op_->input_count]);
    trtrnn_executor executor{};
    executor.stream = stream;
    handle_.run(data_, workspace, bytes, executor);
}

}  // namespace trtrnn
