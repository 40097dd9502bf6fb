// A node's checked attributes, and the rules that they give for the shapes of its tensors.
#pragma once

#include <array>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <span>

#include "core/error.h"
#include "core/name.h"
#include "core/trtrnn.h"

namespace trtrnn {

// These size the arrays that a call keeps on the stack. An op that exceeds one does not compile.
constexpr int kMaxPorts = 24, kMaxAttributes = 16;

// A port is an input or an output. Ports are numbered with the inputs first, then the outputs.
inline int port_count(const trtrnn_op& op) { return op.input_count + op.output_count; }

inline const trtrnn_port& port_at(const trtrnn_op& op, int index) {
    return index < op.input_count ? op.inputs[index] : op.outputs[index - op.input_count];
}

// The value that an attribute takes when a node leaves it out.
struct Default {
    Name attribute;
    std::initializer_list<int64_t> values;
};

// An op's ports and attributes, with the tables that find them by name.
struct Signature : trtrnn_op {
    NameTable<kMaxPorts> port_table;
    NameTable<kMaxAttributes> attribute_table;
    Name first_input;
    std::span<const Default> defaults;  // one for each of the last attributes, in their order

    int required_attributes() const { return attribute_count - int(defaults.size()); }

    // Returns no values if the attribute is required.
    std::span<const int64_t> default_of(int attribute) const {
        if (attribute < required_attributes()) return {};
        return defaults[attribute - required_attributes()].values;
    }
};

// One axis of a shape rule. Its label appears in error messages. If the label is also a valid Name,
// such as "batch", a kernel can ask for the axis's size and stride by it.
struct Axis : trtrnn_axis {
    Key key;

    static Axis fixed(const char* label, int64_t size) {
        return {{label, size, -1, 0, 0}, key_of(label)};
    }
    Axis times(int64_t scale) const {
        return {{name, factor * scale, input, axis, broadcasts}, key};
    }
    // Returns the same axis, but accepting a size of 1 too, which broadcasts.
    Axis or_one() const { return {{name, factor, input, axis, 1}, key}; }
};

// The constructors check a node's attributes, fill in the defaults, and call the op's `shapes`
// function, which declares the shape of each port with the builders below.
//
// A node shares its `shapes` function with its training and backward ops. So a builder skips a port
// that this op lacks, and the rule for a tensor also applies to its gradient, "d_" + name.
class Rules {
public:
    // Refers to the node's attribute values, which must outlive this object.
    explicit Rules(const trtrnn_node& node);
    // Copies the attribute values.
    Rules(const trtrnn_op* op, const trtrnn_attribute_view* attributes, int32_t count);

    const Signature& op() const { return *op_; }
    Name first_input() const { return op_->first_input; }
    // Returns the port's number, or -1 if the op has no such port.
    int find_port(Name name) const { return op_->port_table.find(name.key()); }
    // Returns the position of the axis with this label among the port's axes, or -1.
    int find_axis(int port, Name label) const;
    std::span<const int64_t> list(Name name) const;
    int64_t attribute(Name name) const { return list(name)[0]; }
    const trtrnn_rule& operator[](int port) const { return rules_[port]; }

    int32_t weight_type() const { return weight_type_; }

    // An op may keep one object here with what it derives from the attributes. All the plans and
    // clones of a handle share it.
    template <class T>
    const T& keep(T derived) {
        kept_ = std::make_shared<T>(std::move(derived));
        return kept<T>();
    }
    template <class T>
    const T& kept() const {
        return *static_cast<const T*>(kept_.get());
    }

    // Declares the element type of the ports that have TRTRNN_ROLE_WEIGHT.
    void weight_type(int32_t dtype) { weight_type_ = dtype; }
    // Returns an axis that is as long as axis number `axis` of `input`.
    Axis axis(const char* label, Name input, int axis) const {
        if (find_port(input) < 0) fail(TRTRNN_FAILED, "the axis ", label, " names no input");
        return {{label, 1, find_port(input), axis, 0}, key_of(label)};
    }
    // Declares an output, or an input that is required.
    void tensor(Name name, std::span<const Axis> axes);
    void tensor(Name name, std::initializer_list<Axis> axes);
    // Declares an input that may be absent, which means the same as a tensor full of `fill`.
    void optional(Name name, std::initializer_list<Axis> axes, int fill = 0);
    // Declares a (time, batch, width) input that only some attribute values use. When it is unused
    // it is optional and its gradient is empty. It keeps its width even then, because ONNX and
    // TensorRT check the shapes in the fallback function's idle branches too.
    void sequence_if(bool used, Name name, Axis time, Axis batch, Axis width);

private:
    template <class Attribute>
    void read_attributes(const Attribute* given, int32_t count);
    void set_axes(int port, std::span<const Axis> axes);

    const Signature* op_;
    int32_t weight_type_ = TRTRNN_FLOAT32;
    std::array<std::span<const int64_t>, kMaxAttributes> attributes_;
    std::unique_ptr<int64_t[]> copied_values_;
    std::shared_ptr<const void> kept_;
    std::array<trtrnn_rule, kMaxPorts> rules_{};
    Key axis_keys_[kMaxPorts][TRTRNN_MAX_RANK];  // set only up to each rule's rank
};

}  // namespace trtrnn
