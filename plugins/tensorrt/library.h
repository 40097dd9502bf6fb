// The exports of libtrtrnn_tensorrt.so. TensorRT looks the first two up by name.
#pragma once

#include <NvInferRuntime.h>

#include "core/trtrnn.h"

extern "C" {

TRTRNN_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count);

TRTRNN_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder);

// Returns which TensorRT the library was compiled against, as the name of its Python module and a
// version, such as "tensorrt 10.16".
TRTRNN_API const char* trtrnn_tensorrt_headers();
}
