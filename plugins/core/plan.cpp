#include "core/plan.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "core/op.h"

namespace trtrnn {
namespace {

// This limit is far above any real memory, and low enough that no byte offset or workspace size
// overflows.
constexpr int64_t kMaxElements = int64_t(1) << 52;

std::string type_name(int32_t dtype) {
    switch (dtype) {
        case TRTRNN_FLOAT32: return "float32";
        case TRTRNN_FLOAT16: return "float16";
        case TRTRNN_BFLOAT16: return "bfloat16";
        case TRTRNN_FLOAT64: return "float64";
        case TRTRNN_INT8: return "int8";
        case TRTRNN_INT32: return "int32";
        default: return "ONNX type " + to_text(dtype);
    }
}

template <class Item>
std::string tuple_text(int count, Item&& item) {
    std::string text = "(";
    for (int i = 0; i < count; ++i) text += (i ? ", " : "") + to_text(item(i));
    return text + ")";
}

std::string shape_text(const trtrnn_tensor& tensor) {
    return tuple_text(tensor.rank, [&](int i) { return tensor.shape[i]; });
}

std::string axis_names(const trtrnn_rule& rule) {
    return tuple_text(rule.rank, [&](int i) { return rule.axes[i].name; });
}

// An empty axis counts as 1 here, because kernels still multiply the other sizes together.
void check_extent(const char* name, const trtrnn_tensor& tensor) {
    int64_t room = kMaxElements;
    for (const int64_t size : std::span(tensor.shape, tensor.rank)) {
        if (size < 0)
            fail(TRTRNN_INVALID_ARGUMENT, name, " has a negative size: ", shape_text(tensor));
        if (size > room)
            fail(TRTRNN_INVALID_ARGUMENT, name, " is too large to index: ", shape_text(tensor));
        room /= std::max<int64_t>(size, 1);
    }
}

bool is_aligned(const void* address, int64_t bytes) {
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace

int32_t role_dtype(int32_t role, int32_t dtype) {
    if (role == TRTRNN_ROLE_MASK) return TRTRNN_INT32;
    if (role == TRTRNN_ROLE_WEIGHT) return TRTRNN_FLOAT32;
    return role == TRTRNN_ROLE_DATA || dtype == TRTRNN_FLOAT64 ? dtype : TRTRNN_FLOAT32;
}

void check_device(int32_t device) {
    require(device == TRTRNN_CPU || device == TRTRNN_CUDA,
            "device must be TRTRNN_CPU or TRTRNN_CUDA, got ", device);
}

void check_ports(const trtrnn_op& op, const trtrnn_tensor* inputs, int32_t input_count,
                 int32_t output_count) {
    require(input_count == op.input_count, "expected ", op.input_count, " inputs, got ",
            input_count);
    require(output_count == op.output_count, "expected ", op.output_count, " outputs, got ",
            output_count);
    require(inputs != nullptr, "inputs is null");
}

bool same_type_and_shape(const trtrnn_tensor& checked, const trtrnn_tensor& other) {
    if (checked.dtype != other.dtype) return false;
    if (checked.dtype == TRTRNN_ABSENT) return true;
    return checked.rank == other.rank &&
           std::equal(checked.shape, checked.shape + checked.rank, other.shape);
}

Plan::Plan(const Rules& rules, int32_t device, const trtrnn_tensor* given_inputs, bool is_packed)
    : rules_(&rules), device_(device), is_packed_(is_packed) {
    const int inputs = op().input_count, ports = port_count(op());
    // All ranks are checked first, because one input's rule reads another's sizes.
    for (int i = 0; i < inputs; ++i) {
        const trtrnn_tensor& given = given_inputs[i];
        const trtrnn_rule& rule = rules[i];
        const char* name = op().inputs[i].name;
        if (given.dtype == TRTRNN_ABSENT) {
            require(rule.optional, "input ", name, " is required, got none");
            continue;
        }
        if (given.rank != rule.rank)
            fail(TRTRNN_INVALID_ARGUMENT, name, " must have the ", rule.rank, " axes ",
                 axis_names(rule), ", got ", given.rank);
        check_extent(name, given);
        tensors_[i].dtype = given.dtype;
        tensors_[i].rank = given.rank;
        for (int a = 0; a < given.rank; ++a) tensors_[i].shape[a] = given.shape[a];
    }
    for (int i = 0; i < inputs; ++i) {
        if (tensors_[i].dtype == TRTRNN_ABSENT) continue;
        check_type(i);
        check_shape(i);
    }
    for (int i = inputs; i < ports; ++i) {
        trtrnn_tensor& output = tensors_[i];
        output.dtype = role_dtype(port_at(op(), i).role, dtype());
        output.rank = rules[i].rank;
        for (int a = 0; a < output.rank; ++a) output.shape[a] = size(rules[i].axes[a]);
        check_extent(port_at(op(), i).name, output);
    }
    for (int i = 0; i < ports; ++i) {
        const auto& [dtype, rank, shape] = tensors_[i];
        const int64_t count = std::accumulate(shape, shape + rank, int64_t(1), std::multiplies());
        most_elements_ = std::max(most_elements_, count);
        ports_with_data_ |= uint32_t(dtype != TRTRNN_ABSENT && count > 0) << i;
    }
    if (op_of(rules).remember) op_of(rules).remember(*this);
    workspace_bytes_ = op_of(rules).workspace(*this);
}

const trtrnn_tensor& Plan::shape_of(Name name) const {
    static constexpr trtrnn_tensor kAbsent{};
    const int port = find_port(name);
    return port < 0 ? kAbsent : tensors_[port];
}

int Plan::required_axis(int port, Name label) const {
    const int axis = rules_->find_axis(port, label);
    if (axis < 0)
        fail(TRTRNN_FAILED, "the op table gives ", port_at(op(), port).name, " no axis ", label);
    return axis;
}

int64_t Plan::size(Name name, Name axis) const {
    const int port = find_port(name);
    if (port < 0 || tensors_[port].dtype == TRTRNN_ABSENT) return 0;
    return tensors_[port].shape[required_axis(port, axis)];
}

int64_t Plan::stride(Name name, Name axis) const {
    const int port = find_port(name);
    if (port < 0 || tensors_[port].dtype == TRTRNN_ABSENT) return 0;
    return stride(port, required_axis(port, axis));
}

int64_t Plan::stride_or(Name name, Name axis, int64_t otherwise) const {
    const int port = find_port(name), found = port < 0 ? -1 : rules_->find_axis(port, axis);
    return found < 0 ? otherwise : stride(port, found);
}

int64_t Plan::stride(int port, int axis) const {
    const trtrnn_tensor& tensor = tensors_[port];
    int64_t elements = tensor.shape[axis] != 1;
    for (int a = axis + 1; a < tensor.rank; ++a) elements *= tensor.shape[a];
    return elements;
}

void Plan::check_type(int port) const {
    const auto& [name, role] = op().inputs[port];
    const int32_t given = tensors_[port].dtype, expected = role_dtype(role, dtype());
    if (port == 0 && op().is_node == TRTRNN_LAYER_NODE && given != TRTRNN_FLOAT32)
        fail(TRTRNN_INVALID_TYPE, name, " must be float32, got ", type_name(given));
    if (role == TRTRNN_ROLE_WEIGHT) {
        if (given == rules_->weight_type()) return;
        fail(TRTRNN_INVALID_TYPE, name, " must be ", type_name(rules_->weight_type()),
             ", as the attribute weight_type says, got ", type_name(given));
    }
    if (port == 0 && given != TRTRNN_FLOAT32 && given != TRTRNN_FLOAT16 &&
        given != TRTRNN_BFLOAT16 && given != TRTRNN_FLOAT64)
        fail(TRTRNN_INVALID_TYPE, name, " must be float32, float16, bfloat16 or float64, got ",
             type_name(given));
    if (given != expected)
        fail(TRTRNN_INVALID_TYPE, name, " must be ", type_name(expected), " when ",
             op().inputs[0].name, " is ", type_name(dtype()), ", got ", type_name(given));
}

void Plan::check_shape(int port) const {
    const trtrnn_rule& rule = (*rules_)[port];
    const trtrnn_tensor& given = tensors_[port];
    for (int a = 0; a < rule.rank; ++a) {
        const trtrnn_axis& axis = rule.axes[a];
        if (given.shape[a] == size(axis) || (axis.broadcasts && given.shape[a] == 1)) continue;
        fail(TRTRNN_INVALID_ARGUMENT, op().inputs[port].name, " must be ", axis_names(rule), " = ",
             tuple_text(rule.rank, [&](int i) { return size(rule.axes[i]); }), ", got ",
             shape_text(given));
    }
}

int64_t Plan::size(const trtrnn_axis& axis) const {
    const int64_t base = axis.input < 0 ? 1 : tensors_[axis.input].shape[axis.axis];
    int64_t product = 0;
    require(!__builtin_mul_overflow(base, axis.factor, &product), axis.name,
            " is too large to index: ", base, " * ", axis.factor);
    return product;
}

Call::Call(const Plan& plan, void* const* data, void* scratch, size_t scratch_bytes,
           const trtrnn_executor& where, bool odd)
    : Plan(plan), workspace(scratch), executor(where), is_odd(odd) {
    bind(data, ~0u);
    const size_t needed = workspace_bytes(), given = scratch ? scratch_bytes : 0;
    require(given >= needed, "the workspace must have ", needed, " bytes, got ", given);
    require(needed == 0 || is_aligned(scratch, 16), "the workspace must be aligned to 16 bytes");
}

Call::Call(const Plan& plan, void* const* data, void* prepared) : Plan(plan), preparing(prepared) {
    bind(data, op().prepared_inputs);
}

Call::Call(const Plan& plan, const char** schedule) : Plan(plan), schedule_(schedule) {}

void Call::bind(void* const* data, uint32_t ports) {
    require(data != nullptr, "data is null");
    for (ports &= ports_with_data_; ports != 0; ports &= ports - 1) {
        const int i = std::countr_zero(ports);
        const char* name = port_at(op(), i).name;
        const int64_t element = size_of(tensor_at(i).dtype);
        require(data[i] != nullptr, "the address of ", name, " is null");
        require(is_aligned(data[i], element), "the address of ", name, " must be a multiple of ",
                element);
        data_[i] = data[i];
    }
}

bool Call::is_aligned_to(int64_t bytes) const {
    for (int i = 0; i < port_count(op()); ++i)
        if (port_at(op(), i).role != kMask && !is_aligned(data_[i], bytes)) return false;
    return true;
}

}  // namespace trtrnn
