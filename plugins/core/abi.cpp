// The functions of the C interface. They check pointers and counts, and let no exception escape.
#include <cstdio>

#include "core/handle.h"
#include "core/op.h"

using namespace trtrnn;

namespace {

trtrnn_status report(const trtrnn_op* op, trtrnn_status status, const char* cause,
                     trtrnn_error* error) {
    if (error)
        std::snprintf(error->message, sizeof error->message, "%s: %s",
                      find_entry(op) ? op->name : "trtrnn", cause);
    return status;
}

// Runs `work`, and turns what it throws into a status and a message that starts with the op's name.
template <class Work>
trtrnn_status guarded(const trtrnn_op* op, trtrnn_error* error, Work&& work) noexcept {
    try {
        work();
        return TRTRNN_OK;
    } catch (const Error& failure) {
        return report(op, failure.status, failure.what(), error);
    } catch (const std::exception& failure) {
        return report(op, TRTRNN_FAILED, failure.what(), error);
    }
}

constexpr char kNullNode[] = "the node or problem is null";

// Plans the problem on the stack, and calls work(op, plan).
template <class Work>
trtrnn_status with_plan(const trtrnn_problem* problem, trtrnn_error* error, Work&& work) noexcept {
    return guarded(problem ? problem->node.op : nullptr, error, [&] {
        require(problem != nullptr, kNullNode);
        const Rules rules(problem->node);
        check_device(problem->device);
        check_ports(rules.op(), problem->inputs, problem->input_count, problem->output_count);
        work(op_of(rules), Plan(rules, problem->device, problem->inputs));
    });
}

template <class Work>
trtrnn_status with_handle(const trtrnn_handle* handle, trtrnn_error* error, Work&& work) noexcept {
    return guarded(handle ? &handle->rules().op() : nullptr, error, [&] {
        require(handle != nullptr, "the handle is null");
        work();
    });
}

void write_rules(const Rules& found, trtrnn_rule* rules, int32_t rule_count) {
    const int ports = port_count(found.op());
    require(rules && rule_count == ports, "rules must have room for ", ports, ", got ",
            rules ? rule_count : 0);
    for (int i = 0; i < ports; ++i) rules[i] = found[i];
}

void write_outputs(const Plan& plan, trtrnn_tensor* outputs, size_t* workspace_bytes) {
    require(outputs && workspace_bytes, "outputs or workspace_bytes is null");
    const trtrnn_op& op = plan.op();
    for (int i = 0; i < op.output_count; ++i) outputs[i] = plan.tensor_at(op.input_count + i);
    *workspace_bytes = plan.workspace_bytes();
}

void write_schedule(const Plan& plan, const char** name) {
    require(name != nullptr, "name is null");
    op_of(plan).run(Call(plan, name));
}

}  // namespace

const trtrnn_op* trtrnn_op_at(int32_t index) {
    return size_t(index) < op_table().size() ? op_table()[index] : nullptr;
}

int32_t trtrnn_role_dtype(int32_t role, int32_t dtype) { return role_dtype(role, dtype); }

trtrnn_status trtrnn_attribute_default(const trtrnn_op* op, int32_t index,
                                       trtrnn_attribute_view* value, trtrnn_error* error) {
    return guarded(op, error, [&] {
        const Op& entry = table_entry(op);
        require(value != nullptr, "value is null");
        require(index >= 0 && index < entry.attribute_count, "index must be from 0 to ",
                entry.attribute_count - 1, ", got ", index);
        const auto values = entry.default_of(index);
        *value = {int32_t(values.size()), values.data()};
    });
}

trtrnn_status trtrnn_handle_create(const trtrnn_op* op, const trtrnn_attribute_view* attributes,
                                   int32_t attribute_count, int32_t device, trtrnn_handle** handle,
                                   trtrnn_error* error) {
    if (handle) *handle = nullptr;
    return guarded(op, error, [&] {
        require(handle != nullptr, "handle is null");
        *handle = new trtrnn_handle(op, attributes, attribute_count, device);
    });
}

trtrnn_status trtrnn_handle_clone(const trtrnn_handle* handle, trtrnn_handle** clone,
                                  trtrnn_error* error) {
    if (clone) *clone = nullptr;
    return with_handle(handle, error, [&] {
        require(clone != nullptr, "clone is null");
        *clone = new trtrnn_handle(*handle);
    });
}

