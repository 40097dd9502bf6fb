#include "onnxruntime/kernel.h"

#include <sched.h>

#include <algorithm>
#include <cstring>

namespace trtrnn::ort {
namespace {

bool succeeded(const Api& api, Status* status) {
    if (status) api(ReleaseStatus, status);
    return !status;
}

// The core reports an attribute that is missing or too long, by its count.
trtrnn_attribute read_attribute(const Api& api, const KernelInfo* info,
                                const trtrnn_attribute_spec& spec) {
    trtrnn_attribute found{};
    if (!spec.is_list) {
        found.count =
            succeeded(api, api(KernelInfoGetAttribute_int64, info, spec.name, found.values));
        return found;
    }
    size_t count = 0;
    if (!succeeded(api, api(KernelInfoGetAttributeArray_int64, info, spec.name, nullptr, &count)))
        return found;
    if (count <= TRTRNN_MAX_RANK)
        check(api, api(KernelInfoGetAttributeArray_int64, info, spec.name, found.values, &count));
    found.count = int32_t(std::min<size_t>(count, INT32_MAX));
    return found;
}

trtrnn_tensor describe(const Api& api, const Value* value) {
    trtrnn_tensor tensor{};
    TypeAndShape* info = nullptr;
    check(api, api(GetTensorTypeAndShape, value, &info));
    size_t rank = 0;
    Status* status = api(GetTensorElementType, info, &tensor.dtype);
    if (!status) status = api(GetDimensionsCount, info, &rank);
    if (!status)
        status = api(GetDimensions, info, tensor.shape, std::min<size_t>(rank, TRTRNN_MAX_RANK));
    api(ReleaseTensorTypeAndShapeInfo, info);
    check(api, status);
    tensor.rank = int32_t(rank);
    return tensor;
}

// Memory from the allocator that holds `beside`, or for a frame or two on the CPU, from the stack.
class Workspace {
public:
    Workspace(const Api& api) : api_(api) {}
    Workspace(const Workspace&) = delete;

    ~Workspace() {
        if (data_) succeeded(api_, api_(AllocatorFree, allocator_, data_));
        if (allocator_) api_(ReleaseAllocator, allocator_);
    }

    void* allocate(const Context* context, const Value* beside, int32_t device, size_t bytes) {
        if (bytes == 0) return nullptr;
        if (device == TRTRNN_CPU && bytes <= sizeof local_) return local_;
        const MemoryInfo* memory = nullptr;
        check(api_, api_(GetTensorMemoryInfo, beside, &memory));
        check(api_, api_(KernelContext_GetAllocator, context, memory, &allocator_));
        // On CUDA it is freed while the kernels are still queued. A scratch buffer is tied to the
        // stream, so the arena lends it to no other until then. That call can crash on the CPU.
        check(api_, device == TRTRNN_CUDA
                        ? api_(KernelContext_GetScratchBuffer, context, memory, bytes, &data_)
                        : api_(AllocatorAlloc, allocator_, bytes, &data_));
        return data_;
    }

private:
    const Api& api_;
    Allocator* allocator_ = nullptr;
    void* data_ = nullptr;
    alignas(16) char local_[16 << 10];
};

struct Pool {
    const Api& api;
    const Context* context;

