// Code that the ONNX Runtime and TensorRT adapters share. It uses only the core's C interface.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "core/error.h"

namespace trtrnn {

constexpr char kDomain[] = "ai.trtrnn";
constexpr int kDomainVersion = 1;

// Calls a function of the C interface, whose last argument this adds, and throws if it fails.
template <class Function, class... Arguments>
void checked(Function function, Arguments... arguments) {
    trtrnn_error error;
    const trtrnn_status status = function(arguments..., &error);
    if (status != TRTRNN_OK) throw Error(status, error.message);
}

// The integers of one attribute. A required attribute that is missing has none.
using AttributeValues = std::vector<int64_t>;

// Returns the values to use for an attribute of which the host could read no integers. `is_present`
// says that the node has it all the same, with another type, which must not pass for the default.
inline AttributeValues default_values(const trtrnn_op& op, int index, bool is_present) {
    trtrnn_attribute_view found{};
    checked(trtrnn_attribute_default, &op, index, &found);
    const trtrnn_attribute_spec& spec = op.attributes[index];
    require(!is_present || found.count == 0, op.name, ": attribute ", spec.name, " must be ",
            spec.is_list ? "a list of integers" : "an integer");
    return {found.values, found.values + found.count};
}

// Owns a trtrnn_handle, and turns its failures into exceptions. Copying it clones the handle.
class Handle {
public:
    Handle(const trtrnn_op& op, std::span<const AttributeValues> attributes, int32_t device) {
        std::vector<trtrnn_attribute_view> views;
        for (const AttributeValues& values : attributes) {
            require(values.size() <= INT32_MAX, op.name, ": an attribute has too many values");
            views.push_back({int32_t(values.size()), values.data()});
        }
        checked(trtrnn_handle_create, &op, views.data(), int32_t(views.size()), device, &handle_);
    }

    Handle(const Handle& other) { checked(trtrnn_handle_clone, other.handle_, &handle_); }
    Handle(Handle&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
    ~Handle() { trtrnn_handle_destroy(handle_); }

    void rules(std::span<trtrnn_rule> rules) const {
        checked(trtrnn_handle_rules, handle_, rules.data(), int32_t(rules.size()));
    }

    // Writes the outputs' types and shapes, and returns the size of the workspace.
    size_t plan(std::span<const trtrnn_tensor> inputs, std::span<trtrnn_tensor> outputs) {
        size_t bytes = 0;
        checked(trtrnn_handle_plan, handle_, inputs.data(), int32_t(inputs.size()), outputs.data(),
                int32_t(outputs.size()), &bytes);
        return bytes;
    }

    void pack(std::span<void* const> inputs) {
        checked(trtrnn_handle_pack, handle_, inputs.data(), int32_t(inputs.size()));
    }

    void run(std::span<void* const> data, void* workspace, size_t workspace_bytes,
             const trtrnn_executor& executor) const {
        checked(trtrnn_handle_run, handle_, data.data(), int32_t(data.size()), workspace,
                workspace_bytes, &executor);
    }

private:
    trtrnn_handle* handle_ = nullptr;
};

}  // namespace trtrnn
