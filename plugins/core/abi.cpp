// The C interface: null checks, and the boundary that no exception crosses.
#include <algorithm>
#include <cstdio>

#include "core/op.h"

using namespace trtrnn;

namespace {

trtrnn_status report(const trtrnn_node* node, trtrnn_status status, const char* cause,
                     trtrnn_error* error) {
    const auto table = op_table();
    const bool named = node && std::find(table.begin(), table.end(), node->op) != table.end();
    if (error)
        std::snprintf(error->message, sizeof error->message, "%s: %s",
                      named ? node->op->name : "trtrnn", cause);
    return status;
}

template <class Work>
trtrnn_status guarded(const trtrnn_node* node, trtrnn_error* error, Work&& work) noexcept {
    try {
        require(node != nullptr, "the node or problem is null");
        work();
        return TRTRNN_OK;
    } catch (const Error& failure) {
        return report(node, failure.status, failure.what(), error);
    } catch (const std::exception& failure) {
        return report(node, TRTRNN_FAILED, failure.what(), error);
    }
}

}  // namespace

const trtrnn_op* trtrnn_op_at(int32_t index) {
    return size_t(index) < op_table().size() ? op_table()[index] : nullptr;
}

int32_t trtrnn_role_dtype(int32_t role, int32_t dtype) { return role_dtype(role, dtype); }

trtrnn_status trtrnn_shape_rules(const trtrnn_node* node, trtrnn_rule* rules, int32_t rule_count,
                                 trtrnn_error* error) {
    return guarded(node, error, [&] {
        const Rules found(*node);
        const int ports = port_count(found.op());
        require(rules && rule_count == ports, "rules must have room for ", ports, ", got ",
                rules ? rule_count : 0);
        for (int i = 0; i < ports; ++i) rules[i] = found[i];
    });
}

trtrnn_status trtrnn_plan(const trtrnn_problem* problem, trtrnn_tensor* outputs,
                          size_t* workspace_bytes, trtrnn_error* error) {
    return guarded(problem ? &problem->node : nullptr, error, [&] {
        require(outputs && workspace_bytes, "outputs or workspace_bytes is null");
        const Plan plan(*problem);
        const Op& op = table_entry(&plan.op());
        for (int i = 0; i < op.output_count; ++i) outputs[i] = plan.tensor_at(op.input_count + i);
        *workspace_bytes = op.workspace(plan);
    });
}

trtrnn_status trtrnn_run(const trtrnn_problem* problem, void* const* data, void* workspace,
                         size_t workspace_bytes, const trtrnn_executor* executor,
                         trtrnn_error* error) {
    return guarded(problem ? &problem->node : nullptr, error, [&] {
        require(executor != nullptr, "executor is null");
        const Call call(*problem, data, workspace, workspace_bytes, *executor);
        table_entry(&call.op()).run(call);
    });
}

trtrnn_status trtrnn_prepare(const trtrnn_problem* problem, void* const* data, void* prepared,
                             size_t* bytes, trtrnn_error* error) {
    return guarded(problem ? &problem->node : nullptr, error, [&] {
        require(bytes != nullptr, "bytes is null");
        const Call call(*problem, data, prepared);
        const Op& op = table_entry(&call.op());
        const size_t needed = op.prepared_bytes(call);
        require(!prepared || *bytes >= needed, "prepared must have ", needed, " bytes, got ",
                *bytes);
        if (prepared && needed > 0) op.run(call);
        *bytes = needed;
    });
}

trtrnn_status trtrnn_schedule(const trtrnn_problem* problem, const char** name,
                              trtrnn_error* error) {
    return guarded(problem ? &problem->node : nullptr, error, [&] {
        require(name != nullptr, "name is null");
        const Call call(*problem, name);
        table_entry(&call.op()).run(call);
    });
}

int32_t trtrnn_cuda_version(void) {
#ifdef TRTRNN_WITH_CUDA
    return cuda_version();
#else
    return 0;
#endif
}

const char* trtrnn_cpu_level(void) {
    try {
        return name_of(cpu_level());
    } catch (const std::exception&) {
        return nullptr;
    }
}
