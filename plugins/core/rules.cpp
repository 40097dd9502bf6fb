#include "core/rules.h"

#include <algorithm>

#include "core/error.h"
#include "core/op.h"

namespace trtrnn {
namespace {

constexpr char kGradient[] = "d_";

// Several times faster than strcmp on names this short, and every call looks up dozens.
bool is_named(const char* text, const char* prefix, const char* name) {
    for (; *prefix; ++prefix, ++text)
        if (*text != *prefix) return false;
    for (; *name; ++name, ++text)
        if (*text != *name) return false;
    return *text == '\0';
}

void check_attribute(const trtrnn_attribute_spec& spec, const trtrnn_attribute& given) {
    const int most = spec.is_list ? TRTRNN_MAX_RANK : 1;
    require(given.count != 0, "attribute ", spec.name, " is missing, or is not ",
            spec.is_list ? "a list of integers" : "an integer");
    require(given.count > 0 && given.count <= most, "attribute ", spec.name, " must have at most ",
            most, " values, got ", given.count);
    for (const int64_t value : std::span(given.values, given.count))
        require(value >= spec.min && value <= spec.max, "attribute ", spec.name, " must be from ",
                spec.min, " to ", spec.max, ", got ", value);
}

}  // namespace

int find_port(const trtrnn_op& op, const char* name, const char* prefix) {
    for (int i = 0; i < port_count(op); ++i)
        if (is_named(port_at(op, i).name, prefix, name)) return i;
    return -1;
}

Rules::Rules(const trtrnn_node& node) : node_(node) {
    const Op& entry = table_entry(node.op);
    require(node.attribute_count == entry.attribute_count, "expected ", entry.attribute_count,
            " attributes, got ", node.attribute_count);
    require(node.attributes != nullptr, "attributes is null");
    for (int i = 0; i < entry.attribute_count; ++i)
        check_attribute(entry.attributes[i], node.attributes[i]);
    entry.shapes(*this);
}

std::span<const int64_t> Rules::list(const char* name) const {
    for (int i = 0; i < op().attribute_count; ++i)
        if (is_named(op().attributes[i].name, "", name))
            return {node_.attributes[i].values, size_t(node_.attributes[i].count)};
    fail(TRTRNN_FAILED, "the op table has no attribute ", name);
}

Axis Rules::axis(const char* name, const char* input, int axis) const {
    return {{name, 1, find_port(op(), input), axis, 0}};
}

void Rules::tensor(const char* name, std::span<const Axis> axes) {
    if (const int port = find_port(op(), name); port >= 0) {
        rules_[port].rank = int(axes.size());
        rules_[port].optional = 0;
        std::copy(axes.begin(), axes.end(), rules_[port].axes);
    }
    if (const int port = find_port(op(), name, kGradient); port >= 0) {
        trtrnn_rule& rule = rules_[port];
        rule.rank = int(axes.size());
        rule.optional = port < op().input_count;  // an output that nothing used has no gradient
        for (int i = 0; i < rule.rank; ++i) {
            rule.axes[i] = axes[i];
            rule.axes[i].broadcasts = 0;
        }
    }
}

void Rules::tensor(const char* name, std::initializer_list<Axis> axes) {
    tensor(name, std::span(axes.begin(), axes.size()));
}

void Rules::optional(const char* name, std::initializer_list<Axis> axes, int fill) {
    tensor(name, axes);
    if (const int port = find_port(op(), name); port >= 0) {
        rules_[port].optional = 1;
        rules_[port].fill = fill;
    }
}

void Rules::sequence_if(bool used, const char* name, Axis time, Axis batch, Axis width) {
    if (used) return tensor(name, {time, batch, width});
    optional(name, {time.or_one(), batch.or_one(), width});
    if (const int port = find_port(op(), name, kGradient); port >= 0)
        rules_[port].axes[0].factor = 0;
}

}  // namespace trtrnn
