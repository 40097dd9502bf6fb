// The C++ TensorRT plugin. One IPluginV3 class and one creator class serve every node of the op
// table. It serializes the same fields as the Python plugin.
#pragma once

#include <NvInferRuntime.h>

#include <atomic>

#include "core/plugin.h"

namespace trtrnn::trt {

// TensorRT sets this when it loads the library itself. While it is null, failures are written to
// standard error.
extern std::atomic<nvinfer1::ILoggerFinder*> logger_finder;

// Holds fields as a PluginFieldCollection. Their names and values are not copied.
class FieldList {
public:
    explicit FieldList(std::span<const Field> fields);
    FieldList(const FieldList&) = delete;

    const nvinfer1::PluginFieldCollection* collection() const { return &collection_; }

private:
    std::vector<nvinfer1::PluginField> fields_;
    nvinfer1::PluginFieldCollection collection_;
};

class Creator final : public nvinfer1::IPluginCreatorV3One {
public:
    explicit Creator(const trtrnn_op& op);

    nvinfer1::IPluginV3* createPlugin(const char* name,
                                      const nvinfer1::PluginFieldCollection* fields,
                                      nvinfer1::TensorRTPhase phase) noexcept override;
    const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override;
    const char* getPluginName() const noexcept override;
    const char* getPluginVersion() const noexcept override;
    const char* getPluginNamespace() const noexcept override;

private:
    const trtrnn_op& op_;
    FieldList names_;
};

}  // namespace trtrnn::trt
