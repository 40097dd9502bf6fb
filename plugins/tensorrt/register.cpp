// Loading this library registers the plugins, for hosts such as Triton that only call dlopen.
// The plugin library cannot do that itself: IPluginRegistry::loadLibrary refuses a library whose
// creators are registered already.
#include <dlfcn.h>

#include <cstdio>
#include <span>

#include "core/host.h"
#include "tensorrt/library.h"

namespace trtrnn {
namespace {

__attribute__((constructor)) void register_creators() {
    // TensorRT is opened by name, because the host may have loaded it with RTLD_LOCAL.
    const std::string name = TRTRNN_TENSORRT_LIBRARY "." + to_text(NV_TENSORRT_MAJOR);
    void* library = dlopen(name.c_str(), RTLD_LAZY);
    void* function = library ? dlsym(library, "getPluginRegistry") : nullptr;
    if (!function) {
        std::fprintf(stderr, "trtrnn: the plugins were compiled for %s: %s\n",
                     trtrnn_tensorrt_headers(), dlerror());
        return;
    }
    auto* registry = reinterpret_cast<decltype(&getPluginRegistry)>(function)();
    int32_t count = 0;
    const auto* creators = getCreators(count);
    for (auto* creator : std::span(creators, count)) registry->registerCreator(*creator, kDomain);
}

}  // namespace
}  // namespace trtrnn
