// Passes a node's attributes to the TensorRT plugin as fields, as a parser or a stored engine does.
#pragma once

#include <optional>
#include <vector>

#include "buffer.h"
#include "core/plugin.h"
#include "draw.h"
#include "expect.h"
#include "problem.h"

namespace fuzz {

template <class Ask>
auto unless_refused(Ask ask) -> std::optional<decltype(ask())> {
    try {
        return ask();
    } catch (const trtrnn::Error& error) {
        expect(error.what()[0], "a refusal has a message");
        return {};
    }
}

// The fields are gone when this returns, so a plugin that kept a pointer to them is caught.
inline std::optional<trtrnn::Plugin> through_fields(Draw& draw, const trtrnn_op& op,
                                                    const Attributes& attributes) {
    std::vector<Buffer> storage;
    std::vector<trtrnn::Field> fields;
    for (const std::vector<int64_t>& list : attributes.lists) {
        const int32_t type = draw.spoiled(draw.pick({trtrnn::kInt64Field, trtrnn::kInt32Field}));
        // A field of any other type gets one byte for each value, which is the least it can have.
        const size_t width = type == trtrnn::kInt64Field ? 8 : type == trtrnn::kInt32Field ? 4 : 1;
        const int length = attributes.count(int(fields.size()));
        char* const data = storage.emplace_back(std::max(length, 0) * width, draw.below(8)).data();
        for (int i = 0; i < length; ++i) std::memcpy(data + i * width, &list[i], width);
        const char* const name =
            op.attributes[draw.spoiled(fields.size()) % op.attribute_count].name;
        fields.push_back({draw.or_null(name), draw.or_null(data), type, length});
    }
    return unless_refused([&] { return trtrnn::Plugin(op, fields); });
}

inline void check_plugin(Draw& draw, trtrnn::Plugin& plugin,
                         std::span<const trtrnn_tensor> inputs) {
    trtrnn::Plugin restored(plugin.op(), plugin.fields());
    const auto needed = unless_refused([&] { return plugin.plan(inputs); });
    expect(needed == unless_refused([&] { return restored.plan(inputs); }),
           "a stored plugin plans as the original does");

    std::vector<trtrnn_tensor> largest(inputs.begin(), inputs.end());
    for (int64_t& size : largest[0].shape) size = uint64_t(size) + draw.size();
    const auto bound = unless_refused([&] { return plugin.workspace_bound(largest); });
    expect(!needed || !bound || *bound >= *needed, "a bound covers all smaller inputs");
    plugin.port_type(draw.spoiled(0), inputs[0].dtype);
}

}  // namespace fuzz
