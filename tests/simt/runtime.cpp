// This file emulates the device's properties and launch limits, and implements the controls for
// tests.
#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "controls.h"
#include "scheduler.h"

namespace {

// All threads share the settings, since autograd may launch from a thread of its own.
int multiprocessors = 0, occupancy = 0, target = 0, shared_bytes = 0;
// A cooperative launch gets only this many multiprocessors.
int granted = 0;
unsigned seed = 0;
thread_local int current_device = 0;
thread_local size_t dynamic_shared_bytes = 0;
thread_local std::string last_error, launches;

std::string look_up_name(const void* kernel) {
    Dl_info info;
    if (!dladdr(kernel, &info) || !info.dli_sname) return "?";
    char* readable = abi::__cxa_demangle(info.dli_sname, nullptr, nullptr, nullptr);
    std::string name = readable ? readable : info.dli_sname;
    std::free(readable);
    return name;
}

const std::string& name_of(const void* kernel) {
    static thread_local std::map<const void*, std::string> known;
    std::string& name = known[kernel];
    if (name.empty()) name = look_up_name(kernel);
    return name;
}

bool within(dim3 size, dim3 limit) {
    return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

}  // namespace

cudaError_t simt::launch(const cudaLaunchConfig_t& config, const void* kernel,
                         const std::function<void()>& thread) {
    const dim3 block = config.blockDim;
    const dim3 grid = config.gridDim;
    const bool together = config.numAttrs > 0 &&
                          config.attrs->id == cudaLaunchAttributeCooperative &&
                          config.attrs->val.cooperative;
    if (together && grid.x * grid.y * grid.z > unsigned(granted * occupancy))
        return cudaErrorCooperativeLaunchTooLarge;
    launches += std::to_string(current_device) + " " + std::to_string(uintptr_t(config.stream)) +
                " " + name_of(kernel) + "\n";
    const bool allowed = within(grid, {INT32_MAX, 65535, 65535}) &&
                         within(block, {1024, 1024, 64}) && block.x * block.y * block.z <= 1024 &&
                         config.dynamicSmemBytes <= size_t(std::min(shared_bytes, 48 << 10));
    dynamic_shared_bytes = config.dynamicSmemBytes;
    last_error =
        allowed ? run_grid(grid, block, together, seed++, thread) : "invalid launch configuration";
    return last_error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

void* simt::dynamic_shared_memory() { return shared_memory(dynamic_shared_bytes); }

int simt::blocks_on_a_multiprocessor() { return occupancy; }

int simt::compiled_target() { return target; }

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetDevice(int* device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    const int values[] = {multiprocessors, true, shared_bytes};
    *value = values[attribute];
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
    std::memset(to, byte, bytes);
    return cudaSuccess;
}

void simt_reset(int multiprocessor_count, int blocks_on_each, int granted_count, int compiled_for,
                unsigned first_seed) {
    granted = granted_count;
    occupancy = blocks_on_each;
    target = compiled_for;
    multiprocessors = multiprocessor_count;
    shared_bytes = 228 << 10;
    seed = first_seed;
    launches.clear();
}

void simt_set_shared_memory(int bytes) { shared_bytes = bytes; }

int simt_set_device(int device) { return std::exchange(current_device, device); }

const char* simt_launches() { return launches.c_str(); }