    static int32_t parallel_for(void* self, int32_t, trtrnn_task task, void* closure,
                                size_t count) {
        const auto& [api, context] = *static_cast<Pool*>(self);
        return !succeeded(api, api(KernelContext_ParallelFor, context, task, count, 0, closure));
    }
};

// ONNX Runtime does not tell its pool's size. Splitting for too many threads costs little.
int32_t usable_cores() {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

}  // namespace

void check(const Api& api, Status* status) {
    if (!status) return;
    const Error error(TRTRNN_FAILED, api(GetErrorMessage, status));
    api(ReleaseStatus, status);
    throw error;
}

Kernel::Kernel(const Api& api, const trtrnn_op& op, int32_t device, const KernelInfo* info)
    : api_(api),
      op_(op),
      constants_(op.input_count),
      device_(device),
      threads_(usable_cores()),
      can_prepare_(device == TRTRNN_CPU && op.prepared_inputs != 0) {
    for (int i = 0; i < op.input_count; ++i) {
        int is_constant = 0;
        const Value* value = nullptr;
        const bool known =
            succeeded(api, api(KernelInfoGetConstantInput_tensor, info, i, &is_constant, &value)) &&
            is_constant;
        if (known) constants_[i] = describe(api, value);
        if (op.prepared_inputs >> i & 1) can_prepare_ = can_prepare_ && known;
    }
    for (int i = 0; i < op.attribute_count; ++i)
        attributes_.push_back(read_attribute(api, info, op.attributes[i]));
    // Refuses bad attributes when the session is made, not at its first run.
    std::vector<trtrnn_rule> rules(op.input_count + op.output_count);
    const trtrnn_node self = node();
    trtrnn_error error;
    check(trtrnn_shape_rules(&self, rules.data(), int32_t(rules.size()), &error), error);
}

Status* Kernel::compute(Context* context) const noexcept {
    return guarded(api_, [&] { run(context); });
}

// Fills in the outputs, and returns the workspace's size. A stream repeats one plan for ever.
size_t Kernel::plan(const trtrnn_problem& problem, std::vector<trtrnn_tensor>& tensors) const {
    const std::lock_guard lock(mutex_);
    if (!planned_.empty() &&
        !std::memcmp(planned_.data(), tensors.data(), op_.input_count * sizeof tensors[0])) {
        std::ranges::copy(planned_, tensors.begin());
        return workspace_bytes_;
    }
    trtrnn_error error;
    size_t bytes = 0;
    check(trtrnn_plan(&problem, &tensors[op_.input_count], &bytes, &error), error);
    planned_ = tensors;
    return workspace_bytes_ = bytes;
}

const void* Kernel::prepared(const trtrnn_problem& problem, void* const* data) const {
    if (!can_prepare_) return nullptr;
    const std::lock_guard lock(mutex_);
    if (prepared_.empty()) {
        trtrnn_error error;
        size_t bytes = 0;
        check(trtrnn_prepare(&problem, data, nullptr, &bytes, &error), error);
        std::vector<char> memory(bytes);
        check(trtrnn_prepare(&problem, data, memory.data(), &bytes, &error), error);
        prepared_ = std::move(memory);
    }
    return prepared_.empty() ? nullptr : prepared_.data();
}

void Kernel::run(Context* context) const {
    std::vector<trtrnn_tensor> tensors(op_.input_count + op_.output_count);
    std::vector<void*> data(tensors.size());
    for (int i = 0; i < op_.input_count; ++i) {
        const Value* input = nullptr;
        check(api_, api_(KernelContext_GetInput, context, i, &input));
        if (!input) continue;
        tensors[i] = constants_[i].dtype == TRTRNN_ABSENT ? describe(api_, input) : constants_[i];
        check(api_, api_(GetTensorMutableData, input, &data[i]));
    }

    const trtrnn_problem problem{node(), tensors.data(), op_.input_count, op_.output_count,
                                 device_};
    const size_t bytes = plan(problem, tensors);

    Value* output = nullptr;
    for (int i = 0; i < op_.output_count; ++i) {
        const trtrnn_tensor& tensor = tensors[op_.input_count + i];
        check(api_, api_(KernelContext_GetOutput, context, i, tensor.shape, tensor.rank, &output));
        require(output != nullptr, op_.name, ": output ", op_.outputs[i].name, " must have a name");
        check(api_, api_(GetTensorMutableData, output, &data[op_.input_count + i]));
    }

    Workspace workspace(api_);
    Pool pool{api_, context};
    trtrnn_executor executor{nullptr, Pool::parallel_for, &pool, threads_,
                             prepared(problem, data.data())};
    if (device_ == TRTRNN_CUDA)
        check(api_, api_(KernelContext_GetGPUComputeStream, context, &executor.stream));
    void* const scratch = workspace.allocate(context, output, device_, bytes);
    trtrnn_error error;
    check(trtrnn_run(&problem, data.data(), scratch, bytes, &executor, &error), error);
}

}  // namespace trtrnn::ort
