// This file runs tasks on the host's threads.
#pragma once

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>

#include "core/error.h"
#include "cpu/vec.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// This flushes denormal numbers to zero within a scope. Decaying states and gradients pass through
// them, and x86 can be a hundred times slower there. The thread belongs to the host, so its mode is
// restored afterwards.
class FlushDenormals {
#ifdef __SSE__
public:
    FlushDenormals() { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
    ~FlushDenormals() { _mm_setcsr(saved_); }

private:
    static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
    const unsigned saved_ = _mm_getcsr();
#elif defined(__aarch64__)
public:
    FlushDenormals() { set_mode(saved_ | kFlushToZero); }
    ~FlushDenormals() { set_mode(saved_); }

private:
    static uint64_t mode() {
        uint64_t bits;
        asm volatile("mrs %0, fpcr" : "=r"(bits));
        return bits;
    }
    static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }

    // This covers both operands and results, but not conversions of float16's own denormals.
    static constexpr uint64_t kFlushToZero = 1 << 24;
    const uint64_t saved_ = mode();
#endif
};

// Returns how many threads `work` keeps busy, if it takes `grain` of it to repay waking one.
inline int64_t useful_threads(const trtrnn_executor& executor, int64_t work, int64_t grain) {
    const int64_t available = executor.parallel_for ? std::max(executor.threads, 1) : 1;
    return std::clamp<int64_t>(work / grain, 1, available);
}

// Calls task(i) for each i < count.
template <class Task>
void parallel_for(const trtrnn_executor& executor, int64_t threads, int64_t count, Task task) {
    const trtrnn_task run = [](void* closure, size_t index) {
        [[maybe_unused]] const FlushDenormals scope;
        (*static_cast<Task*>(closure))(int64_t(index));
    };
    if (threads == 1 || count <= 1) {
        for (int64_t i = 0; i < count; ++i) run(&task, i);
    } else if (executor.parallel_for(executor.pool, executor.threads, run, &task, count) != 0) {
        fail(TRTRNN_FAILED, "the host's thread pool refused the work");
    }
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
