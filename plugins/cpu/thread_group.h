// A group of threads works through the stages of a recurrence together, on a pool that may not run
// them all at once. An ordinary barrier could deadlock there.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "cpu/parallel.h"

namespace trtrnn::cpu {
inline namespace TRTRNN_LEVEL {

// This counts the stages of one part that have been claimed, and those that have ended. Results
// pass between threads only through `ended_`, whose release and acquire order them on any CPU.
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
#elif defined(__aarch64__)
        // Most cores take no time over `yield`, so the spins would be over too soon.
        asm volatile("isb");
#endif
    }

    alignas(128) std::atomic<int64_t> claimed_ = 0;
    alignas(128) std::atomic<int64_t> ended_ = 0;
};

// This is one thread's membership of a group. Each stage has `count` parts, which must all end
// before the next stage starts. A thread does its `home` part first, so that the same weights stay
// in its cache, and then any part that nobody has claimed. So it waits only for work that a running
// thread holds, and one thread alone can do everything.
class Member {
public:
    static constexpr int kMostParts = 16;

    Member(Part* parts, int count, int home) : parts_(parts), count_(count), home_(home) {}

    // Calls work(part) for each part of the next stage that this thread claims, and returns when
    // the stage has ended. Every member must go through the same stages.
    //
    // `backwards` says that the stage takes its weights in descending order. A thread that is doing
    // all the parts then takes those in descending order too.
    template <class Work>
    TRTRNN_INLINE void stage(bool backwards, Work work) {
        if (count_ == 1) return work(0);
        share(backwards, &work,
              [](void* closure, int part) { (*static_cast<Work*>(closure))(part); });
    }

private:
    // A thread spins this long before it tries to claim another's part. Trying takes the cache line
    // of the claim, which the other thread must then fetch back.
    static constexpr int kSpinsBeforeTaking = 50;
    // This many spins take some tens of microseconds. A longer wait suggests that the other thread
    // has lost its core.
    static constexpr int kSpinsBeforeYield = 1000;

    __attribute__((noinline)) void share(bool backwards, void* closure, void (*work)(void*, int)) {
        const int64_t stage = next_stage_++;
        // A thread that starts late skips the stages that have already ended.
        if (stage < parts_[home_].stages_ended() - 1) return;
        const bool alone = taken_ == (1u << count_) - 1;
        // If this thread took a part in the stage before, that part's own thread is probably not
        // running, so it is not waited for.
        const unsigned not_awaited = std::exchange(taken_, 0) | 1u << home_;
        for (int i = 0; i < count_; ++i) {
            const int index = !alone ? (home_ + i) % count_ : backwards ? count_ - 1 - i : i;
            Part& part = parts_[index];
            const int spins = not_awaited >> index & 1 ? 0 : kSpinsBeforeTaking;
            if (part.ends_within(stage, spins) || !part.claim(stage)) continue;
            taken_ |= 1u << index;
            work(closure, index);
            part.end(stage);
        }
        for (int i = 0; i < count_; ++i)
            while (!parts_[i].ends_within(stage, kSpinsBeforeYield)) std::this_thread::yield();
    }

    Part* const parts_;
    const int count_, home_;
    int64_t next_stage_ = 0;
    unsigned taken_ = 0;  // Bit i is set if this thread did part i of its last stage.
};

// The parts of all groups live on the stack, at 256 bytes each, so that a run allocates nothing.
// Groups of one part need none, so there may be any number of those.
constexpr int kMostPartsInAll = 128;

// Calls work(group, member) for each member of each group.
template <class Work>
void run_groups(const trtrnn_executor& executor, int64_t threads, int64_t groups, int parts,
                Work work) {
    // The union leaves the parts uninitialized, so that unused ones cost nothing.
    union Storage {
        Storage() {}
        Part parts[kMostPartsInAll];
    } storage;
    if (parts > 1) std::uninitialized_default_construct_n(storage.parts, groups * parts);
    parallel_for(executor, threads, groups * parts, [&](int64_t task) {
        const int64_t group = task / parts;
        Member member(parts > 1 ? storage.parts + group * parts : nullptr, parts,
                      int(task % parts));
        work(group, member);
    });
}

}  // namespace TRTRNN_LEVEL
}  // namespace trtrnn::cpu
