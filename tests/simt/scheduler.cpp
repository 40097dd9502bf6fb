#include "scheduler.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
namespace {

// Bytes of this value make a NaN in every floating-point type.
constexpr int kPoison = 0xFF;

dim3 unflatten(size_t index, dim3 extent) {
    return dim3(index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y);
}

size_t volume(dim3 extent) { return size_t(extent.x) * extent.y * extent.z; }

struct Warp {
    // There are two sets, since a lane may write its next value before another has read the last.
    alignas(16) char values[2][32 * kMostExchangedBytes];
    int arrived = 0, side = 0;
};

struct Thread : Fiber {
    enum class State { ready, at_barrier, in_exchange, finished };

    size_t index;
    State state = State::finished;
    // This is the source line of the barrier at which the thread waits.
    int barrier;
};

struct Block {
    dim3 index;
    std::vector<Thread*> threads;
    std::vector<Warp> warps;
    std::unique_ptr<void, decltype(&std::free)> shared{nullptr, std::free};
};

class Grid {
    using enum Thread::State;

public:
    Grid(unsigned seed, const std::function<void()>& thread) : random_(seed), thread_(thread) {
        running = this;
    }
    ~Grid() { running = nullptr; }

    static thread_local Grid* running;

    std::string run(bool together) {
        std::vector<size_t> order(volume(gridDim));
        std::iota(order.begin(), order.end(), 0);
        std::shuffle(order.begin(), order.end(), random_);
        const size_t resident = together ? order.size() : 1;
        for (size_t first = 0; first < order.size() && fault_.empty(); first += resident) {
            std::vector<Block> blocks;
            for (size_t i = 0; i < resident; ++i) blocks.push_back(start(order[first + i], i));
            for (idle_ = 0; !blocks.empty() && fault_.empty();) {
                // Blocks are picked at random, so that some get well ahead of others.
                const auto block = blocks.begin() + random_() % blocks.size();
                if (!sweep(*block)) blocks.erase(block);
                if (++idle_ > kPatience * resident) fault_ = "the kernel waits for ever";
            }
        }
        return fault_;
    }

    void wait_at(int line) {
        current_->barrier = line;
        suspend(at_barrier);
    }

    const void* exchange(const void* mine, size_t bytes) {
        const size_t first = current_->index / 32 * 32;
        Warp& warp = block_->warps[first / 32];
        char* const values = warp.values[warp.side];
        std::memcpy(values + current_->index % 32 * bytes, mine, bytes);
        ++warp.arrived;
        suspend(in_exchange);
        return values;
    }

    void note_progress() { idle_ = 0; }

    // Records a fault, and suspends the current fiber for good.
    void fault(const char* what) {
        fault_ = what;
        suspend(at_barrier);
    }

    // Allocates exactly the size asked for, so that AddressSanitizer guards both ends.
    void* shared_memory(size_t bytes) {
        if (!block_->shared) block_->shared.reset(std::memset(std::malloc(bytes), kPoison, bytes));
        return block_->shared.get();
    }

private:
    // A kernel counts as hung after this many sweeps for each block in which no barrier is passed
    // and nothing is published. That is far more than the longest run of matrix instructions takes.
    static constexpr size_t kPatience = 2000;

    Block start(size_t index, size_t slot) {
        // Fibers are reused across launches, since starting new ones would dominate small grids.
        static thread_local std::vector<std::unique_ptr<Thread>> pool;
        const size_t threads = volume(blockDim);
        while (pool.size() < (slot + 1) * threads) pool.push_back(std::make_unique<Thread>());
        Block block{unflatten(index, gridDim), {}, std::vector<Warp>((threads + 31) / 32)};
        for (size_t t = 0; t < threads; ++t) {
            Thread& fiber = *block.threads.emplace_back(pool[slot * threads + t].get());
            // A fiber is unfinished only if an earlier launch failed.
            if (fiber.state != finished) fiber.abandon();
            fiber.index = t;
            fiber.state = ready;
        }
        return block;
    }

    static void enter() {
        for (;;) {
            running->thread_();
            running->suspend(finished);
        }
    }

    void suspend(Thread::State state) {
        current_->state = state;
        current_->yield();
    }

    // Runs each thread alone until it must wait, so a missing barrier shows at once. Returns
    // whether any thread is left to run.
    bool sweep(Block& block) {
        block_ = &block;
        blockIdx = block.index;
        std::shuffle(block.threads.begin(), block.threads.end(), random_);
        for (Thread* fiber : block.threads) {
            if (fiber->state != ready || !fault_.empty()) continue;
            current_ = fiber;
            threadIdx = unflatten(fiber->index, blockDim);
            fiber->resume(enter);
        }
        return fault_.empty() && (release_warps(block) || release_barrier(block));
    }

    bool release_warps(Block& block) {
        bool any = false;
        for (Warp& warp : block.warps) {
            if (warp.arrived == 0) continue;
            if (warp.arrived < 32) fault_ = "not every lane reached a warp-wide instruction";
            warp.arrived = 0;
            warp.side ^= 1;
            any = true;
        }
        for (Thread* fiber : block.threads)
            if (fiber->state == in_exchange) fiber->state = ready;
        return any;
    }

    bool release_barrier(Block& block) {
        note_progress();
        const auto waiting = std::ranges::find(block.threads, at_barrier, &Thread::state);
        if (waiting == block.threads.end()) return false;
        const int line = (*waiting)->barrier;
        for (Thread* fiber : block.threads) {
            if (fiber->state != at_barrier || fiber->barrier != line)
                fault_ = "not every thread reached the barrier on line " + std::to_string(line);
            fiber->state = ready;
        }
        return true;
    }

    std::mt19937 random_;
    const std::function<void()>& thread_;
    Block* block_ = nullptr;
    Thread* current_ = nullptr;
    size_t idle_ = 0;
    std::string fault_;
};

thread_local Grid* Grid::running = nullptr;

}  // namespace

std::string run_grid(dim3 grid, dim3 block, bool together, unsigned seed,
                     const std::function<void()>& thread) {
    gridDim = grid;
    blockDim = block;
    return Grid(seed, thread).run(together);
}

void* shared_memory(size_t bytes) { return Grid::running->shared_memory(bytes); }

const void* exchange_bytes(const void* mine, size_t bytes) {
    return Grid::running->exchange(mine, bytes);
}

void note_progress() { Grid::running->note_progress(); }

// The kernels are compiled with -fsanitize=alignment, whose checks call this.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
    if (!Grid::running) std::abort();
    Grid::running->fault("misaligned address");
}

}  // namespace simt

void __syncthreads(int line) { simt::Grid::running->wait_at(line); }
