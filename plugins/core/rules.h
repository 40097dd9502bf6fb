// The words in which an op states the shapes of its tensors.
#pragma once

#include <array>
#include <cstring>
#include <initializer_list>
#include <span>

#include "core/trtrnn.h"

namespace trtrnn {

constexpr int kMaxPorts = 24;

// The name of a port, of an attribute or of an axis.
using Name = const char*;
using Names = std::initializer_list<Name>;

// Ports are numbered through the inputs and on through the outputs.
inline int port_count(const trtrnn_op& op) { return op.input_count + op.output_count; }

inline const trtrnn_port& port_at(const trtrnn_op& op, int index) {
    return index < op.input_count ? op.inputs[index] : op.outputs[index - op.input_count];
}

// The port called prefix + name, or -1.
int find_port(const trtrnn_op& op, const char* name, const char* prefix = "");

struct Axis : trtrnn_axis {
    static Axis fixed(const char* name, int64_t size) { return {{name, size, -1, 0, 0}}; }
    Axis times(int64_t scale) const { return {{name, factor * scale, input, axis, broadcasts}}; }
    Axis or_one() const { return {{name, factor, input, axis, 1}}; }
};

// A node's checked attributes and the shape rules that follow from them.
//
// An op shares its rule function with its training and backward ops, so a name that this op lacks
// is skipped, and the rule for a tensor also sets that of its gradient, "d_" + name.
class Rules {
public:
    explicit Rules(const trtrnn_node& node);

    const trtrnn_op& op() const { return *node_.op; }
    Name first_input() const { return op().inputs[0].name; }
    std::span<const int64_t> list(const char* name) const;
    int64_t attribute(const char* name) const { return list(name)[0]; }
    const trtrnn_rule& operator[](int port) const { return rules_[port]; }

    Axis axis(const char* name, const char* input, int axis) const;
    void tensor(const char* name, std::span<const Axis> axes);
    void tensor(const char* name, std::initializer_list<Axis> axes);
    void optional(const char* name, std::initializer_list<Axis> axes, int fill = 0);
    // A (time, batch, width) input that only some attributes use. Unused, it is optional and has an
    // empty gradient, but keeps its width: the fallback's idle branches must make sense too.
    void sequence_if(bool used, const char* name, Axis time, Axis batch, Axis width);

private:
    trtrnn_node node_;
    std::array<trtrnn_rule, kMaxPorts> rules_{};
};

}  // namespace trtrnn
