#include "core/plan.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "core/op.h"

namespace trtrnn {
namespace {

// Far above any memory, and low enough that no byte offset or workspace size overflows.
constexpr int64_t kMaxElements = int64_t(1) << 52;

std::string type_name(int32_t dtype) {
    switch (dtype) {
        case TRTRNN_FLOAT32: return "float32";
        case TRTRNN_FLOAT16: return "float16";
        case TRTRNN_BFLOAT16: return "bfloat16";
        case TRTRNN_FLOAT64: return "float64";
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

// Empty axes count as 1, since kernels multiply the other sizes all the same.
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

bool holds_data(const trtrnn_tensor& tensor) {
    return tensor.dtype != TRTRNN_ABSENT &&
           !std::count(tensor.shape, tensor.shape + tensor.rank, 0);
}

bool is_aligned(const void* address, int64_t bytes) {
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace

int32_t role_dtype(int32_t role, int32_t dtype) {
    if (role == TRTRNN_ROLE_MASK) return TRTRNN_INT32;
    return role == TRTRNN_ROLE_DATA || dtype == TRTRNN_FLOAT64 ? dtype : TRTRNN_FLOAT32;
}

Plan::Plan(const trtrnn_problem& problem) : Rules(problem.node), device_(problem.device) {
    const int inputs = op().input_count;
    require(device_ == TRTRNN_CPU || device_ == TRTRNN_CUDA,
            "device must be TRTRNN_CPU or TRTRNN_CUDA, got ", device_);
    require(problem.input_count == inputs, "expected ", inputs, " inputs, got ",
            problem.input_count);
    require(problem.output_count == op().output_count, "expected ", op().output_count,
            " outputs, got ", problem.output_count);
    require(problem.inputs != nullptr, "inputs is null");

    // Ranks come first, since one input's rule reads another's sizes.
    for (int i = 0; i < inputs; ++i) {
        const trtrnn_tensor& given = problem.inputs[i];
        const trtrnn_rule& rule = (*this)[i];
        const char* name = op().inputs[i].name;
        if (given.dtype == TRTRNN_ABSENT) {
            require(rule.optional, "input ", name, " is required, got none");
            continue;
        }
        if (given.rank != rule.rank)
            fail(TRTRNN_INVALID_ARGUMENT, name, " must have the ", rule.rank, " axes ",
                 axis_names(rule), ", got ", given.rank);
        check_extent(name, given);
        tensors_[i] = given;
    }
    for (int i = 0; i < inputs; ++i) {
        if (tensors_[i].dtype == TRTRNN_ABSENT) continue;
        check_type(i);
        check_shape(i);
    }
    for (int i = inputs; i < port_count(op()); ++i) {
        trtrnn_tensor& output = tensors_[i];
        output.dtype = role_dtype(port_at(op(), i).role, dtype());
        output.rank = (*this)[i].rank;
        for (int a = 0; a < output.rank; ++a) output.shape[a] = size((*this)[i].axes[a]);
        check_extent(port_at(op(), i).name, output);
    }
}

const trtrnn_tensor& Plan::shape_of(const char* name) const {
    static constexpr trtrnn_tensor kAbsent{};
    const int port = find_port(op(), name);
    return port < 0 ? kAbsent : tensors_[port];
}

int Plan::find_axis(const char* port, const char* axis) const {
    const int index = find_port(op(), port);
    if (index < 0 || tensors_[index].dtype == TRTRNN_ABSENT) return -1;
    const trtrnn_rule& rule = (*this)[index];
    for (int a = 0; a < rule.rank; ++a)
        if (std::strcmp(rule.axes[a].name, axis) == 0) return a;
    fail(TRTRNN_FAILED, "the op table gives ", port, " no axis ", axis);
}

int64_t Plan::size(const char* port, const char* axis) const {
    const int found = find_axis(port, axis);
    return found < 0 ? 0 : shape_of(port).shape[found];
}

int64_t Plan::stride(const char* port, const char* axis) const {
    const int found = find_axis(port, axis);
    if (found < 0) return 0;
    const trtrnn_tensor& tensor = shape_of(port);
    int64_t elements = tensor.shape[found] != 1;
    for (int a = found + 1; a < tensor.rank; ++a) elements *= tensor.shape[a];
    return elements;
}

void Plan::check_type(int port) const {
    const auto& [name, role] = op().inputs[port];
    const int32_t given = tensors_[port].dtype, expected = role_dtype(role, dtype());
    if (port == 0 && given != TRTRNN_FLOAT32 && given != TRTRNN_FLOAT16 &&
        given != TRTRNN_BFLOAT16 && given != TRTRNN_FLOAT64)
        fail(TRTRNN_INVALID_TYPE, name, " must be float32, float16, bfloat16 or float64, got ",
             type_name(given));
    if (given != expected)
        fail(TRTRNN_INVALID_TYPE, name, " must be ", type_name(expected), " when ",
             op().inputs[0].name, " is ", type_name(dtype()), ", got ", type_name(given));
}

void Plan::check_shape(int port) const {
    const trtrnn_rule& rule = (*this)[port];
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

int64_t Plan::most_elements() const {
    int64_t most = 0;
    for (const auto& [dtype, rank, shape] : tensors_)
        most = std::max(most, std::accumulate(shape, shape + rank, int64_t(1), std::multiplies()));
    return most;
}

Call::Call(const trtrnn_problem& problem, void* const* data, void* scratch, size_t scratch_bytes,
           const trtrnn_executor& where)
    : Plan(problem), workspace(scratch), executor(where) {
    bind(data, ~0u);
    const size_t needed = table_entry(&op()).workspace(*this);
    const size_t given = scratch ? scratch_bytes : 0;
    require(given >= needed, "the workspace must have ", needed, " bytes, got ", given);
    require(needed == 0 || is_aligned(scratch, 16), "the workspace must be aligned to 16 bytes");
}

Call::Call(const trtrnn_problem& problem, void* const* data, void* prepared)
    : Plan(problem), preparing(prepared) {
    bind(data, op().prepared_inputs);
}

Call::Call(const trtrnn_problem& problem, const char** schedule)
    : Plan(problem), schedule_(schedule) {}

void Call::bind(void* const* data, uint32_t ports) {
    require(data != nullptr, "data is null");
    for (int i = 0; i < port_count(op()); ++i) {
        if (!(ports >> i & 1) || !holds_data(tensor_at(i))) continue;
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
