// Draws problems for any op of the table: right by its shape rules, then perhaps spoiled.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/trtrnn.h"
#include "draw.h"

namespace fuzz {

inline const trtrnn_op& draw_op(Draw& draw) {
    int count = 0;
    while (trtrnn_op_at(count)) ++count;
    return *trtrnn_op_at(draw.below(count));
}

inline std::vector<trtrnn_attribute> draw_attributes(Draw& draw, const trtrnn_op& op) {
    std::vector<trtrnn_attribute> attributes;
    for (const auto& spec : std::span(op.attributes, op.attribute_count)) {
        trtrnn_attribute& attribute = attributes.emplace_back();
        const int count = spec.is_list ? 1 + draw.below(draw.pick({3, TRTRNN_MAX_RANK})) : 1;
        attribute.count = draw.spoiled(count);
        for (int64_t& value : std::span(attribute.values, count)) {
            const bool is_size = spec.max > 8;
            value = !is_size         ? spec.min + draw.below(int(spec.max - spec.min + 1))
                    : draw.one_in(2) ? draw.size()
                    : spec.min == 0  ? spec.is_list
                                     : draw.size();
            value = draw.spoiled(value);
        }
    }
    return attributes;
}

inline std::vector<trtrnn_tensor> draw_inputs(Draw& draw, const trtrnn_op& op,
                                              std::span<const trtrnn_rule> rules) {
    const int32_t dtype = draw.pick(
        {TRTRNN_FLOAT32, TRTRNN_FLOAT16, TRTRNN_FLOAT32, TRTRNN_FLOAT64, TRTRNN_BFLOAT16});
    // The rules leave only axes of the first input free. Spoiled here, they agree everywhere.
    int64_t free[TRTRNN_MAX_RANK] = {};
    for (int64_t& size : std::span(free, rules[0].rank)) size = draw.spoiled(draw.size());

    std::vector<trtrnn_tensor> inputs(op.input_count);
    for (int i = 0; i < op.input_count; ++i) {
        if (rules[i].optional && draw.one_in(3)) continue;
        inputs[i].dtype = draw.spoiled(trtrnn_role_dtype(op.inputs[i].role, dtype));
        inputs[i].rank = draw.spoiled(rules[i].rank);
        for (int a = 0; a < rules[i].rank; ++a) {
            const trtrnn_axis& axis = rules[i].axes[a];
            const int64_t size = uint64_t(axis.factor) * (axis.input < 0 ? 1 : free[axis.axis]);
            inputs[i].shape[a] = draw.spoiled(axis.broadcasts && draw.one_in(4) ? 1 : size);
        }
    }
    return inputs;
}

}  // namespace fuzz
