// A group of threads works through the stages of a recurrence together, on a pool that may not run
// them all at once. An ordinary barrier could deadlock there.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "cpu/parallel.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// Each stage has `parts` parts, which must all end before the next stage starts. A thread does its
// `home` part first, so that the same weights stay in its cache, and then any part that nobody has
// claimed. So it waits only for work that a running thread holds, and one thread alone can do
// everything.
class ThreadGroups {
public:
    static constexpr int kMostParts = 16;
    // The parts of all groups live on the stack, at 256 bytes each, so that a run allocates
    // nothing. Groups of one part need none, so there may be any number of those.
    static constexpr int kMostPartsInAll = 128;

    ThreadGroups(int64_t count, int parts) {
        if (parts > 1) std::uninitialized_default_construct_n(parts_, count * parts);
    }

    // Calls work(stage, part) for the parts that this thread claims, until all stages have ended.
    template <class Work>
    void run(int64_t group, int home, int parts, int64_t stages, Work work) {
        if (parts == 1) {
            for (int64_t stage = 0; stage < stages; ++stage) work(stage, 0);
            return;
        }
        Part* const ours = parts_ + group * parts;
        // If this thread took a part in the stage before, that part's own thread is probably not
        // running, so it is not waited for.
        bool took[kMostParts] = {};
        for (int64_t stage = 0;; ++stage) {
            // A thread that starts late skips the stages that have already ended.
            stage = std::max(stage, ours[home].stages_ended() - 1);
            if (stage >= stages) return;
            for (int i = 0; i < parts; ++i) {
                const int index = (home + i) % parts;
                Part& part = ours[index];
                const int spins = i == 0 || took[i] ? 0 : kSpinsBeforeTaking;
                took[i] = !part.ends_within(stage, spins) && part.claim(stage);
                if (!took[i]) continue;
                work(stage, index);
                part.end(stage);
            }
            for (int i = 0; i < parts; ++i)
                while (!ours[i].ends_within(stage, kSpinsBeforeYield)) std::this_thread::yield();
        }
    }

private:
    // A thread spins this long before it tries to claim another's part. Trying takes the cache line
    // of the claim, which the other thread must then fetch back.
    static constexpr int kSpinsBeforeTaking = 50;
    // This many spins take some tens of microseconds. A longer wait suggests that the other thread
    // has lost its core.
    static constexpr int kSpinsBeforeYield = 1000;

    class Part {
    public:
        bool claim(int64_t stage) {
            return claimed_.load(std::memory_order_relaxed) == stage &&
                   claimed_.compare_exchange_strong(stage, stage + 1);
        }

        void end(int64_t stage) { ended_.store(stage + 1, std::memory_order_release); }

        int64_t stages_ended() const { return ended_.load(std::memory_order_acquire); }

        bool ends_within(int64_t stage, int spins) const {
            for (; stages_ended() <= stage; pause())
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

    // The union leaves the parts uninitialized, so that unused ones cost nothing.
    union {
        Part parts_[kMostPartsInAll];
    };
};

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
