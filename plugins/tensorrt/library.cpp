#include "tensorrt/library.h"

#include "tensorrt/plugin.h"

using namespace trtrnn;

nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
    // Registries point to the creators, and may outlive static destructors, so none is ever freed.
    static const auto& creators = *[] {
        auto* made = new std::vector<nvinfer1::IPluginCreatorInterface*>;
        for (int i = 0; const trtrnn_op* op = trtrnn_op_at(i); ++i)
            if (op->is_node == TRTRNN_PLUGIN_NODE) made->push_back(new trt::Creator(*op));
        return made;
    }();
    count = int32_t(creators.size());
    return creators.data();
}

void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { trt::logger_finder = finder; }

const char* trtrnn_tensorrt_headers() {
    static const std::string text = std::string(TRTRNN_TENSORRT_MODULE " ") +
                                    to_text(NV_TENSORRT_MAJOR) + "." + to_text(NV_TENSORRT_MINOR);
    return text.c_str();
}
