// Host-side calls of the CUDA runtime, on the calling thread's current device.
#pragma once

#include "core/error.h"
#include "core/plan.h"
#include "cuda/hardware.cuh"

namespace trtrnn::cuda {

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

struct Grid {
    int64_t x, y = 1;
};

// An empty grid launches nothing.
template <class... Parameters, class... Arguments>
void enqueue(void (*kernel)(Parameters...), Grid grid, int threads, const Call& call,
             const Arguments&... arguments) {
    if (grid.x == 0 || grid.y == 0) return;
    require(grid.x <= INT32_MAX, "the tensors are too large for one CUDA launch");
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(grid.x), unsigned(grid.y));
    config.blockDim = dim3(threads);
    config.stream = static_cast<cudaStream_t>(call.executor.stream);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace trtrnn::cuda
