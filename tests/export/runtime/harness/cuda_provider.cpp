// Makes a CPU session of the real ONNX Runtime run the adapter's CUDA kernels, on the emulated
// core. This library sits between ONNX Runtime and the adapter, and imitates the CUDA provider in
// the things that matter: its name, registering ops, the stream, and scratch buffers.
#include <algorithm>
#include <string_view>

#include "onnxruntime/api.h"

using namespace trtrnn::ort;

// The build gives the adapter's own entry point this name.
extern "C" Status* RegisterAdapter(SessionOptions*, const ApiBase*);

extern "C" {
int scratch_buffers_taken, scratch_buffers_held;
}

namespace {

const Api* real;
char cuda_provider[] = "CUDAExecutionProvider";
void* table[415];
const Api* const patched = reinterpret_cast<const Api*>(table);

template <int kSlot, class Signature>
void replace(Function<kSlot, Signature>, std::type_identity_t<Signature>* function) {
    table[kSlot] = reinterpret_cast<void*>(function);
}

Status* add_op(Domain* domain, const CustomOp* given) {
    // An op with no CUDA kernel would take its nodes to the CPU, here as on a GPU.
    if (std::string_view(given->GetName(given)).ends_with("Layer"))
        return (*real)(CustomOpDomain_Add, domain, given);
    if (given->GetExecutionProviderType(given) != std::string_view(cuda_provider)) return nullptr;
    static const auto create = given->CreateKernelV2;
    auto* op = const_cast<CustomOp*>(given);
    op->GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
    op->CreateKernelV2 = [](const CustomOp* self, const Api*, const KernelInfo* info, void** made) {
        return create(self, patched, info, made);
    };
    return (*real)(CustomOpDomain_Add, domain, op);
}

Status* list_providers(char*** names, int* count) {
    static char* providers[] = {cuda_provider};
    *names = providers, *count = 1;
    return nullptr;
}

Status* get_stream(const Context*, void** stream) {
    *stream = reinterpret_cast<void*>(STREAM);
    return nullptr;
}

Status* get_scratch(const Context* context, const MemoryInfo* memory, size_t bytes, void** data) {
    Allocator* allocator = nullptr;
    if (Status* status = (*real)(KernelContext_GetAllocator, context, memory, &allocator))
        return status;
    Status* status = (*real)(AllocatorAlloc, allocator, bytes, data);
    (*real)(ReleaseAllocator, allocator);
    if (!status) std::fill_n(static_cast<char*>(*data), bytes, -1);
    ++scratch_buffers_taken, ++scratch_buffers_held;
    return status;
}

Status* free_memory(Allocator* allocator, void* data) {
    --scratch_buffers_held;
    return (*real)(AllocatorFree, allocator, data);
}

}  // namespace

#undef RegisterCustomOps
extern "C" Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
    real = base->GetApi(kCudaApiVersion);
    std::copy_n(reinterpret_cast<void* const*>(real), std::size(table), table);
    replace(CustomOpDomain_Add, add_op);
    replace(GetAvailableProviders, list_providers);
    replace(ReleaseAvailableProviders, [](char**, int) -> Status* { return nullptr; });
    replace(KernelContext_GetGPUComputeStream, get_stream);
    replace(KernelContext_GetScratchBuffer, get_scratch);
    replace(AllocatorFree, free_memory);
    static const ApiBase between{[](uint32_t) { return patched; }, base->GetVersionString};
    return RegisterAdapter(options, &between);
}
