// Draws attributes and inputs for any op. They follow its rules, except where a value is spoiled.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "core/trtrnn.h"
#include "draw.h"
#include "programs.h"

namespace fuzz {

constexpr int32_t kLongestList = 3000;

// A trtrnn_attribute holds only the start of a long list, so `lists` has each attribute in full.
struct Attributes {
    std::vector<trtrnn_attribute> starts;
    std::vector<std::vector<int64_t>> lists;

    // A negative count stays as it is, for the core to refuse.
    int32_t count(int i) const { return std::min(starts[i].count, int32_t(lists[i].size())); }
};

inline bool is_program(const trtrnn_attribute_spec& spec) {
    return spec.name == std::string_view("program");
}

inline bool runs_program(const trtrnn_op& op) {
    return op.attribute_count > 0 && is_program(op.attributes[0]);
}

inline const trtrnn_op& draw_op(Draw& draw, bool only_programs) {
    std::vector<const trtrnn_op*> ops;
    for (int i = 0; const trtrnn_op* op = trtrnn_op_at(i); ++i)
        if (!only_programs || runs_program(*op)) ops.push_back(op);
    return *ops[draw.below(int(ops.size()))];
}

inline Attributes draw_attributes(Draw& draw, const trtrnn_op& op) {
    Attributes attributes;
    for (const auto& spec : std::span(op.attributes, op.attribute_count)) {
        trtrnn_attribute& attribute = attributes.starts.emplace_back();
        std::vector<int64_t>& list = attributes.lists.emplace_back();
        if (is_program(spec)) {
            list = draw_program(draw);
            attribute.count = int32_t(list.size());
            std::copy_n(list.begin(), std::min(attribute.count, TRTRNN_MAX_RANK), attribute.values);
            continue;
        }
        const int count = spec.is_list ? 1 + draw.below(draw.pick({3, TRTRNN_MAX_RANK})) : 1;
        const bool is_long = spec.is_list == TRTRNN_LONG_LIST && draw.one_in(2);
        attribute.count = draw.spoiled(is_long ? 1 + draw.below(kLongestList) : count);
        for (int64_t& value : std::span(attribute.values, count)) {
            const bool is_size = spec.max > 8;
            value = !is_size         ? spec.min + draw.below(int(spec.max - spec.min + 1))
                    : draw.one_in(2) ? draw.size()
                    : spec.min == 0  ? spec.is_list
                                     : draw.size();
            value = draw.spoiled(value);
        }
        for (int i = 0; i < std::min(attribute.count, kLongestList); ++i)
            list.push_back(attribute.values[i % TRTRNN_MAX_RANK]);
    }
    return attributes;
}

// Sometimes leaves off attributes that have defaults.
inline int32_t draw_attribute_count(Draw& draw, const trtrnn_op& op) {
    int32_t count = op.attribute_count;
    for (trtrnn_attribute_view value; count > 0; --count) {
        trtrnn_attribute_default(&op, count - 1, &value, nullptr);
        if (value.count == 0 || draw.one_in(2)) break;
    }
    return draw.spoiled(count);
}

// Returns the type of a layer's weights, or float32 if the attributes give none.
inline int32_t weight_type_of(const trtrnn_op& op, std::span<const trtrnn_attribute> attributes) {
    for (int i = 0; i < op.attribute_count; ++i)
        if (op.attributes[i].name == std::string_view("weight_type") && attributes[i].values[0] > 0)
            return attributes[i].values[0] == 1 ? TRTRNN_FLOAT16 : TRTRNN_INT8;
    return TRTRNN_FLOAT32;
}

inline std::vector<trtrnn_tensor> draw_inputs(Draw& draw, const trtrnn_op& op,
                                              std::span<const trtrnn_rule> rules,
                                              int32_t weight_type = TRTRNN_FLOAT32) {
    const int32_t dtype = op.is_node == TRTRNN_LAYER_NODE && !draw.one_in(8)
                              ? TRTRNN_FLOAT32
                              : draw.pick({TRTRNN_FLOAT32, TRTRNN_FLOAT16, TRTRNN_FLOAT32,
                                           TRTRNN_FLOAT64, TRTRNN_BFLOAT16});
    // The rules leave only axes of the first input free. A size that is spoiled here is the same in
    // every input, so it gets past the checks that the inputs agree.
    int64_t free[TRTRNN_MAX_RANK] = {};
    for (int64_t& size : std::span(free, rules[0].rank)) size = draw.spoiled(draw.size());

    std::vector<trtrnn_tensor> inputs(op.input_count);
    for (int i = 0; i < op.input_count; ++i) {
        if (rules[i].optional && draw.one_in(3)) continue;
        const int32_t role = op.inputs[i].role;
        inputs[i].dtype =
            draw.spoiled(role == TRTRNN_ROLE_WEIGHT ? weight_type : trtrnn_role_dtype(role, dtype));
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
