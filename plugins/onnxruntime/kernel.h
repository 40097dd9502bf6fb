// One node of a session: any op of the table, on ONNX Runtime's memory, and its threads or stream.
#pragma once

#include <mutex>
#include <vector>

#include "core/host.h"
#include "onnxruntime/api.h"

namespace trtrnn::ort {

using trtrnn::check;

// Throws the status, if there is one.
void check(const Api& api, Status* status);

// Runs `work`, and returns what it throws as a status.
template <class Work>
Status* guarded(const Api& api, Work&& work) noexcept {
    try {
        work();
        return nullptr;
    } catch (const Error& error) {
        return api(CreateStatus, error.status == TRTRNN_FAILED ? kFail : kInvalidArgument,
                   error.what());
    } catch (const std::exception& error) {
        return api(CreateStatus, kFail, error.what());
    }
}

// A session may run it from several threads at once.
class Kernel {
public:
    Kernel(const Api& api, const trtrnn_op& op, int32_t device, const KernelInfo* info);

    Status* compute(Context* context) const noexcept;

private:
    trtrnn_node node() const { return {&op_, attributes_.data(), op_.attribute_count}; }
    void run(Context* context) const;
    size_t plan(const trtrnn_problem& problem, std::vector<trtrnn_tensor>& tensors) const;
    const void* prepared(const trtrnn_problem& problem, void* const* data) const;

    const Api& api_;
    const trtrnn_op& op_;
    std::vector<trtrnn_attribute> attributes_;
    std::vector<trtrnn_tensor> constants_;  // absent where the input is not a constant
    int32_t device_, threads_;
    bool can_prepare_;
    mutable std::mutex mutex_;
    mutable std::vector<char> prepared_;  // set once
    mutable std::vector<trtrnn_tensor> planned_;
    mutable size_t workspace_bytes_ = 0;
};

}  // namespace trtrnn::ort
