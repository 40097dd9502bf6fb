// The part of the CUDA language and runtime that plugins/cuda uses, on the host.
#pragma once

#include <cstddef>
#include <functional>
#include <tuple>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define CUDART_VERSION 13000

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_) {}
};

extern thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(int line = __builtin_LINE());

enum cudaError_t { cudaSuccess, cudaErrorInsufficientDriver, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

namespace simt {

// Runs the whole grid before it returns.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);

// The running block's shared memory, poisoned when the block starts.
void* shared_memory(size_t bytes);

}  // namespace simt

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
    static_assert((sizeof(Parameters) + ...) <= 4096, "too many bytes of kernel parameters");
    return simt::launch(*config, reinterpret_cast<const void*>(kernel),
                        [&] { kernel(arguments...); });
}
