// The object behind the C interface's trtrnn_handle.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "core/op.h"

// A copy has a plan of its own. It shares the rules and the packed weights, which never change.
struct trtrnn_handle {
public:
    trtrnn_handle(const trtrnn_op* op, const trtrnn_attribute_view* attributes, int32_t count,
                  int32_t device);

    const trtrnn::Rules& rules() const { return *rules_; }

    // Throws if the handle has no plan.
    const trtrnn::Plan& plan() const;
    void drop_plan() { plan_.reset(); }
    // Does nothing if the present plan is already for these inputs.
    void set_plan(const trtrnn_tensor* inputs);

    void pack(void* const* data);
    void run(void* const* data, void* workspace, size_t workspace_bytes,
             trtrnn_executor executor) const;

private:
    struct PackedWeights {
        trtrnn::Plan plan;        // the plan under which they were packed
        std::vector<char> bytes;  // empty if the op gains nothing by packing on this device
    };

    void check_packed_weights_suit(const trtrnn::Plan& plan) const;

    std::shared_ptr<const trtrnn::Rules> rules_;
    std::shared_ptr<const PackedWeights> packed_;
    std::optional<trtrnn::Plan> plan_;
    int32_t device_;

    // Runs that share the handle may race for this flag, whose value is only a hint.
    struct Parity : std::atomic<bool> {
        Parity() = default;
        Parity(const Parity&) : std::atomic<bool>(false) {}
    };
    mutable Parity is_odd_;
};
