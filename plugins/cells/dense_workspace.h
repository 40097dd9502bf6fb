// How a dense op's workspace is laid out. It is asked for before a schedule is chosen, so each
// region is large enough for any of them.
#pragma once

#include <algorithm>

#include "cells/columns.h"

namespace trtrnn {

struct DenseWorkspace {
    // Whole numbers of these fill a CPU tile at any vector width, and a GPU block.
    static constexpr int64_t kCpuUnits = 64, kGpuUnits = 16;
    // With more bytes of hidden units than this, the weights do not fit in a GPU's registers.
    static constexpr int64_t kMostResidentBytes = 3072;
    static constexpr int64_t kAlignment = 64;
    // A core that reads one message prefetches the rest of its page, from those who write the next.
    static constexpr int64_t kCpuMessageGap = 4096;
    // Up to this many rows in all steps, packing the weights costs the CPU more than it saves.
    static constexpr int64_t kUnpackedRows = 2;

    // Offsets in bytes. A scratch state, for one phase to hand to the next, comes first.
    int64_t matrices, messages, end;
    int64_t message_pitch;  // room for one row's message, in elements
    int64_t packed_bytes;
    bool packs;

    explicit DenseWorkspace(const Plan& plan) {
        Name lead = plan.first_input();
        const bool gpu = plan.device() == TRTRNN_CUDA, backward = plan.find_port("d_y") >= 0;
        const int64_t element = size_of(plan.dtype());
        const int64_t scalar = size_of(role_dtype(TRTRNN_ROLE_STATE, plan.dtype()));
        const auto padded = [&](int64_t size) {
            return round_up(size, gpu ? kGpuUnits : kCpuUnits);
        };
        const auto& weight = plan.shape_of("weight_hh").shape;
        const int64_t directions = direction_count(plan), gates = weight[0] / column_width(plan);
        const int64_t hidden = padded(plan.attribute("hidden_size")), output = padded(weight[1]);
        const int64_t blocks =
            gates + (weight[1] != plan.attribute("hidden_size"));  // a projection
        const int64_t rows = directions * plan.size(lead, "batch");

        message_pitch = (backward ? gates : 1) * hidden;
        packed_bytes = directions * blocks * hidden * output * scalar;
        packs = gpu || plan.size(lead, "time") * plan.size(lead, "batch") > kUnpackedRows;
        matrices = rows * hidden * scalar;
        messages = matrices + (packs ? packed_bytes : 0);
        // The polling schedule gives every round a message of its own; the others alternate two.
        const bool may_poll = gpu && hidden * element <= kMostResidentBytes;
        const int64_t polled = may_poll ? (plan.size(lead, "time") + 1) * element : 0;
        const int64_t gaps = gpu ? 0 : 2 * directions * kCpuMessageGap;
        end = messages + rows * message_pitch * std::max(2 * scalar, polled) + gaps + kAlignment;
    }

    template <class T>
    static T* at(const void* base, int64_t offset) {
        return reinterpret_cast<T*>(round_up(intptr_t(base), kAlignment) + offset);
    }
};

}  // namespace trtrnn
