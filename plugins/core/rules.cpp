#include "core/rules.h"

#include <algorithm>
#include <type_traits>

#include "core/error.h"
#include "core/op.h"

namespace trtrnn {
namespace {

// `Attribute` is trtrnn_attribute or trtrnn_attribute_view.
template <class Attribute>
std::span<const int64_t> checked_values(const trtrnn_attribute_spec& spec, const Attribute& given) {
    const int32_t most = max_values(spec);
    require(given.count != 0, "attribute ", spec.name, " is missing, or is not ",
            spec.is_list ? "a list of integers" : "an integer");
    require(given.count > 0 && given.count <= most, "attribute ", spec.name, " must have at most ",
            most, " values, got ", given.count);
    if constexpr (std::is_same_v<Attribute, trtrnn_attribute>) {
        require(given.count <= TRTRNN_MAX_RANK, "attribute ", spec.name, " has ", given.count,
                " values, but a trtrnn_attribute holds ", TRTRNN_MAX_RANK,
                ". Use trtrnn_handle_create.");
    } else {
        require(given.values != nullptr, "the values of attribute ", spec.name, " are null");
    }
    const std::span<const int64_t> values(given.values, given.count);
    for (const int64_t value : values)
        require(value >= spec.min && value <= spec.max, "attribute ", spec.name, " must be from ",
                spec.min, " to ", spec.max, ", got ", value);
    return values;
}

}  // namespace

template <class Attribute>
void Rules::read_attributes(const Attribute* given, int32_t count) {
    const int least = op_->required_attributes(), most = op_->attribute_count;
    if (count < least || count > most)
        fail(TRTRNN_INVALID_ARGUMENT, "expected ", least < most ? to_text(least) + " to " : "",
             most, " attributes, got ", count);
    require(given != nullptr || count == 0, "attributes is null");
    for (int i = 0; i < most; ++i) {
        const bool takes_default = i >= least && (i >= count || given[i].count == 0);
        attributes_[i] =
            takes_default ? op_->default_of(i) : checked_values(op_->attributes[i], given[i]);
    }
}

Rules::Rules(const trtrnn_node& node) : op_(&table_entry(node.op)) {
    read_attributes(node.attributes, node.attribute_count);
    op_of(*this).shapes(*this);
}

Rules::Rules(const trtrnn_op* op, const trtrnn_attribute_view* attributes, int32_t count)
    : op_(&table_entry(op)) {
    read_attributes(attributes, count);
    size_t total = 0;
    for (const auto values : attributes_) total += values.size();
    copied_values_ = std::make_unique<int64_t[]>(total);
    int64_t* next = copied_values_.get();
    for (auto& values : attributes_) {
        std::ranges::copy(values, next);
        values = {next, values.size()};
        next += values.size();
    }
    op_of(*this).shapes(*this);
}

int Rules::find_axis(int port, Name label) const {
    for (int a = 0; a < rules_[port].rank; ++a)
        if (axis_keys_[port][a] == label.key()) return a;
    return -1;
}

std::span<const int64_t> Rules::list(Name name) const {
    const int index = op_->attribute_table.find(name.key());
    if (index < 0) fail(TRTRNN_FAILED, "the op table has no attribute ", name);
    return attributes_[index];
}

void Rules::set_axes(int port, std::span<const Axis> axes) {
    if (axes.size() > TRTRNN_MAX_RANK)
        fail(TRTRNN_FAILED, "the op table gives ", port_at(op(), port).name, " too many axes");
    rules_[port].rank = int(axes.size());
    for (size_t a = 0; a < axes.size(); ++a) {
        rules_[port].axes[a] = axes[a];
        axis_keys_[port][a] = axes[a].key;
    }
}

void Rules::tensor(Name name, std::span<const Axis> axes) {
    if (const int port = find_port(name); port >= 0) {
        set_axes(port, axes);
        rules_[port].optional = 0;
    }
    if (const int port = op_->port_table.find(name.gradient_key()); port >= 0) {
        set_axes(port, axes);
        trtrnn_rule& rule = rules_[port];
        // An incoming gradient is optional, because an output that nothing used has none.
        rule.optional = port < op_->input_count;
        for (int a = 0; a < rule.rank; ++a) rule.axes[a].broadcasts = 0;
    }
}

void Rules::tensor(Name name, std::initializer_list<Axis> axes) {
    tensor(name, std::span(axes.begin(), axes.size()));
}

void Rules::optional(Name name, std::initializer_list<Axis> axes, int fill) {
    tensor(name, axes);
    if (const int port = find_port(name); port >= 0) {
        rules_[port].optional = 1;
        rules_[port].fill = fill;
    }
}

void Rules::sequence_if(bool used, Name name, Axis time, Axis batch, Axis width) {
    if (used) return tensor(name, {time, batch, width});
    optional(name, {time.or_one(), batch.or_one(), width});
    if (const int port = op_->port_table.find(name.gradient_key()); port >= 0)
        rules_[port].axes[0].factor = 0;
}

}  // namespace trtrnn
