// The exports of libtrtrnn_tensorrt.so. TensorRT looks the first two up by name.
#pragma once

#include <NvInferRuntime.h>

#include "core/trtrnn.h"

extern "C" {

TRTRNN_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count);

TRTRNN_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder);

// The headers that it was compiled against, as a Python module and its version: "tensorrt 10.16".
TRTRNN_API const char* trtrnn_tensorrt_headers();
}
