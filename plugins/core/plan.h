// A problem that has passed every check, and a call of it. Kernels see nothing else.
#pragma once

#include "core/rules.h"
#include "core/types.h"

namespace trtrnn {

int32_t role_dtype(int32_t role, int32_t dtype);

class Plan : public Rules {
public:
    explicit Plan(const trtrnn_problem& problem);

    int32_t device() const { return device_; }
    int32_t dtype() const { return tensors_[0].dtype; }
    const trtrnn_tensor& tensor_at(int port) const { return tensors_[port]; }
    // Absent, with a rank of 0, if the op has no such port.
    const trtrnn_tensor& shape_of(const char* name) const;
    // Along the axis that the port's rule calls `axis`. The stride is 0 where the size is 1.
    int64_t size(const char* port, const char* axis) const;
    int64_t stride(const char* port, const char* axis) const;
    // The size of the largest tensor.
    int64_t most_elements() const;

private:
    int find_axis(const char* port, const char* axis) const;
    void check_type(int port) const;
    void check_shape(int port) const;
    int64_t size(const trtrnn_axis& axis) const;

    int32_t device_;
    std::array<trtrnn_tensor, kMaxPorts> tensors_{};
};

class Call : public Plan {
public:
    Call(const trtrnn_problem& problem, void* const* data, void* workspace, size_t workspace_bytes,
         const trtrnn_executor& executor);
    // A call that only prepares the constant inputs, into `prepared`.
    Call(const trtrnn_problem& problem, void* const* data, void* prepared);
    // A call with no data, which only asks for the name of its schedule.
    Call(const trtrnn_problem& problem, const char** schedule);

    // Every schedule calls this with its name before it starts, and stops if that was all that the
    // call asked for.
    bool only_asks(const char* schedule) const {
        if (schedule_) *schedule_ = schedule;
        return schedule_ != nullptr;
    }

    // Null if the tensor is absent or empty, or the op has no such port.
    template <class T>
    T* data(const char* name) const {
        const int port = find_port(op(), name);
        return port < 0 ? nullptr : static_cast<T*>(data_[port]);
    }

    // Whether every tensor but the masks starts at a multiple of `bytes`.
    bool is_aligned_to(int64_t bytes) const;

    void* const workspace = nullptr;
    void* const preparing = nullptr;
    const trtrnn_executor executor{};

private:
    void bind(void* const* data, uint32_t ports);

    std::array<void*, kMaxPorts> data_{};
    const char** schedule_ = nullptr;
};

}  // namespace trtrnn
