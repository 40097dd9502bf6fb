// The part of ONNX Runtime's C interface that the adapter uses, at API version 17. No wheel ships
// the real header. Its function table only ever grows, so each function is identified by
// its index in that table, called its slot.
#pragma once

#include <cstddef>
#include <cstdint>

namespace trtrnn::ort {

constexpr uint32_t kApiVersion = 17, kCudaApiVersion = 18, kShapeReferenceApiVersion = 24;
constexpr int kFail = 1, kInvalidArgument = 2;

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct Context;
struct Value;
struct TypeAndShape;
struct MemoryInfo;
struct Allocator;
struct CustomOp;

template <int kSlot, class Signature>
struct Function {};

struct Api {
    // Calls one of the functions that are declared below, as in api(ReleaseStatus, status).
    template <int kSlot, class Result, class... Parameters, class... Arguments>
    Result operator()(Function<kSlot, Result(Parameters...)>, Arguments... arguments) const {
        const auto* table = reinterpret_cast<Result (*const*)(Parameters...)>(this);
        return table[kSlot](arguments...);
    }
};

struct ApiBase {
    const Api* (*GetApi)(uint32_t version);
    const char* (*GetVersionString)();
};

constexpr Function<0, Status*(int, const char*)> CreateStatus;
constexpr Function<2, const char*(const Status*)> GetErrorMessage;
constexpr Function<26, Status*(const char*, Domain**)> CreateCustomOpDomain;
constexpr Function<27, Status*(Domain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Function<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
constexpr Function<51, Status*(const Value*, void**)> GetTensorMutableData;
constexpr Function<60, Status*(const TypeAndShape*, int32_t*)> GetTensorElementType;
constexpr Function<61, Status*(const TypeAndShape*, size_t*)> GetDimensionsCount;
constexpr Function<62, Status*(const TypeAndShape*, int64_t*, size_t)> GetDimensions;
constexpr Function<65, Status*(const Value*, TypeAndShape**)> GetTensorTypeAndShape;
constexpr Function<75, Status*(Allocator*, size_t, void**)> AllocatorAlloc;
constexpr Function<76, Status*(Allocator*, void*)> AllocatorFree;
constexpr Function<86, Status*(const KernelInfo*, const char*, int64_t*)>
    KernelInfoGetAttribute_int64;
constexpr Function<90, Status*(const Context*, size_t, const Value**)> KernelContext_GetInput;
constexpr Function<91, Status*(Context*, size_t, const int64_t*, size_t, Value**)>
    KernelContext_GetOutput;
constexpr Function<93, void(Status*)> ReleaseStatus;
constexpr Function<99, void(TypeAndShape*)> ReleaseTensorTypeAndShapeInfo;
constexpr Function<125, Status*(char***, int*)> GetAvailableProviders;
constexpr Function<126, Status*(char**, int)> ReleaseAvailableProviders;
constexpr Function<132, void(Allocator*)> ReleaseAllocator;
constexpr Function<163, Status*(const KernelInfo*, const char*, int64_t*, size_t*)>
    KernelInfoGetAttributeArray_int64;
constexpr Function<193, Status*(const Context*, void**)> KernelContext_GetGPUComputeStream;
constexpr Function<194, Status*(const Value*, const MemoryInfo**)> GetTensorMemoryInfo;
constexpr Function<237, Status*(const SessionOptions*, const char*, int*)> HasSessionConfigEntry;
constexpr Function<238, Status*(const SessionOptions*, const char*, char*, size_t*)>
    GetSessionConfigEntry;
constexpr Function<249, Status*(const KernelInfo*, size_t, int*, const Value**)>
    KernelInfoGetConstantInput_tensor;
constexpr Function<253, Status*(const Context*, const MemoryInfo*, Allocator**)>
    KernelContext_GetAllocator;
constexpr Function<274, Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor;
// This function exists only from kCudaApiVersion on.
constexpr Function<277, Status*(const Context*, const MemoryInfo*, size_t, void**)>
    KernelContext_GetScratchBuffer;
// This one exists only from kShapeReferenceApiVersion on.
constexpr Function<414, Status*(const Value*, int32_t*, const int64_t**, size_t*)>
    GetTensorElementTypeAndShapeDataReference;

// Mirrors OrtCustomOp. The members that stay null are for features that the adapter does not use.
struct CustomOp {
    uint32_t version = kApiVersion;
    void* CreateKernel = nullptr;
    const char* (*GetName)(const CustomOp*);
    const char* (*GetExecutionProviderType)(const CustomOp*);
    int32_t (*GetInputType)(const CustomOp*, size_t);
    size_t (*GetInputTypeCount)(const CustomOp*);
    int32_t (*GetOutputType)(const CustomOp*, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp*);
    void* KernelCompute = nullptr;
    void (*KernelDestroy)(void*);
    int32_t (*GetInputCharacteristic)(const CustomOp*, size_t);
    int32_t (*GetOutputCharacteristic)(const CustomOp*, size_t);
    int32_t (*GetInputMemoryType)(const CustomOp*, size_t);
    void* variadic[4] = {};
    Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void**);
    Status* (*KernelComputeV2)(void*, Context*);
    void* InferOutputShapeFn = nullptr;
    int (*GetStartVersion)(const CustomOp*);
    int (*GetEndVersion)(const CustomOp*);
};

}  // namespace trtrnn::ort
