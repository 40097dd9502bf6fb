#include "onnxruntime/kernel.h"

#include <sched.h>

#include <algorithm>
#include <string_view>

namespace trtrnn::ort {
namespace {

bool succeeded(const Api& api, Status* status) {
    if (status) api(ReleaseStatus, status);
    return !status;
}

// Returns whether the node has this attribute, of any type. Only the text of ONNX Runtime's error
// tells a wrong type from a missing attribute. If a release rewords it, old files still load.
bool has_attribute(const Api& api, const KernelInfo* info, const char* name) {
    int64_t ignored = 0;
    Status* status = api(KernelInfoGetAttribute_int64, info, name, &ignored);
    if (!status) return true;
    const std::string_view message = api(GetErrorMessage, status);
    const bool has_another_type = message.find("type don't match") != message.npos;
    api(ReleaseStatus, status);
    return has_another_type;
}

// Returns no values if the attribute is missing or has another type.
AttributeValues read_integers(const Api& api, const KernelInfo* info,
                              const trtrnn_attribute_spec& spec) {
    if (!spec.is_list) {
        int64_t value = 0;
        if (!succeeded(api, api(KernelInfoGetAttribute_int64, info, spec.name, &value))) return {};
        return {value};
    }
    size_t count = 0;
    if (!succeeded(api, api(KernelInfoGetAttributeArray_int64, info, spec.name, nullptr, &count)))
        return {};
    AttributeValues values(count);
    check(api, api(KernelInfoGetAttributeArray_int64, info, spec.name, values.data(), &count));
    return values;
}

std::vector<AttributeValues> read_attributes(const Api& api, const KernelInfo* info,
                                             const trtrnn_op& op) {
    std::vector<AttributeValues> attributes;
    for (int i = 0; i < op.attribute_count; ++i) {
        const trtrnn_attribute_spec& spec = op.attributes[i];
        AttributeValues& values = attributes.emplace_back(read_integers(api, info, spec));
        if (values.empty()) values = default_values(op, i, has_attribute(api, info, spec.name));
    }
    return attributes;
}

// Owns the workspace of one run. A small one on the CPU, such as a stream's frame needs, is on the
// stack. Any other comes from the allocator that holds the tensor `beside`.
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
        // On CUDA the workspace is freed while the kernels are still queued. A scratch buffer is
        // safe then, because the arena gives it to no other stream until they have run. On the CPU,
        // KernelContext_GetScratchBuffer crashes in some releases.
        check(api_, device == TRTRNN_CUDA
                        ? api_(KernelContext_GetScratchBuffer, context, memory, bytes, &data_)
                        : api_(AllocatorAlloc, allocator_, bytes, &data_));
        return data_;
    }

private:
    const Api& api_;
    Allocator* allocator_ = nullptr;
    void* data_ = nullptr;
    alignas(16) char local_[64 << 10];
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

// ONNX Runtime does not report the size of its pool, so this stands in for it. Splitting the work
// for too many threads costs little.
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

Kernel::Kernel(const Api& api, uint32_t api_version, const trtrnn_op& op, int32_t device,
               const KernelInfo* info)
    : api_(api),
      op_(op),
      device_(device),
      threads_(usable_cores()),
      has_shape_references_(api_version >= kShapeReferenceApiVersion),
      prototype_{Handle(op, read_attributes(api, info, op), device),
                 std::vector<trtrnn_tensor>(op.input_count + op.output_count),
                 std::vector<void*>(op.input_count + op.output_count)} {
    for (int i = 0; i < op.input_count; ++i) {
        int is_constant = 0;
        const Value* value = nullptr;
        if (!succeeded(api,
                       api(KernelInfoGetConstantInput_tensor, info, i, &is_constant, &value)) ||
            !is_constant)
            continue;
        describe(value, prototype_.tensors[i]);
        constants_ |= 1u << i;
    }
    // ONNX Runtime does not report the constants of an outer graph, so the node may vouch for them.
    const bool vouches =
        read_integers(api, info, {"constant_weights", false, 0, 1}) == AttributeValues{1};
    needs_packing_ = op.prepared_inputs != 0 && (vouches || !(op.prepared_inputs & ~constants_));
}

Status* Kernel::compute(Context* context) noexcept {
    return guarded(api_, [&] { run(context); });
}

// The older way allocates, which costs a small frame a tenth of its time.
void Kernel::describe(const Value* value, trtrnn_tensor& tensor) const {
    size_t rank = 0;
    if (has_shape_references_) {
        const int64_t* shape = nullptr;
        check(api_,
              api_(GetTensorElementTypeAndShapeDataReference, value, &tensor.dtype, &shape, &rank));
        std::copy_n(shape, std::min<size_t>(rank, TRTRNN_MAX_RANK), tensor.shape);
    } else {
        TypeAndShape* info = nullptr;
        check(api_, api_(GetTensorTypeAndShape, value, &info));
        Status* status = api_(GetTensorElementType, info, &tensor.dtype);
        if (!status) status = api_(GetDimensionsCount, info, &rank);
        if (!status)
            status =
                api_(GetDimensions, info, tensor.shape, std::min<size_t>(rank, TRTRNN_MAX_RANK));
        api_(ReleaseTensorTypeAndShapeInfo, info);
        check(api_, status);
    }
    tensor.rank = int32_t(rank);
}

void Kernel::read_inputs(const Context* context, Run& run) const {
    for (int i = 0; i < op_.input_count; ++i) {
        const Value* input = nullptr;
        check(api_, api_(KernelContext_GetInput, context, i, &input));
        if (!input) continue;
        if (!(constants_ >> i & 1)) describe(input, run.tensors[i]);
        check(api_, api_(GetTensorMutableData, input, &run.data[i]));
    }
}

std::unique_ptr<Kernel::Run> Kernel::borrow(const Context* context) {
    const std::lock_guard lock(mutex_);
    // Packing needs a plan, so it waits for the shapes of the first run.
    if (needs_packing_) {
        read_inputs(context, prototype_);
        const std::span tensors(prototype_.tensors);
        prototype_.handle.plan(tensors.first(op_.input_count), tensors.subspan(op_.input_count));
        prototype_.handle.pack(std::span(prototype_.data).first(op_.input_count));
        needs_packing_ = false;
    }
    if (idle_runs_.empty()) return std::make_unique<Run>(prototype_);
    auto run = std::move(idle_runs_.back());
    idle_runs_.pop_back();
    return run;
}

void Kernel::give_back(std::unique_ptr<Run> run) {
    const std::lock_guard lock(mutex_);
    idle_runs_.push_back(std::move(run));
}

void Kernel::run(Context* context) {
    auto borrowed = borrow(context);
    read_inputs(context, *borrowed);
    auto& [handle, tensors, data] = *borrowed;
    const std::span ports(tensors);
    const size_t bytes = handle.plan(ports.first(op_.input_count), ports.subspan(op_.input_count));

    Value* output = nullptr;
    for (int i = 0; i < op_.output_count; ++i) {
        const trtrnn_tensor& tensor = tensors[op_.input_count + i];
        check(api_, api_(KernelContext_GetOutput, context, i, tensor.shape, tensor.rank, &output));
        require(output != nullptr, op_.name, ": output ", op_.outputs[i].name, " must have a name");
        check(api_, api_(GetTensorMutableData, output, &data[op_.input_count + i]));
    }

    Workspace workspace(api_);
    Pool pool{api_, context};
    trtrnn_executor executor{nullptr, Pool::parallel_for, &pool, threads_, nullptr};
    if (device_ == TRTRNN_CUDA)
        check(api_, api_(KernelContext_GetGPUComputeStream, context, &executor.stream));
    handle.run(data, workspace.allocate(context, output, device_, bytes), bytes, executor);
    give_back(std::move(borrowed));
}

}  // namespace trtrnn::ort
