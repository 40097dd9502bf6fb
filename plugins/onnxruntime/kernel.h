// Runs any node of the op table in a session, with ONNX Runtime's memory, threads and stream.
#pragma once

#include <mutex>
#include <vector>

#include "core/host.h"
#include "onnxruntime/api.h"

namespace trtrnn::ort {

// Does nothing if `status` is null, which means success. Otherwise releases it and throws.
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

// One node of a session. The session may call `compute` from several threads at once.
class Kernel {
public:
    // Throws if the attributes are wrong, so that the session fails to open.
    Kernel(const Api& api, const trtrnn_op& op, int32_t device, const KernelInfo* info);

    Status* compute(Context* context) noexcept;

private:
    void run(Context* context);
    Handle borrow_handle(std::span<trtrnn_tensor> tensors, std::span<void* const> data);
    void return_handle(Handle handle);

    const Api& api_;
    const trtrnn_op& op_;
    std::vector<trtrnn_tensor> constants_;  // an input that is not a constant is TRTRNN_ABSENT here
    int32_t device_, threads_;

    // Concurrent runs may have different shapes, so each borrows its own clone of the prototype.
    // The clones share the packed weights. The mutex guards the three members after it.
    std::mutex mutex_;
    Handle prototype_;
    bool needs_packing_;
    std::vector<Handle> idle_handles_;
};

}  // namespace trtrnn::ort
