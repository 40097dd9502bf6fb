// The types and functions with which a file under ops/ declares its entries of the op table.
#pragma once

#include "core/cpu_level.h"
#include "core/error.h"
#include "core/plan.h"

namespace trtrnn {

// A Kernel is a type that picks the cell for a call; see cells/kernel.h. These two functions are
// defined under cpu/ and cuda/, and the build instantiates them for each Kernel.
template <class Kernel, CpuLevel level>
void run_on_cpu(const Call& call);

template <class Kernel>
void run_on_cuda(const Call& call);

// Returns the CUDART_VERSION that cuda/ was compiled with.
int cuda_version();

template <class Kernel, CpuLevel... kBuilt>
void run_at_level(CpuLevel level, const Call& call) {
    ((level == kBuilt ? run_on_cpu<Kernel, kBuilt>(call) : void()), ...);
}

// Runs a Kernel with the best instruction set that the CPU has.
template <class Kernel>
void launch_on_cpu(const Call& call) {
    if (call.only_asks("cpu")) return;
    run_at_level<Kernel, TRTRNN_BUILT_LEVELS>(cpu_level(), call);
}

// Runs a Kernel on the call's device.
template <class Kernel>
void launch(const Call& call) {
    if (call.device() == TRTRNN_CUDA) {
#ifdef TRTRNN_WITH_CUDA
        return run_on_cuda<Kernel>(call);
#else
        fail(TRTRNN_FAILED, "this build has no CUDA kernels. Reinstall with TRTRNN_NO_CUDA=0.");
#endif
    }
    launch_on_cpu<Kernel>(call);
}

inline size_t no_workspace(const Plan&) { return 0; }

constexpr int32_t max_values(const trtrnn_attribute_spec& spec) {
    return spec.is_list == TRTRNN_LONG_LIST ? INT32_MAX : spec.is_list ? TRTRNN_MAX_RANK : 1;
}

// An entry of the op table. OpSpec describes the members.
struct Op : Signature {
    void (*shapes)(Rules&);
    size_t (*workspace)(const Plan&);
    size_t (*prepared_bytes)(const Plan&);
    void (*run)(const Call&);
    void (*remember)(Plan&);
};

inline const Op& op_of(const Rules& rules) { return static_cast<const Op&>(rules.op()); }

struct OpSpec {
    const char* name;
    int32_t is_node = 0;
    std::span<const trtrnn_port> inputs, outputs;
    std::span<const trtrnn_attribute_spec> attributes;
    // To add an attribute to a released node, append it to `attributes` and its default here. The
    // default must give the old behaviour, and can never change, since stored files rely on it.
    std::span<const Default> defaults = {};
    // Declares the shape of each port, and makes any further checks of the attributes.
    void (*shapes)(Rules&);
    // Returns the size of the workspace in bytes.
    size_t (*workspace)(const Plan&) = no_workspace;
    void (*run)(const Call&) = nullptr;
    // Returns the size of the packed weights. If it is above 0, `run` may get a call with
    // `preparing` set. The size and the contents may depend only on the attributes, the device, the
    // type and the inputs in the bit mask `prepared_inputs`.
    size_t (*prepared_bytes)(const Plan&) = no_workspace;
    uint32_t prepared_inputs = 0;
    // Sets the memo of a plan whose shapes have been checked, before the functions above are
    // called.
    void (*remember)(Plan&) = nullptr;
};

consteval void check_defaults(const OpSpec& spec) {
    if (spec.defaults.size() > spec.attributes.size()) throw "more defaults than attributes";
    const auto attributes = spec.attributes.last(spec.defaults.size());
    for (size_t i = 0; i < attributes.size(); ++i) {
        const auto& [name, values] = spec.defaults[i];
        if (name.key() != key_of(attributes[i].name))
            throw "defaults must be those of the last attributes, in their order";
        if (values.size() == 0 || values.size() > size_t(max_values(attributes[i])))
            throw "a default has too few or too many values";
        for (const int64_t value : values)
            if (value < attributes[i].min || value > attributes[i].max)
                throw "a default is outside its attribute's range";
    }
}

consteval Op make_op(const OpSpec& spec) {
    check_defaults(spec);
    const trtrnn_op entry{spec.name,
                          spec.is_node,
                          int(spec.inputs.size()),
                          int(spec.outputs.size()),
                          int(spec.attributes.size()),
                          spec.inputs.data(),
                          spec.outputs.data(),
                          spec.attributes.data(),
                          spec.prepared_inputs};
    const Name first_input(spec.inputs[0].name);
    const Signature signature{
        entry, {spec.inputs, spec.outputs}, {spec.attributes}, first_input, spec.defaults};
    return {signature, spec.shapes, spec.workspace, spec.prepared_bytes, spec.run, spec.remember};
}

// A cell has three entries: the node that runtimes see, a forward pass that also saves what the
// backward pass needs, and the backward pass.
struct Recurrence {
    Op node, training, backward;
};

// Describes a cell's three entries at once. The members mean what they do in OpSpec.
struct RecurrenceSpec {
    const char* names[3];  // the node, the training op and the backward op
    std::span<const trtrnn_port> inputs, outputs;
    size_t node_outputs = 2;  // the node has only the first so many of the training op's outputs
    std::span<const trtrnn_port> backward_inputs, backward_outputs;
    std::span<const trtrnn_attribute_spec> attributes;
    std::span<const Default> defaults = {};
    void (*shapes)(Rules&);
    void (*forward)(const Call&) = nullptr;
    void (*backward)(const Call&) = nullptr;
    size_t (*workspace)(const Plan&) = no_workspace;
    size_t (*backward_workspace)(const Plan&) = workspace;
    // Set this if the node can pack its weights, which are the inputs whose names start with
    // "weight", once for all its runs.
    size_t (*prepared_bytes)(const Plan&) = no_workspace;
};

consteval Recurrence make_recurrence(const RecurrenceSpec& cell) {
    OpSpec training{.name = cell.names[1],
                    .inputs = cell.inputs,
                    .outputs = cell.outputs,
                    .attributes = cell.attributes,
                    .defaults = cell.defaults,
                    .shapes = cell.shapes,
                    .workspace = cell.workspace,
                    .run = cell.forward};
    OpSpec node = training, backward = training;
    node.name = cell.names[0];
    node.is_node = TRTRNN_PLUGIN_NODE;
    node.outputs = cell.outputs.first(cell.node_outputs);
    node.prepared_bytes = cell.prepared_bytes;
    for (size_t i = 0; i < cell.inputs.size(); ++i)
        node.prepared_inputs |= std::string_view(cell.inputs[i].name).starts_with("weight") << i;
    backward.name = cell.names[2];
    backward.inputs = cell.backward_inputs;
    backward.outputs = cell.backward_outputs;
    backward.workspace = cell.backward_workspace;
    backward.run = cell.backward;
    return {make_op(node), make_op(training), make_op(backward)};
}

constexpr int32_t kData = TRTRNN_ROLE_DATA, kState = TRTRNN_ROLE_STATE, kMask = TRTRNN_ROLE_MASK,
                  kWeight = TRTRNN_ROLE_WEIGHT;

std::span<const Op* const> op_table();

// Returns null unless `op` points to an entry of the table. It does not read through the pointer.
inline const Op* find_entry(const trtrnn_op* op) {
    for (const Op* entry : op_table())
        if (entry == op) return entry;
    return nullptr;
}

// Throws unless `op` points to an entry of the table.
inline const Op& table_entry(const trtrnn_op* op) {
    const Op* entry = find_entry(op);
    require(entry != nullptr, "op must come from trtrnn_op_at");
    return *entry;
}

}  // namespace trtrnn
