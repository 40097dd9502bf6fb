// This header provides, on the host, the part of the CUDA language and runtime that plugins/cuda
// uses.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>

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

struct alignas(8) uint2 {
    uint32_t x, y;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

inline uint32_t max(uint32_t a, uint32_t b) { return a > b ? a : b; }
inline uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }

enum cudaError_t {
    cudaSuccess,
    cudaErrorInsufficientDriver,
    cudaErrorLaunchFailure,
    cudaErrorCooperativeLaunchTooLarge,
    cudaErrorNotSupported
};
enum cudaDeviceAttr {
    cudaDevAttrMultiProcessorCount,
    cudaDevAttrCooperativeLaunch,
    cudaDevAttrMaxSharedMemoryPerMultiprocessor
};
enum cudaLaunchAttributeID { cudaLaunchAttributeIgnore, cudaLaunchAttributeCooperative };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int cooperative;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute* attrs;
    unsigned numAttrs;
};

struct cudaFuncAttributes {
    int ptxVersion;
};

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream);
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

namespace simt {

int blocks_on_a_multiprocessor();
int compiled_target();

// Runs the whole grid before it returns.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);

// Returns the running block's shared memory, which starts out full of NaN.
void* shared_memory(size_t bytes);
// Returns the same, with the size that the launch asked for.
void* dynamic_shared_memory();

constexpr size_t kMostExchangedBytes = 48;

// Waits for the whole warp, and returns what its 32 lanes gave.
const void* exchange_bytes(const void* mine, size_t bytes);

template <class T>
const T* exchange(const T& mine) {
    static_assert(sizeof(T) <= kMostExchangedBytes);
    return static_cast<const T*>(exchange_bytes(&mine, sizeof(T)));
}

// Tells the scheduler that threads that poll may not be waiting in vain.
void note_progress();

}  // namespace simt

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
    *blocks = simt::blocks_on_a_multiprocessor();
    return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
    attributes->ptxVersion = simt::compiled_target();
    return cudaSuccess;
}

// The emulator assumes that the mask names the whole warp.
template <class T>
T __shfl_down_sync(unsigned, T value, unsigned distance) {
    const unsigned lane = threadIdx.x % 32;
    return simt::exchange(value)[lane + distance < 32 ? lane + distance : lane];
}

inline bool __any_sync(unsigned, bool mine) {
    const bool* lanes = simt::exchange(mine);
    return std::count(lanes, lanes + 32, true) > 0;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
    static_assert((sizeof(Parameters) + ...) <= 4096, "too many bytes of kernel parameters");
    return simt::launch(*config, reinterpret_cast<const void*>(kernel),
                        [&] { kernel(arguments...); });
}
