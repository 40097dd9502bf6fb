// Makes handles from the attributes of a trial, and misuses them.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "draw.h"
#include "expect.h"
#include "problem.h"

namespace fuzz {

using Handle =
    std::unique_ptr<trtrnn_handle,
                    decltype([](trtrnn_handle* handle) { trtrnn_handle_destroy(handle); })>;

// Returns null if the core refuses. The values are freed before this returns, so AddressSanitizer
// catches a handle that kept a pointer to them.
inline Handle create_handle(const trtrnn_node& node, const Attributes& attributes, int32_t device) {
    const std::vector<std::vector<int64_t>> storage = attributes.lists;
    std::vector<trtrnn_attribute_view> views;
    for (int i = 0; i < std::min(node.attribute_count, node.op->attribute_count); ++i)
        views.push_back({attributes.count(i), storage[i].data()});
    trtrnn_handle* made = nullptr;
    const bool accepted =
        accepts(trtrnn_handle_create, node.op, views.data(), node.attribute_count, device, &made);
    expect(accepted == (made != nullptr), "there is a handle exactly if creating it succeeds");
    return Handle(made);
}

// Destroys the original, so AddressSanitizer catches a clone that still refers to it.
inline void replace_with_clone(Handle& handle) {
    trtrnn_handle* clone = nullptr;
    expect(accepts(trtrnn_handle_clone, handle.get(), &clone), "a handle can be cloned");
    handle.reset(clone);
}

// Plans for other inputs, which may be refused. That must not affect the plans that follow.
inline void plan_something_else(Draw& draw, trtrnn_handle* handle, const trtrnn_op& op) {
    std::vector<trtrnn_rule> rules(op.input_count + op.output_count);
    accepts(trtrnn_handle_rules, handle, rules.data(), draw.spoiled(int32_t(rules.size())));
    expect(accepts(trtrnn_handle_rules, handle, rules.data(), int32_t(rules.size())),
           "a handle has rules");
    const auto inputs = draw_inputs(draw, op, rules);
    std::vector<trtrnn_tensor> outputs(op.output_count);
    size_t bytes = 0;
    if (accepts(trtrnn_handle_plan, handle, draw.or_null(inputs.data()), op.input_count,
                draw.or_null(outputs.data()), op.output_count, draw.or_null(&bytes)))
        return;
    const char* schedule = nullptr;
    expect(!accepts(trtrnn_handle_schedule, handle, &schedule), "a refusal leaves no plan");
}

}  // namespace fuzz
