// One IPluginV3 and one creator for every node of the op table, as the Python plugin has.
#pragma once

#include <NvInferRuntime.h>

#include <atomic>

#include "core/plugin.h"

namespace trtrnn::trt {

// Set by TensorRT when it loads the library itself. Without it, failures go to standard error.
extern std::atomic<nvinfer1::ILoggerFinder*> logger_finder;

// Fields in TensorRT's form. The names and values that they point to are not copied.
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
