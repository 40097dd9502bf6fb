// Threads that share every turn of a recurrence, on a pool that may not run them all at once.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "cpu/parallel.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Each turn has `parts`, which must all end before the next turn starts. A member does its own
// part, so that the same weights stay in its cache, and then any that nobody has claimed. It thus
// waits only for work that a running thread holds, and one member alone can do everything.
class Teams {
public:
    static constexpr int kMostParts = 16;
    // The parts of all teams live on the stack, at 256 bytes each, so that a run allocates nothing.
    // Teams of one part need none, and may be any number.
    static constexpr int kMostPartsInAll = 128;

    Teams(int64_t count, int parts) {
        if (parts > 1) std::uninitialized_default_construct_n(parts_, count * parts);
    }

    template <class Work>
    void serve(int64_t team, int member, int parts, int64_t turns, Work work) {
        if (parts == 1) {
            for (int64_t turn = 0; turn < turns; ++turn) work(turn, 0);
            return;
        }
        Part* const ours = parts_ + team * parts;
        bool took[kMostParts] = {};  // in the turn before, so its owner is probably absent
        for (int64_t turn = 0;; ++turn) {
            // A latecomer skips the turns that are known to be over.
            turn = std::max(turn, ours[member].turns_ended() - 1);
            if (turn >= turns) return;
            for (int i = 0; i < parts; ++i) {
                const int index = (member + i) % parts;
                Part& part = ours[index];
                const int patience = i == 0 || took[i] ? 0 : kSpinsBeforeTaking;
                took[i] = !part.ends_within(turn, patience) && part.claim(turn);
                if (!took[i]) continue;
                work(turn, index);
                part.end(turn);
            }
            for (int i = 0; i < parts; ++i)
                while (!ours[i].ends_within(turn, kSpinsBeforeYield)) std::this_thread::yield();
        }
    }

private:
    // Looking at another's claim takes its cache line, which that thread must then fetch back.
    static constexpr int kSpinsBeforeTaking = 50;
    // Some tens of microseconds. A longer wait suggests that the other thread has lost its core.
    static constexpr int kSpinsBeforeYield = 1000;

    class Part {
    public:
        bool claim(int64_t turn) {
            return claimed_.load(std::memory_order_relaxed) == turn &&
                   claimed_.compare_exchange_strong(turn, turn + 1);
        }

        void end(int64_t turn) { ended_.store(turn + 1, std::memory_order_release); }

        int64_t turns_ended() const { return ended_.load(std::memory_order_acquire); }

        bool ends_within(int64_t turn, int spins) const {
            for (; turns_ended() <= turn; pause())
                if (spins-- == 0) return false;
            return true;
        }

    private:
        static void pause() {
#ifdef __SSE__
            _mm_pause();
#endif
        }

        alignas(128) std::atomic<int64_t> claimed_ = 0;
        alignas(128) std::atomic<int64_t> ended_ = 0;
    };

    union {  // leaves the parts uninitialized
        Part parts_[kMostPartsInAll];
    };
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
