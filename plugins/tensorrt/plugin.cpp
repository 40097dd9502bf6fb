#include "tensorrt/plugin.h"

#include <algorithm>
#include <cstdio>

namespace trtrnn::trt {

using namespace nvinfer1;

std::atomic<ILoggerFinder*> logger_finder;

namespace {

static_assert(kInt32Field == int32_t(PluginFieldType::kINT32));
static_assert(kInt64Field == int32_t(PluginFieldType::kINT64));
static_assert(Dims::MAX_DIMS == TRTRNN_MAX_RANK);

constexpr char kVersion[] = {'0' + kDomainVersion, '\0'};

constexpr std::pair<DataType, int32_t> kTypes[] = {{DataType::kFLOAT, TRTRNN_FLOAT32},
                                                   {DataType::kHALF, TRTRNN_FLOAT16},
                                                   {DataType::kBF16, TRTRNN_BFLOAT16},
                                                   {DataType::kINT32, TRTRNN_INT32}};

// Stands for any type that the core lacks. TRTRNN_ABSENT would not do, because the core accepts it
// for an optional input.
constexpr int32_t kForeignType = -1;

int32_t core_type(DataType type) {
    const auto found = std::ranges::find(kTypes, type, &std::pair<DataType, int32_t>::first);
    return found == std::end(kTypes) ? kForeignType : found->second;
}

trtrnn_tensor tensor(DataType type, const Dims& dims) {
    trtrnn_tensor made{core_type(type), dims.nbDims, {}};
    std::copy_n(dims.d, std::clamp(dims.nbDims, 0, TRTRNN_MAX_RANK), made.shape);
    return made;
}

// Describes the inputs at one of their profile's shapes: `min`, `opt` or `max`.
std::vector<trtrnn_tensor> tensors(const DynamicPluginTensorDesc* ports, int32_t count,
                                   Dims DynamicPluginTensorDesc::* bound) {
    std::vector<trtrnn_tensor> made;
    for (const auto& port : std::span(ports, count))
        made.push_back(tensor(port.desc.type, port.*bound));
    return made;
}

// Runs `work`, and logs what it throws. Returns TensorRT's status, which is 0 for success.
template <class Work>
int32_t guarded(Work&& work) noexcept {
    try {
        work();
        return 0;
    } catch (const std::exception& error) {
        ILoggerFinder* finder = logger_finder;
        if (ILogger* logger = finder ? finder->findLogger() : nullptr) {
            logger->log(ILogger::Severity::kERROR, error.what());
        } else {
            std::fprintf(stderr, "trtrnn: %s\n", error.what());
        }
        return 1;
    }
}

// Adapts a Plugin to TensorRT's interfaces.
class Layer final : public IPluginV3,
                    public IPluginV3OneCore,
                    public IPluginV3OneBuild,
                    public IPluginV3OneRuntime {
public:
    explicit Layer(Plugin plugin) : plugin_(std::move(plugin)), stored_(plugin_.fields()) {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        switch (type) {
            case PluginCapabilityType::kCORE: return static_cast<IPluginV3OneCore*>(this);
            case PluginCapabilityType::kBUILD: return static_cast<IPluginV3OneBuild*>(this);
            case PluginCapabilityType::kRUNTIME: return static_cast<IPluginV3OneRuntime*>(this);
        }
        return nullptr;
    }

    IPluginV3* clone() noexcept override {
        Layer* copy = nullptr;
        guarded([&] { copy = new Layer(plugin_); });
        return copy;
    }

    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

    const char* getPluginName() const noexcept override { return plugin_.op().name; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kDomain; }
    int32_t getNbOutputs() const noexcept override { return plugin_.op().output_count; }

    const PluginFieldCollection* getFieldsToSerialize() noexcept override {
        return stored_.collection();
    }

    int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                               int32_t input_count) const noexcept override {
        return guarded([&] {
            check_counts(input_count, output_count);
            for (int i = 0; i < output_count; ++i) {
                const int32_t type = plugin_.port_type(input_count + i, core_type(inputs[0]));
                require(type != TRTRNN_ABSENT, plugin_.op().name, ": ", plugin_.op().inputs[0].name,
                        " must be float32, float16 or bfloat16, got TensorRT's type ",
                        int32_t(inputs[0]));
                for (const auto& [theirs, ours] : kTypes)
                    if (ours == type) outputs[i] = theirs;
            }
        });
    }

    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* ports, int32_t,
                                   int32_t) noexcept override {
        const PluginTensorDesc& port = ports[position].desc;
        return port.format == TensorFormat::kLINEAR &&
               core_type(port.type) == plugin_.port_type(position, core_type(ports[0].desc.type));
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                            DimsExprs* outputs, int32_t output_count,
                            IExprBuilder& builder) noexcept override {
        return guarded([&] {
            check_counts(input_count, output_count);
            for (int i = 0; i < output_count; ++i) {
                const trtrnn_rule& rule = plugin_.output_rule(i);
                outputs[i].nbDims = rule.rank;
                for (int a = 0; a < rule.rank; ++a)
                    outputs[i].d[a] = size(rule.axes[a], inputs, builder);
            }
        });
    }

