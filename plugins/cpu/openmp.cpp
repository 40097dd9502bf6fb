// This implements trtrnn_executor::parallel_for on OpenMP, and so shares PyTorch's threads. It is a
// separate library so that the core, and therefore serving, needs no OpenMP runtime.
#include <pthread.h>

#include "core/trtrnn.h"

namespace {

// A forked child inherits the pool without its threads, and would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

extern "C" TRTRNN_API int32_t trtrnn_openmp_for(void*, int32_t threads, trtrnn_task task,
                                                void* closure, size_t count) {
    // With a static schedule, a task finds the data that its thread left in the cache in the last
    // call.
#pragma omp parallel for schedule(static) num_threads(threads) if (!forked)
    for (size_t i = 0; i < count; ++i) task(closure, i);
    return 0;
}
