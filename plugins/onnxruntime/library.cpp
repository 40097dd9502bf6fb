// The entry point of the custom-op library. It registers every node of the op table, once for each
// element type and execution provider.
#include <deque>

#include "onnxruntime/kernel.h"

namespace trtrnn::ort {
namespace {

struct TypedOp : CustomOp {
    const trtrnn_op& op;
    const ApiBase& base;
    int32_t dtype, device;

    static const TypedOp& of(const CustomOp* self) { return *static_cast<const TypedOp*>(self); }

    TypedOp(const trtrnn_op& entry, const ApiBase& runtime, int32_t type, int32_t where)
        : CustomOp{}, op(entry), base(runtime), dtype(type), device(where) {
        GetName = [](const CustomOp* self) { return of(self).op.name; };
        GetExecutionProviderType = [](const CustomOp* self) {
            return of(self).device == TRTRNN_CUDA ? "CUDAExecutionProvider"
                                                  : "CPUExecutionProvider";
        };
        GetInputTypeCount = [](const CustomOp* self) { return size_t(of(self).op.input_count); };
        GetOutputTypeCount = [](const CustomOp* self) { return size_t(of(self).op.output_count); };
        GetInputType = [](const CustomOp* self, size_t i) {
            return trtrnn_role_dtype(of(self).op.inputs[i].role, of(self).dtype);
        };
        GetOutputType = [](const CustomOp* self, size_t i) {
            return trtrnn_role_dtype(of(self).op.outputs[i].role, of(self).dtype);
        };
        // 0 means "required" for the first two, and "the provider's memory" for the third.
        GetInputCharacteristic = GetOutputCharacteristic =
            GetInputMemoryType = [](const CustomOp*, size_t) { return 0; };
        GetStartVersion = GetEndVersion = [](const CustomOp*) { return kDomainVersion; };
        CreateKernelV2 = [](const CustomOp* self, const Api* api, const KernelInfo* info,
                            void** made) {
            return guarded(*api, [&] {
                require(of(self).device == TRTRNN_CPU || of(self).base.GetApi(kCudaApiVersion),
                        "trtrnn's CUDA kernels need ONNX Runtime 1.18 or later");
                *made = new Kernel(*api, of(self).op, of(self).device, info);
            });
        };
        KernelComputeV2 = [](void* kernel, Context* context) {
            return static_cast<Kernel*>(kernel)->compute(context);
        };
        KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    }
};

// Sessions point into the domain and its ops, and may outlive static destructors, so neither is
// ever freed. The library is linked never to unload.
Domain* make_domain(const Api& api, const ApiBase& base) {
    static auto& ops = *new std::deque<TypedOp>;
    Domain* domain = nullptr;
    check(api, api(CreateCustomOpDomain, kDomain, &domain));
    for (int i = 0; const trtrnn_op* op = trtrnn_op_at(i); ++i) {
        if (!op->is_node) continue;
        // CUDA is registered even if the core lacks it, so that a GPU session fails with the reason
        // and does not quietly run these nodes on the CPU.
        for (const int32_t device : {TRTRNN_CPU, TRTRNN_CUDA})
            for (const int32_t dtype :
                 {TRTRNN_FLOAT32, TRTRNN_FLOAT16, TRTRNN_BFLOAT16, TRTRNN_FLOAT64})
                check(api,
                      api(CustomOpDomain_Add, domain, &ops.emplace_back(*op, base, dtype, device)));
    }
    return domain;
}

}  // namespace

extern "C" TRTRNN_API Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
    const Api* api = base->GetApi(kApiVersion);
    if (!api)
        return (*base->GetApi(1))(CreateStatus, kFail, "trtrnn needs ONNX Runtime 1.17 or later");
    return guarded(*api, [&] {
        static Domain* const domain = make_domain(*api, *base);
        check(*api, (*api)(AddCustomOpDomain, options, domain));
    });
}

}  // namespace trtrnn::ort
