// One entry of the op table.
#pragma once

#include "core/cpu_level.h"
#include "core/error.h"
#include "core/plan.h"

namespace trtrnn {

// A Kernel names one computation, and binds a call's tensors to its cell. These two are defined,
// and instantiated for each kernel, under cpu/ and cuda/.
template <class Kernel, CpuLevel level>
void run_on_cpu(const Call& call);

template <class Kernel>
void run_on_cuda(const Call& call);

// The CUDART_VERSION that cuda/ was compiled with.
int cuda_version();

template <class Kernel>
void launch(const Call& call) {
    if (call.device() == TRTRNN_CUDA) {
#ifdef TRTRNN_WITH_CUDA
        return run_on_cuda<Kernel>(call);
#else
        fail(TRTRNN_FAILED, "this build has no CUDA kernels. Reinstall without TRTRNN_NO_CUDA.");
#endif
    }
    if (call.only_asks("cpu")) return;
    switch (cpu_level()) {
#ifdef TRTRNN_WITH_X86_LEVELS
        case CpuLevel::avx512: return run_on_cpu<Kernel, CpuLevel::avx512>(call);
        case CpuLevel::avx2: return run_on_cpu<Kernel, CpuLevel::avx2>(call);
#endif
        default: return run_on_cpu<Kernel, CpuLevel::baseline>(call);
    }
}

inline size_t no_workspace(const Plan&) { return 0; }

struct Op : trtrnn_op {
    void (*shapes)(Rules&);
    size_t (*workspace)(const Plan&);
    size_t (*prepared_bytes)(const Plan&);
    void (*run)(const Call&);
};

struct OpSpec {
    const char* name;
    bool is_node = false;
    std::span<const trtrnn_port> inputs, outputs;
    std::span<const trtrnn_attribute_spec> attributes;
    void (*shapes)(Rules&);
    size_t (*workspace)(const Plan&) = no_workspace;
    void (*run)(const Call&);
    // `run` gets a call with `preparing` set if, and only if, this gives a size above 0.
    size_t (*prepared_bytes)(const Plan&) = no_workspace;
    uint32_t prepared_inputs = 0;
};

consteval Op make_op(const OpSpec& spec) {
    if (spec.inputs.size() + spec.outputs.size() > kMaxPorts) throw "raise kMaxPorts";
    return {{spec.name, spec.is_node, int(spec.inputs.size()), int(spec.outputs.size()),
             int(spec.attributes.size()), spec.inputs.data(), spec.outputs.data(),
             spec.attributes.data(), spec.prepared_inputs},
            spec.shapes,
            spec.workspace,
            spec.prepared_bytes,
            spec.run};
}

// A cell's three entries: the node that runtimes see, a forward pass that also keeps what the
// backward pass needs, and the backward pass.
struct Recurrence {
    Op node, training, backward;
};

struct RecurrenceSpec {
    const char* names[3];
    std::span<const trtrnn_port> inputs, outputs;
    size_t node_outputs = 2;  // the node has this many of the outputs, from the first
    std::span<const trtrnn_port> backward_inputs, backward_outputs;
    std::span<const trtrnn_attribute_spec> attributes;
    void (*shapes)(Rules&);
    void (*forward)(const Call&) = nullptr;
    void (*backward)(const Call&) = nullptr;
    size_t (*workspace)(const Plan&) = no_workspace;
    size_t (*backward_workspace)(const Plan&) = workspace;
    // For a node that can prepare its inputs named weight* once, ahead of its calls.
    size_t (*prepared_bytes)(const Plan&) = no_workspace;
};

consteval Recurrence make_recurrence(const RecurrenceSpec& cell) {
    OpSpec training{.name = cell.names[1],
                    .inputs = cell.inputs,
                    .outputs = cell.outputs,
                    .attributes = cell.attributes,
                    .shapes = cell.shapes,
                    .workspace = cell.workspace,
                    .run = cell.forward};
    OpSpec node = training, backward = training;
    node.name = cell.names[0];
    node.is_node = true;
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

constexpr int32_t kData = TRTRNN_ROLE_DATA, kState = TRTRNN_ROLE_STATE, kMask = TRTRNN_ROLE_MASK;

std::span<const Op* const> op_table();

// Fails unless `op` came from the table.
const Op& table_entry(const trtrnn_op* op);

}  // namespace trtrnn
