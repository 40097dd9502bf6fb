// This file divides a recurrence with matrix products among threads. They split the directions
// first, then the batch. If there are few rows they also split the units, so that each core
// multiplies by weights that stay in its own cache.
#pragma once

#include "core/types.h"
#include "cpu/thread_group.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

struct Workload {
    int64_t steps, batch;
    int directions;
    // In each direction a step multiplies each row by this many weights, and reads this many bytes
    // of them.
    int64_t weights, weight_bytes;
    // Threads that share rows wait for each other after this many steps.
    int64_t steps_per_stage = 1;
    // A range has at most this many rows, even if that gives more ranges than there are threads.
    int64_t most_rows = INT64_MAX;
};

struct RowRange {
    int direction;
    int64_t first, end;
};

struct WorkSplit {
    // Waking a thread pays off from kGrain multiplications in all, and sharing a stage with it from
    // kStageGrain in that stage.
    static constexpr int64_t kGrain = 128 << 10, kStageGrain = 24 << 10;

    int64_t threads, batch, ranges, groups;
    int parts = 1;

    WorkSplit(const trtrnn_executor& executor, const Workload& work) : batch(work.batch) {
        const int64_t uses = std::min(work.steps * batch, kGrain);
        threads = useful_threads(executor, uses * work.weights * work.directions, kGrain);
        const int64_t wanted = std::max<int64_t>(threads / work.directions, 1);
        ranges = std::clamp<int64_t>(batch / least_rows_for(work.weight_bytes), 1, wanted);
        if (batch > work.most_rows)
            ranges = std::min(round_up(divide_up(batch, work.most_rows), ranges), batch);
        groups = work.directions * ranges;
        if (wanted <= ranges) return;
        const int64_t stage_rows = std::min(batch / ranges * work.steps_per_stage, kStageGrain);
        parts = int(
            std::clamp<int64_t>(std::min({wanted / ranges, stage_rows * work.weights / kStageGrain,
                                          kMostPartsInAll / groups}),
                                1, Member::kMostParts));
    }

    // Calls work(range, member) for each member of the group of each range of rows.
    template <class Work>
    void run(const trtrnn_executor& executor, Work work) const {
        run_groups(executor, threads, groups, parts, [&](int64_t group, Member& member) {
            const int64_t range = group % ranges;
            work(RowRange{int(group / ranges), share(batch, ranges, range),
                          share(batch, ranges, range + 1)},
                 member);
        });
    }

private:
    // Returns how many rows a thread needs for its arithmetic to outlast reading all the weights.
    static constexpr int64_t least_rows_for(int64_t weight_bytes) {
        if (weight_bytes <= 256 << 10) return weight_bytes <= 128 << 10 ? 1 : 4;
        // L3 keeps up with one block of rows, but not at the rate of AVX-512.
        return weight_bytes <= 8 << 20 && kVectorBytes < 64 ? 6 : 16;
    }
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
