// All that a TensorRT plugin does which needs no TensorRT header.
#pragma once

#include <span>
#include <vector>

#include "core/host.h"

namespace trtrnn {

// The numbers are those of nvinfer1::PluginFieldType. The ONNX parser passes integers as either.
constexpr int32_t kInt32Field = 5, kInt64Field = 10;

// `data` holds `length` values of `type`, at any alignment.
struct Field {
    const char* name;
    const void* data;
    int32_t type, length;
};

// One node of an engine. Immutable, so copies share nothing that changes. Failures throw Error.
class Plugin {
public:
    // Fields that the op lacks, or that hold no integers, are ignored.
    Plugin(const trtrnn_op& op, std::span<const Field> fields);

    const trtrnn_op& op() const { return *op_; }

    // What an engine stores: each attribute as int64, in the table's order. Points into this.
    std::vector<Field> fields() const;

    // Ports are numbered through the inputs and on through the outputs. TRTRNN_ABSENT if an engine
    // cannot run the op on a first input of this type.
    int32_t port_type(int port, int32_t first_input) const;

    const trtrnn_rule& output_rule(int output) const {
        return rules_.at(op_->input_count + output);
    }

    // Checks the inputs, and returns the workspace that they need.
    size_t plan(std::span<const trtrnn_tensor> inputs) const;

    // Enough for any inputs up to these bounds, which need not agree with each other.
    size_t workspace_bound(std::span<const trtrnn_tensor> largest) const;

    // The workspace has the size of a bound that covers these inputs.
    void enqueue(std::span<const trtrnn_tensor> inputs, const void* const* input_data,
                 void* const* output_data, void* workspace, void* stream) const;

private:
    trtrnn_node node() const { return {op_, attributes_.data(), op_->attribute_count}; }
    trtrnn_problem problem(std::span<const trtrnn_tensor> inputs) const;

    const trtrnn_op* op_;
    std::vector<trtrnn_attribute> attributes_;
    std::vector<trtrnn_rule> rules_;
};

}  // namespace trtrnn
