// This implements trtrnn_executor::parallel_for on OpenMP, and so shares PyTorch's threads. It is a
// separate library so that the core, and therefore serving, needs no OpenMP runtime.
//
// It looks the runtime up when it is loaded. If it linked to one, auditwheel would put a copy in
// the wheel, whose threads could compete with PyTorch's.
#include <dlfcn.h>
#include <pthread.h>

#include <cstdio>

#include "core/types.h"

namespace {

// These are the calls that GCC makes for a parallel loop. LLVM's and Intel's runtimes have them
// too.
struct Runtime {
    void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
    int (*thread_count)();
    int (*thread_index)();

    bool find_in(void* library) {
        parallel = reinterpret_cast<decltype(parallel)>(dlsym(library, "GOMP_parallel"));
        thread_count = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_threads"));
        thread_index = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_thread_num"));
        return parallel && thread_count && thread_index;
    }
} runtime;

bool has_threads = false;

__attribute__((constructor)) void find_runtime() {
    // PyTorch's wheels make their runtime's symbols global, whatever they call its file.
    has_threads = runtime.find_in(RTLD_DEFAULT);
    if (!has_threads)
        if (void* library = dlopen("libgomp.so.1", RTLD_NOW))
            has_threads = runtime.find_in(library);
    if (!has_threads)
        std::fputs("trtrnn: the CPU kernels run on one thread, since there is no libgomp.so.1\n",
                   stderr);
    // A forked child inherits the pool without its threads, and would wait for them for ever.
    pthread_atfork(nullptr, nullptr, [] { has_threads = false; });
}

struct Loop {
    trtrnn_task task;
    void* closure;
    int64_t count;

    // The shares are fixed, so a task finds the data that its thread left in the cache in the last
    // call.
    void run_share(int index, int threads) const {
        const int64_t end = trtrnn::share(count, threads, index + 1);
        for (int64_t i = trtrnn::share(count, threads, index); i < end; ++i) task(closure, i);
    }
};

void run_own_share(void* loop) {
    static_cast<const Loop*>(loop)->run_share(runtime.thread_index(), runtime.thread_count());
}

}  // namespace

extern "C" TRTRNN_API int32_t trtrnn_openmp_for(void*, int32_t threads, trtrnn_task task,
                                                void* closure, size_t count) {
    Loop loop{task, closure, int64_t(count)};
    has_threads ? runtime.parallel(run_own_share, &loop, threads, 0) : loop.run_share(0, 1);
    return 0;
}
