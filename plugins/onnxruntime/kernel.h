// Runs any node of the op table in a session, with ONNX Runtime's memory, threads and stream.
#pragma once

#include <memory>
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
    Kernel(const Api& api, uint32_t api_version, const trtrnn_op& op, int32_t device,
           const KernelInfo* info);

    Status* compute(Context* context) noexcept;

private:
    // This holds what one run needs, and is kept for the next, so that a run allocates nothing.
    struct Run {
        Handle handle;
        std::vector<trtrnn_tensor> tensors;
        std::vector<void*> data;
    };

    void run(Context* context);
    void describe(const Value* value, trtrnn_tensor& tensor) const;
    void read_inputs(const Context* context, Run& run) const;
    std::unique_ptr<Run> borrow(const Context* context);
    void give_back(std::unique_ptr<Run> run);

    const Api& api_;
    const trtrnn_op& op_;
    int32_t device_, threads_;
    bool has_shape_references_;
    uint32_t constants_ = 0;  // Bit i is set if input i is a constant.

    // Concurrent runs may have different shapes, so each borrows its own clone of the prototype.
    // The clones share the packed weights. The mutex guards the three members after it.
    std::mutex mutex_;
    Run prototype_;
    bool needs_packing_;
    std::vector<std::unique_ptr<Run>> idle_runs_;
};

}  // namespace trtrnn::ort