    int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                            const DynamicPluginTensorDesc*, int32_t) noexcept override {
        return guarded([&] {
            plugin_.plan(tensors(inputs, input_count, &DynamicPluginTensorDesc::opt));
            // The largest shapes are checked here, because getWorkspaceSize cannot fail the build.
            plugin_.workspace_bound(tensors(inputs, input_count, &DynamicPluginTensorDesc::max));
        });
    }

    size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                            const DynamicPluginTensorDesc*, int32_t) const noexcept override {
        size_t bytes = 0;
        guarded([&] {
            const auto largest = tensors(inputs, input_count, &DynamicPluginTensorDesc::max);
            bytes = plugin_.workspace_bound(largest);
        });
        return bytes;
    }

    int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t input_count,
                          const PluginTensorDesc*, int32_t) noexcept override {
        return guarded([&] { plugin_.plan(describe(inputs, input_count)); });
    }

    int32_t enqueue(const PluginTensorDesc* inputs, const PluginTensorDesc*,
                    const void* const* input_data, void* const* output_data, void* workspace,
                    cudaStream_t stream) noexcept override {
        return guarded([&] {
            plugin_.enqueue(describe(inputs, plugin_.op().input_count), input_data, output_data,
                            workspace, stream);
        });
    }

private:
    // The result lasts until the next call. Its memory is reused so that enqueue allocates nothing.
    std::span<const trtrnn_tensor> describe(const PluginTensorDesc* ports, int32_t count) {
        inputs_.clear();
        for (const auto& port : std::span(ports, count))
            inputs_.push_back(tensor(port.type, port.dims));
        return inputs_;
    }

    void check_counts(int32_t inputs, int32_t outputs) const {
        const trtrnn_op& op = plugin_.op();
        require(inputs == op.input_count && outputs == op.output_count, op.name, ": expected ",
                op.input_count, " inputs and ", op.output_count, " outputs, got ", inputs, " and ",
                outputs);
    }

    const IDimensionExpr* size(const trtrnn_axis& axis, const DimsExprs* inputs,
                               IExprBuilder& builder) const {
        const IDimensionExpr* factor = builder.constant(axis.factor);
        if (axis.input < 0) return factor;
        const DimsExprs& source = inputs[axis.input];
        require(axis.axis < source.nbDims, plugin_.op().name, ": ",
                plugin_.op().inputs[axis.input].name, " must have the axis ", axis.name, ", got ",
                source.nbDims, " axes");
        return builder.operation(DimensionOperation::kPROD, *source.d[axis.axis], *factor);
    }

    Plugin plugin_;
    const FieldList stored_;
    std::vector<trtrnn_tensor> inputs_;
};

std::vector<Field> declared_fields(const trtrnn_op& op) {
    std::vector<Field> fields;
    for (const auto& spec : std::span(op.attributes, op.attribute_count))
        fields.push_back({spec.name, nullptr, kInt64Field, 1});
    return fields;
}

}  // namespace

FieldList::FieldList(std::span<const Field> fields) {
    for (const auto& [name, data, type, length] : fields)
        fields_.emplace_back(name, data, PluginFieldType(type), length);
    collection_.nbFields = int32_t(fields_.size());
    collection_.fields = fields_.data();
}

Creator::Creator(const trtrnn_op& op) : op_(op), names_(declared_fields(op)) {}

IPluginV3* Creator::createPlugin(const char*, const PluginFieldCollection* fields,
                                 TensorRTPhase) noexcept {
    Layer* made = nullptr;
    guarded([&] {
        std::vector<Field> given;
        for (int i = 0; fields && fields->fields && i < fields->nbFields; ++i) {
            const PluginField& field = fields->fields[i];
            given.push_back({field.name, field.data, int32_t(field.type), field.length});
        }
        made = new Layer(Plugin(op_, given));
    });
    return made;
}

const PluginFieldCollection* Creator::getFieldNames() noexcept { return names_.collection(); }
const char* Creator::getPluginName() const noexcept { return op_.name; }
const char* Creator::getPluginVersion() const noexcept { return kVersion; }
const char* Creator::getPluginNamespace() const noexcept { return kDomain; }

}  // namespace trtrnn::trt
