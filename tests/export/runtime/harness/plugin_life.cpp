// Drives the C++ plugin through the calls that TensorRT would make: create from parsed fields,
// clone, serialize, recreate and run. With TensorRT's headers it drives the IPluginV3 itself, and
// without them the Plugin class inside it.
#include <algorithm>
#include <cstring>
#include <memory>
#include <string>

#ifdef WITH_TENSORRT
#include "tensorrt/plugin.h"
#else
#include "core/plugin.h"
#endif

using namespace trtrnn;

namespace {

// Holds copies of serialized fields, as an engine does, so that they outlive the plugin.
struct Stored {
    std::vector<std::unique_ptr<std::string>> bytes;
    std::vector<Field> fields;
    std::string text;

    void add(const char* name, const void* data, int32_t type, int32_t length) {
        const auto* values = static_cast<const int64_t*>(data);
        const auto keep = [&](const void* from, size_t size) {
            auto copy = std::make_unique<std::string>(static_cast<const char*>(from), size);
            return bytes.emplace_back(std::move(copy))->c_str();
        };
        fields.push_back({keep(name, std::strlen(name)), keep(data, 8 * length), type, length});
        text += std::string(name) + " " + std::to_string(type);
        for (int i = 0; i < length; ++i) text += " " + std::to_string(values[i]);
        text += "\n";
    }
};

struct Run {
    const trtrnn_tensor* inputs;
    void* const* data;
};

std::vector<char> poisoned(size_t bytes) { return std::vector<char>(bytes, -1); }

#ifdef WITH_TENSORRT
using namespace nvinfer1;

template <class Capability>
Capability& as(IPluginV3& plugin, PluginCapabilityType type) {
    return *static_cast<Capability*>(plugin.getCapabilityInterface(type));
}

std::string build_and_run(const trtrnn_op& op, std::span<const Field> parsed, const Run& run) {
    trt::Creator creator(op);
    const auto create = [&](std::span<const Field> fields, TensorRTPhase phase) {
        IPluginV3* made = creator.createPlugin("", trt::FieldList(fields).collection(), phase);
        require(made != nullptr, "createPlugin failed");
        return std::unique_ptr<IPluginV3>(made);
    };
    std::vector<PluginTensorDesc> ports;
    std::vector<DynamicPluginTensorDesc> bounds;
    for (const auto& [dtype, rank, shape] : std::span(run.inputs, op.input_count)) {
        Dims dims{rank, {}};
        std::copy_n(shape, rank, dims.d);
        const DataType type = dtype == TRTRNN_FLOAT32   ? DataType::kFLOAT
                              : dtype == TRTRNN_FLOAT16 ? DataType::kHALF
                              : dtype == TRTRNN_INT32   ? DataType::kINT32
                                                        : DataType::kBF16;
        ports.push_back({dims, type, TensorFormat::kLINEAR, 1});
        bounds.push_back({ports.back(), dims, dims, dims});
    }

    std::unique_ptr<IPluginV3> plugin(create(parsed, TensorRTPhase::kBUILD)->clone());
    auto& build = as<IPluginV3OneBuild>(*plugin, PluginCapabilityType::kBUILD);
    const size_t bytes = build.getWorkspaceSize(bounds.data(), op.input_count, nullptr, 0);
    const auto* fields =
        as<IPluginV3OneRuntime>(*plugin, PluginCapabilityType::kRUNTIME).getFieldsToSerialize();
    Stored stored;
    for (const auto& field : std::span(fields->fields, fields->nbFields))
        stored.add(field.name, field.data, int32_t(field.type), field.length);

    plugin = create(stored.fields, TensorRTPhase::kRUNTIME);
    plugin.reset(
        as<IPluginV3OneRuntime>(*plugin, PluginCapabilityType::kRUNTIME).attachToContext(nullptr));
    auto& runtime = as<IPluginV3OneRuntime>(*plugin, PluginCapabilityType::kRUNTIME);
    require(runtime.onShapeChange(ports.data(), op.input_count, nullptr, 0) == 0 &&
                runtime.enqueue(ports.data(), nullptr, run.data, run.data + op.input_count,
                                poisoned(bytes).data(), cudaStream_t(STREAM)) == 0,
            "the plugin failed");
    return stored.text;
}
#else
std::string build_and_run(const trtrnn_op& op, std::span<const Field> parsed, const Run& run) {
    const std::span inputs(run.inputs, op.input_count);
    auto built = std::make_unique<Plugin>(op, parsed);
    built = std::make_unique<Plugin>(*built);
    const size_t bytes = built->workspace_bound(inputs);
    Stored stored;
    for (const auto& [name, data, type, length] : built->fields())
        stored.add(name, data, type, length);
    built.reset();
    Plugin(op, stored.fields)
        .enqueue(inputs, run.data, run.data + op.input_count, poisoned(bytes).data(),
                 reinterpret_cast<void*>(STREAM));
    return stored.text;
}
#endif

}  // namespace

// Returns the serialized fields, one on each line, or "error: " and what went wrong.
extern "C" const char* plugin_life(const trtrnn_op* op, const trtrnn_attribute_view* attributes,
                                   int32_t attribute_count, const trtrnn_tensor* inputs,
                                   void* const* data) {
    // The fields go in reversed and as int32, because the parser keeps neither the op table's order
    // nor its type.
    std::vector<std::vector<int32_t>> values;
    std::vector<Field> parsed;
    for (int i = attribute_count; i--;) {
        const auto& [count, given] = attributes[i];
        const int32_t* narrow = values.emplace_back(given, given + count).data();
        parsed.push_back({op->attributes[i].name, narrow, kInt32Field, count});
    }
    static std::string result;
    try {
        result = build_and_run(*op, parsed, {inputs, data});
    } catch (const std::exception& error) {
        result = std::string("error: ") + error.what();
    }
    return result.c_str();
}
