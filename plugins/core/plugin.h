// The part of the C++ TensorRT plugin that needs no TensorRT header, so every build can test it.
#pragma once

#include <span>
#include <vector>

#include "core/host.h"

namespace trtrnn {

// These are values of nvinfer1::PluginFieldType. The ONNX parser passes integers as either type.
constexpr int32_t kInt32Field = 5, kInt64Field = 10;

// Mirrors nvinfer1::PluginField. `data` holds `length` values of `type`, and may be unaligned.
struct Field {
    const char* name;
    const void* data;
    int32_t type, length;
};

// One node of an engine. Its methods throw Error. Only one thread may plan or enqueue it at a time,
// which holds because TensorRT makes a copy for each execution context.
class Plugin {
public:
    // Ignores fields that the op lacks. An attribute that has no field gets its default.
    Plugin(const trtrnn_op& op, std::span<const Field> fields);

    const trtrnn_op& op() const { return *op_; }

    // Returns what an engine stores, which is each attribute as int64, in the op table's order. The
    // fields point into this object.
    std::vector<Field> fields() const;

    // Returns the type of a port, counting the inputs first and then the outputs. Returns
    // TRTRNN_ABSENT if an engine cannot run the op on a first input of this type.
    int32_t port_type(int port, int32_t first_input) const;

    const trtrnn_rule& output_rule(int output) const {
        return rules_.at(op_->input_count + output);
    }

    // Checks the inputs, and returns the size of the workspace that they need.
    size_t plan(std::span<const trtrnn_tensor> inputs) { return handle_.plan(inputs, outputs_); }

    // Returns a workspace size that is enough for any inputs up to these shapes. TensorRT bounds
    // each input on its own, so the shapes need not agree with each other.
    size_t workspace_bound(std::span<const trtrnn_tensor> largest) const;

    // The workspace must have the size that workspace_bound gave for inputs at least this large.
    void enqueue(std::span<const trtrnn_tensor> inputs, const void* const* input_data,
                 void* const* output_data, void* workspace, void* stream);

private:
    const trtrnn_op* op_;
    std::vector<AttributeValues> attributes_;
    Handle handle_;
    std::vector<trtrnn_rule> rules_;
    // These two are members so that enqueue allocates nothing.
    std::vector<trtrnn_tensor> outputs_;
    std::vector<void*> data_;
};

}  // namespace trtrnn
