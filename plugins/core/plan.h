// A Plan holds tensor types and shapes that have passed every check, and a Call adds the addresses
// for one run. Kernels get all that they know from these two.
#pragma once

#include <cstddef>
#include <new>

#include "core/rules.h"
#include "core/types.h"

namespace trtrnn {

// Returns the type of a port with this role when the op's first input has type `dtype`.
int32_t role_dtype(int32_t role, int32_t dtype);

// Throws unless `device` is TRTRNN_CPU or TRTRNN_CUDA.
void check_device(int32_t device);

// Throws unless the arrays of inputs and outputs that a caller describes suit the op.
void check_ports(const trtrnn_op& op, const trtrnn_tensor* inputs, int32_t input_count,
                 int32_t output_count);

// Compares the type, the rank and the sizes. Whatever lies past the rank is ignored.
bool same_type_and_shape(const trtrnn_tensor& checked, const trtrnn_tensor& other);

class Plan {
public:
    // Checks the inputs, of which there is one for each of the op's, and works out the outputs and
    // the workspace. `rules` must outlive this plan and its copies.
    Plan(const Rules& rules, int32_t device, const trtrnn_tensor* inputs, bool is_packed = false);

    operator const Rules&() const { return *rules_; }
    const Signature& op() const { return rules_->op(); }
    Name first_input() const { return rules_->first_input(); }
    int find_port(Name name) const { return rules_->find_port(name); }
    std::span<const int64_t> list(Name name) const { return rules_->list(name); }
    int64_t attribute(Name name) const { return rules_->attribute(name); }

    int32_t device() const { return device_; }
    // Returns the type of the first input, from which all the other types follow.
    int32_t dtype() const { return tensors_[0].dtype; }
    // Returns whether every run of this plan will be given packed weights.
    bool is_packed() const { return is_packed_; }
    size_t workspace_bytes() const { return workspace_bytes_; }
    const trtrnn_tensor& tensor_at(int port) const { return tensors_[port]; }
    // Returns an absent tensor, of rank 0, if the op has no such port.
    const trtrnn_tensor& shape_of(Name name) const;
    // These two return 0 for an absent tensor. A stride is in elements, and is 0 along an axis of
    // size 1, so that the axis broadcasts.
    int64_t size(Name name, Name axis) const;
    int64_t stride(Name name, Name axis) const;
    // Returns `otherwise` if the tensor has no such axis.
    int64_t stride_or(Name name, Name axis, int64_t otherwise) const;
    // Returns the number of elements in the largest tensor.
    int64_t most_elements() const { return most_elements_; }

    // An op may keep one object here with what it derives from the shapes, to spare each run that.
    template <class T>
    void remember(const T& memo) {
        static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof memo_);
        new (memo_) T(memo);
    }
    template <class T>
    const T& memo() const {
        return *std::launder(reinterpret_cast<const T*>(memo_));
    }

protected:
    uint32_t ports_with_data_ = 0;  // bit i is set unless port i is absent or empty

private:
    void check_type(int port) const;
    void check_shape(int port) const;
    int64_t size(const trtrnn_axis& axis) const;
    int required_axis(int port, Name label) const;
    int64_t stride(int port, int axis) const;

    const Rules* rules_;
    int32_t device_;
    bool is_packed_;
    size_t workspace_bytes_ = 0;
    int64_t most_elements_ = 1;
    std::array<trtrnn_tensor, kMaxPorts> tensors_{};
    alignas(8) std::byte memo_[640];
};

class Call : public Plan {
public:
    // Makes a call that runs the op. `data` holds an address for each port.
    Call(const Plan& plan, void* const* data, void* workspace, size_t workspace_bytes,
         const trtrnn_executor& executor, bool is_odd = false);
    // Makes a call that only packs the op's prepared_inputs into `prepared`.
    Call(const Plan& plan, void* const* data, void* prepared);
    // Makes a call with no data, which only writes the name of its schedule to `schedule`.
    Call(const Plan& plan, const char** schedule);

    // Records the name of the chosen schedule, and returns true if that is all that the caller
    // asked for. Every schedule calls this before it starts, and stops on true.
    bool only_asks(const char* schedule) const {
        if (schedule_) *schedule_ = schedule;
        return schedule_ != nullptr;
    }

    // Returns null if the tensor is absent or empty, or if the op has no such port.
    template <class T>
    T* data(Name name) const {
        return data_at<T>(find_port(name));
    }

    template <class T>
    T* data_at(int port) const {
        return port < 0 ? nullptr : static_cast<T*>(data_[port]);
    }

    // Returns whether every tensor but the masks starts at a multiple of `bytes`.
    bool is_aligned_to(int64_t bytes) const;

    void* const workspace = nullptr;
    void* const preparing = nullptr;  // where to pack the weights, in a call that only does that
    const trtrnn_executor executor{};
    // This alternates between the runs of a handle, so that a frame can start with the weights that
    // the one before left in the cache. It changes no result.
    const bool is_odd = false;

private:
    void bind(void* const* data, uint32_t ports);

    std::array<void*, kMaxPorts> data_{};
    const char** schedule_ = nullptr;
};

}  // namespace trtrnn
