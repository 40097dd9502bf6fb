#include "core/handle.h"

using namespace trtrnn;

trtrnn_handle::trtrnn_handle(const trtrnn_op* op, const trtrnn_attribute_view* attributes,
                             int32_t count, int32_t device)
    : rules_(std::make_shared<Rules>(op, attributes, count)), device_(device) {
    check_device(device);
}

const Plan& trtrnn_handle::plan() const {
    require(plan_.has_value(), "the handle has no plan. Call trtrnn_handle_plan first.");
    return *plan_;
}

void trtrnn_handle::set_plan(const trtrnn_tensor* inputs) {
    bool unchanged = plan_ && plan_->is_packed() == bool(packed_);
    for (int i = 0; unchanged && i < rules_->op().input_count; ++i)
        unchanged = same_type_and_shape(plan_->tensor_at(i), inputs[i]);
    if (unchanged) return;
    const Plan plan(*rules_, device_, inputs, bool(packed_));
    if (packed_) check_packed_weights_suit(plan);
    plan_ = plan;
}

void trtrnn_handle::check_packed_weights_suit(const Plan& plan) const {
    const trtrnn_op& op = rules_->op();
    for (int i = 0; i < op.input_count; ++i) {
        if (!(op.prepared_inputs >> i & 1)) continue;
        require(plan.dtype() == packed_->plan.dtype() &&
                    same_type_and_shape(plan.tensor_at(i), packed_->plan.tensor_at(i)),
                op.inputs[i].name,
                " was packed for another type or shape. Create a new handle for these inputs.");
    }
}

void trtrnn_handle::pack(void* const* data) {
    const Op& op = op_of(*rules_);
    const auto packed = std::make_shared<PackedWeights>(
        PackedWeights{plan(), std::vector<char>(op.prepared_bytes(plan()))});
    const Call call(plan(), data, packed->bytes.data());
    if (!packed->bytes.empty()) op.run(call);
    packed_ = packed;
}

void trtrnn_handle::run(void* const* data, void* workspace, size_t workspace_bytes,
                        trtrnn_executor executor) const {
    require(executor.prepared == nullptr,
            "executor->prepared must be null for a handle. Use trtrnn_handle_pack.");
    if (packed_ && !packed_->bytes.empty()) executor.prepared = packed_->bytes.data();
    const bool is_odd = is_odd_.load(std::memory_order_relaxed);
    is_odd_.store(!is_odd, std::memory_order_relaxed);
    op_of(*rules_).run(Call(plan(), data, workspace, workspace_bytes, executor, is_odd));
}