void trtrnn_handle_destroy(trtrnn_handle* handle) { delete handle; }

trtrnn_status trtrnn_handle_rules(const trtrnn_handle* handle, trtrnn_rule* rules,
                                  int32_t rule_count, trtrnn_error* error) {
    return with_handle(handle, error, [&] { write_rules(handle->rules(), rules, rule_count); });
}

trtrnn_status trtrnn_handle_plan(trtrnn_handle* handle, const trtrnn_tensor* inputs,
                                 int32_t input_count, trtrnn_tensor* outputs, int32_t output_count,
                                 size_t* workspace_bytes, trtrnn_error* error) {
    const trtrnn_status status = with_handle(handle, error, [&] {
        check_ports(handle->rules().op(), inputs, input_count, output_count);
        handle->set_plan(inputs);
        write_outputs(handle->plan(), outputs, workspace_bytes);
    });
    // A caller that missed the failure would otherwise run the old plan on the new tensors.
    if (handle && status != TRTRNN_OK) handle->drop_plan();
    return status;
}

trtrnn_status trtrnn_handle_pack(trtrnn_handle* handle, void* const* data, int32_t data_count,
                                 trtrnn_error* error) {
    return with_handle(handle, error, [&] {
        const int inputs = handle->rules().op().input_count;
        require(data_count == inputs, "expected the addresses of ", inputs, " inputs, got ",
                data_count);
        handle->pack(data);
    });
}

trtrnn_status trtrnn_handle_run(const trtrnn_handle* handle, void* const* data, int32_t data_count,
                                void* workspace, size_t workspace_bytes,
                                const trtrnn_executor* executor, trtrnn_error* error) {
    return with_handle(handle, error, [&] {
        const int ports = port_count(handle->rules().op());
        require(data_count == ports, "expected the addresses of ", ports,
                " inputs and outputs, got ", data_count);
        require(executor != nullptr, "executor is null");
        handle->run(data, workspace, workspace_bytes, *executor);
    });
}

trtrnn_status trtrnn_handle_schedule(const trtrnn_handle* handle, const char** name,
                                     trtrnn_error* error) {
    return with_handle(handle, error, [&] { write_schedule(handle->plan(), name); });
}

trtrnn_status trtrnn_shape_rules(const trtrnn_node* node, trtrnn_rule* rules, int32_t rule_count,
                                 trtrnn_error* error) {
    return guarded(node ? node->op : nullptr, error, [&] {
        require(node != nullptr, kNullNode);
        write_rules(Rules(*node), rules, rule_count);
    });
}

trtrnn_status trtrnn_plan(const trtrnn_problem* problem, trtrnn_tensor* outputs,
                          size_t* workspace_bytes, trtrnn_error* error) {
    return with_plan(problem, error, [&](const Op&, const Plan& plan) {
        write_outputs(plan, outputs, workspace_bytes);
    });
}

trtrnn_status trtrnn_run(const trtrnn_problem* problem, void* const* data, void* workspace,
                         size_t workspace_bytes, const trtrnn_executor* executor,
                         trtrnn_error* error) {
    return with_plan(problem, error, [&](const Op& op, const Plan& plan) {
        require(executor != nullptr, "executor is null");
        op.run(Call(plan, data, workspace, workspace_bytes, *executor));
    });
}

trtrnn_status trtrnn_prepare(const trtrnn_problem* problem, void* const* data, void* prepared,
                             size_t* bytes, trtrnn_error* error) {
    return with_plan(problem, error, [&](const Op& op, const Plan& plan) {
        require(bytes != nullptr, "bytes is null");
        const Call call(plan, data, prepared);
        const size_t needed = op.prepared_bytes(plan);
        require(!prepared || *bytes >= needed, "prepared must have ", needed, " bytes, got ",
                *bytes);
        if (prepared && needed > 0) op.run(call);
        *bytes = needed;
    });
}

trtrnn_status trtrnn_schedule(const trtrnn_problem* problem, const char** name,
                              trtrnn_error* error) {
    return with_plan(problem, error,
                     [&](const Op&, const Plan& plan) { write_schedule(plan, name); });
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
