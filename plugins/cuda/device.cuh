// These functions call the CUDA runtime from the host, on the calling thread's current device.
#pragma once

#include "core/error.h"
#include "core/plan.h"
#include "cuda/hardware.cuh"

namespace trtrnn::cuda {

// Up to this many elements, an offset fits in 32 bits with room to run a tile past the end.
constexpr int64_t kMost32BitElements = INT32_MAX;

inline void check(cudaError_t status) {
    if (status == cudaErrorInsufficientDriver)
        fail(TRTRNN_FAILED, "the NVIDIA driver is missing, or too old for CUDA ",
             CUDART_VERSION / 1000, " (CUDA 13 needs driver 580). Update it, or reinstall trtrnn ",
             "with CUDACXX naming the nvcc of an older toolkit.");
    if (status != cudaSuccess) fail(TRTRNN_FAILED, "CUDA error: ", cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
    int device = 0, value = 0;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// Returns the compute capability that the kernel was compiled for, such as 75.
template <class Kernel>
int compiled_for(Kernel kernel) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    return attributes.ptxVersion;
}

inline cudaStream_t stream_of(const Call& call) {
    return static_cast<cudaStream_t>(call.executor.stream);
}

struct Grid {
    int64_t x, y = 1, z = 1;
};

inline cudaLaunchConfig_t configuration(Grid grid, int threads, const Call& call) {
    require(grid.x <= INT32_MAX, "the tensors are too large for one CUDA launch");
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(grid.x), unsigned(grid.y), unsigned(grid.z));
    config.blockDim = dim3(threads);
    config.stream = stream_of(call);
    return config;
}

// Launches a kernel on the call's stream. An empty grid launches nothing.
template <class... Parameters, class... Arguments>
void enqueue(void (*kernel)(Parameters...), Grid grid, int threads, const Call& call,
             const Arguments&... arguments) {
    if (grid.x == 0 || grid.y == 0) return;
    const cudaLaunchConfig_t config = configuration(grid, threads, call);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Returns how many blocks of this kernel are certain to run at once.
template <class Kernel>
int64_t cooperative_capacity(Kernel kernel, int threads) {
    if (!device_attribute(cudaDevAttrCooperativeLaunch)) return 0;
    int each = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, 0));
    return int64_t(each) * multiprocessors();
}

// Launches a kernel whose blocks all run at once. Returns false if the launch is refused, as it is
// when the process may use only part of the device.
template <class... Parameters, class... Arguments>
bool enqueue_cooperative(void (*kernel)(Parameters...), Grid grid, int threads, const Call& call,
                         const Arguments&... arguments) {
    cudaLaunchAttribute cooperative = {};
    cooperative.id = cudaLaunchAttributeCooperative;
    cooperative.val.cooperative = 1;
    cudaLaunchConfig_t config = configuration(grid, threads, call);
    config.attrs = &cooperative;
    config.numAttrs = 1;
    const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
    if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorNotSupported)
        return false;
    check(status);
    return true;
}

}  // namespace trtrnn::cuda
