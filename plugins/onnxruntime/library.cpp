// The entry point of the custom-op library. It registers the nodes of the op table, once for each
// element type and execution provider.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>

#include "onnxruntime/kernel.h"

namespace trtrnn::ort {
namespace {

// This entry of a session's options says where the session runs: "cpu" or "cuda". The environment
// variable says it for a host that cannot set entries, such as Triton.
constexpr char kDeviceKey[] = "trtrnn.device", kDeviceVariable[] = "TRTRNN_DEVICE";
constexpr char kCudaProvider[] = "CUDAExecutionProvider";

// Release 1.N has version N of the API. Asking for a later version would print an error.
uint32_t api_version(const ApiBase& base) {
    unsigned major = 1, minor = kApiVersion;
    std::sscanf(base.GetVersionString(), "%u.%u", &major, &minor);
    return major == 1 ? minor : kShapeReferenceApiVersion;
}

struct TypedOp : CustomOp {
    const trtrnn_op& op;
    uint32_t runtime_version;
    int32_t dtype, weight_type, device;

    static const TypedOp& of(const CustomOp* self) { return *static_cast<const TypedOp*>(self); }

    int32_t type_of(const trtrnn_port& port) const {
        return port.role == TRTRNN_ROLE_WEIGHT ? weight_type : trtrnn_role_dtype(port.role, dtype);
    }

    TypedOp(const trtrnn_op& entry, uint32_t runtime, int32_t type, int32_t weights, int32_t where)
        : CustomOp{},
          op(entry),
          runtime_version(runtime),
          dtype(type),
          weight_type(weights),
          device(where) {
        GetName = [](const CustomOp* self) { return of(self).op.name; };
        GetExecutionProviderType = [](const CustomOp* self) {
            return of(self).device == TRTRNN_CUDA ? kCudaProvider : "CPUExecutionProvider";
        };
        GetInputTypeCount = [](const CustomOp* self) { return size_t(of(self).op.input_count); };
        GetOutputTypeCount = [](const CustomOp* self) { return size_t(of(self).op.output_count); };
        GetInputType = [](const CustomOp* self, size_t i) {
            return of(self).type_of(of(self).op.inputs[i]);
        };
        GetOutputType = [](const CustomOp* self, size_t i) {
            return of(self).type_of(of(self).op.outputs[i]);
        };
        // 0 means "required" for the first two, and "the provider's memory" for the third.
        GetInputCharacteristic = GetOutputCharacteristic =
            GetInputMemoryType = [](const CustomOp*, size_t) { return 0; };
        GetStartVersion = GetEndVersion = [](const CustomOp*) { return kDomainVersion; };
        CreateKernelV2 = [](const CustomOp* self, const Api* api, const KernelInfo* info,
                            void** made) {
            return guarded(*api, [&] {
                require(
                    of(self).device == TRTRNN_CPU || of(self).runtime_version >= kCudaApiVersion,
                    "trtrnn's CUDA kernels need ONNX Runtime 1.18 or later");
                *made =
                    new Kernel(*api, of(self).runtime_version, of(self).op, of(self).device, info);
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
Domain* make_domain(const Api& api, const ApiBase& base, bool with_layers) {
    auto& ops = *new std::deque<TypedOp>;
    Domain* domain = nullptr;
    check(api, api(CreateCustomOpDomain, kDomain, &domain));
    for (int i = 0; const trtrnn_op* op = trtrnn_op_at(i); ++i) {
        const auto add = [&](int32_t dtype, int32_t weight_type, int32_t device) {
            check(api, api(CustomOpDomain_Add, domain,
                           &ops.emplace_back(*op, api_version(base), dtype, weight_type, device)));
        };
        if (op->is_node == TRTRNN_LAYER_NODE && with_layers)
            for (const int32_t weight_type : {TRTRNN_FLOAT32, TRTRNN_FLOAT16, TRTRNN_INT8})
                add(TRTRNN_FLOAT32, weight_type, TRTRNN_CPU);
        if (op->is_node != TRTRNN_PLUGIN_NODE) continue;
        // CUDA is registered even if the core lacks it, so that a GPU session fails with the reason
        // and does not quietly run these nodes on the CPU.
        for (const int32_t device : {TRTRNN_CPU, TRTRNN_CUDA})
            for (const int32_t dtype :
                 {TRTRNN_FLOAT32, TRTRNN_FLOAT16, TRTRNN_BFLOAT16, TRTRNN_FLOAT64})
                add(dtype, dtype, device);
    }
    return domain;
}

// Returns the device that the session's options or the environment name, or an empty string.
std::string named_device(const Api& api, const SessionOptions* options) {
    int has_entry = 0;
    check(api, api(HasSessionConfigEntry, options, kDeviceKey, &has_entry));
    if (!has_entry) {
        const char* const device = std::getenv(kDeviceVariable);
        return device ? device : "";
    }
    size_t size = 0;
    check(api, api(GetSessionConfigEntry, options, kDeviceKey, nullptr, &size));
    std::string device(size - 1, 0);
    check(api, api(GetSessionConfigEntry, options, kDeviceKey, device.data(), &size));
    return device;
}

// Returns whether the session may run on a GPU. Its options do not show its providers, so unless
// the device is named, any session may if this build of ONNX Runtime has the CUDA provider.
bool may_use_a_gpu(const Api& api, const SessionOptions* options) {
    if (const std::string device = named_device(api, options); !device.empty()) {
        require(device == "cpu" || device == "cuda", "the session's entry ", kDeviceKey, " or ",
                kDeviceVariable, " must be cpu or cuda, got '", device, "'");
        return device == "cuda";
    }
    char** providers = nullptr;
    int count = 0;
    check(api, api(GetAvailableProviders, &providers, &count));
    const bool has_cuda = std::count(providers, providers + count, std::string_view(kCudaProvider));
    check(api, api(ReleaseAvailableProviders, providers, count));
    return has_cuda;
}

}  // namespace

extern "C" TRTRNN_API Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
    const Api* api = base->GetApi(kApiVersion);
    if (!api)
        return (*base->GetApi(1))(CreateStatus, kFail, "trtrnn needs ONNX Runtime 1.17 or later");
    return guarded(*api, [&] {
        // A layer has a kernel only on the CPU, to which a GPU session would hand it. So there it
        // is left to its function, which is a matrix product and a node that has a CUDA kernel.
        static Domain* const domains[] = {make_domain(*api, *base, true),
                                          make_domain(*api, *base, false)};
        check(*api, (*api)(AddCustomOpDomain, options, domains[may_use_a_gpu(*api, options)]));
    });
}

}  // namespace trtrnn::ort
