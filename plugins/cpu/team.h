// Threads that share every turn of a recurrence, on a pool that may not run them all at once.
#pragma once

#include <atomic>
#include <thread>

#include "cpu/parallel.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Each turn has `parts`, which must all end before the next turn starts. A member does its own
// part, so that the same weights stay in its cache, and then any that nobody has claimed. It thus
// waits only for work that a running thread holds, and one member alone can do everything.
class Team {
public:
    static constexpr int kMostParts = 16;

    template <class Work>
    void serve(int member, int parts, int64_t turns, Work work) {
        if (parts == 1) {
            for (int64_t turn = 0; turn < turns; ++turn) work(turn, 0);
            return;
        }
        for (int64_t turn; (turn = done_.value.load(std::memory_order_acquire) / parts) < turns;) {
            for (int i = 0; i < parts; ++i) {
                const int part = (member + i) % parts;
                std::atomic<int64_t>& claimed = next_turn_[part].value;
                int64_t expected = turn;
                if (claimed.load(std::memory_order_relaxed) != turn ||
                    !claimed.compare_exchange_strong(expected, turn + 1))
                    continue;
                work(turn, part);
                if (done_.value.fetch_add(1, std::memory_order_acq_rel) + 1 == (turn + 1) * parts)
                    break;
            }
            for (int spins = 0; done_.value.load(std::memory_order_acquire) < (turn + 1) * parts;
                 ++spins)
                spins < kSpinsBeforeYield ? pause() : std::this_thread::yield();
        }
    }

private:
    // Some tens of microseconds. A longer wait suggests that the other thread has lost its core.
    static constexpr int kSpinsBeforeYield = 1000;

    static void pause() {
#ifdef __SSE__
        _mm_pause();
#endif
    }

    struct alignas(128) Counter {
        std::atomic<int64_t> value = 0;
    };
    Counter done_, next_turn_[kMostParts];
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
