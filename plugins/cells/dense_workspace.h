// This file lays out a dense cell's workspace, from the sizes of its phases. A host asks for the
// size before a schedule is chosen, so each region is large enough for any schedule.
#pragma once

#include <algorithm>

#include "cells/sequence.h"

namespace trtrnn {

// `gates`, `exchanged` and `scratch` each count the values that a phase has for one unit.
struct PhaseSize {
    int64_t units;
    int gates, exchanged, scratch;
};

// The regions are the scratch tensor, the packed weights, and the exchange buffers through which
// each phase passes its vector to the next.
struct DenseWorkspace {
    // Units are padded to a multiple of these, which fills whole CPU tiles at any vector width, and
    // whole GPU blocks.
    static constexpr int64_t kCpuUnits = 64, kGpuUnits = 16;
    // If a row of h has more bytes than this, the weights do not fit in a GPU's registers.
    static constexpr int64_t kMostResidentBytes = 3072;
    static constexpr int64_t kAlignment = 64;
    // The CPU's exchange buffers lie a page apart. A core that reads one prefetches the rest of its
    // page, and would take those lines from the cores that are writing the next.
    static constexpr int64_t kCpuExchangeGap = 4096;
    // While time * batch is at most this, packing the weights costs the CPU more than it saves.
    static constexpr int64_t kUnpackedRows = 2;

    int64_t weights, exchange, end;  // These are offsets in bytes. The scratch tensor is at 0.
    int64_t exchange_pitch = 0;      // One batch row of an exchange buffer has this many elements.
    int64_t packed_bytes = 0;
    bool packs;  // This tells whether the workspace has room for the packed weights.

    DenseWorkspace(const Plan& plan, std::span<const PhaseSize> phases) {
        const bool gpu = plan.device() == TRTRNN_CUDA;
        const int64_t element = size_of(plan.dtype());
        const int64_t scalar = size_of(role_dtype(TRTRNN_ROLE_STATE, plan.dtype()));
        const int64_t steps = plan.size(plan.first_input(), "time");
        const int64_t batch = plan.size(plan.first_input(), "batch");
        const int64_t directions = direction_count(plan), rows = directions * batch;
        const auto padded_units = [&](const PhaseSize& phase) {
            return round_up(phase.units, gpu ? kGpuUnits : kCpuUnits);
        };

        int64_t scratch = 0, inputs = phases.back().exchanged * padded_units(phases.back());
        for (const PhaseSize& phase : phases) {
            packed_bytes +=
                directions * phase.gates * padded_units(phase) * inputs * (gpu ? scalar : element);
            scratch = std::max(scratch, phase.scratch * padded_units(phase));
            inputs = phase.exchanged * padded_units(phase);
            exchange_pitch = std::max(exchange_pitch, inputs);
        }
        packs = gpu || steps * batch > kUnpackedRows;
        weights = rows * scratch * scalar;
        exchange = weights + (packs ? packed_bytes : 0);
        // The polling schedule has a buffer for each iteration. The others alternate between two.
        const bool may_poll = gpu && phases.size() == 1 && element <= 4 &&
                              padded_units(phases[0]) * element <= kMostResidentBytes;
        const int64_t polled = may_poll ? (steps + 1) * element : 0;
        const int64_t gaps = gpu ? 0 : 2 * directions * kCpuExchangeGap;
        end = exchange + rows * exchange_pitch * std::max(2 * scalar, polled) + gaps + kAlignment;
    }

    // Returns the address `offset` bytes after the first aligned address of `base`.
    template <class T>
    static T* at(const void* base, int64_t offset) {
        return reinterpret_cast<T*>(round_up(intptr_t(base), kAlignment) + offset);
    }
};

}  // namespace trtrnn
