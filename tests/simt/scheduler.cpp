#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
namespace {

constexpr size_t kStackBytes = 64 << 10;
constexpr int kPoison = 0xFF;  // NaN in every floating-point type

dim3 unflatten(size_t index, dim3 extent) {
    return dim3(index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y);
}

size_t volume(dim3 extent) { return size_t(extent.x) * extent.y * extent.z; }

struct Fiber {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
    dim3 index;
    int barrier = 0;  // the source line of the one that it waits at
    bool finished = false;
};

class Grid {
public:
    Grid(unsigned seed, const std::function<void()>& thread) : random_(seed), thread_(thread) {
        running = this;
    }
    ~Grid() { running = nullptr; }

    static thread_local Grid* running;

    std::string run() {
        // Stacks are kept from launch to launch, since touching new ones dominates small grids.
        static thread_local std::vector<std::unique_ptr<Fiber>> pool;
        while (pool.size() < volume(blockDim)) pool.push_back(std::make_unique<Fiber>());
        std::vector<size_t> blocks(volume(gridDim));
        std::iota(blocks.begin(), blocks.end(), 0);
        std::shuffle(blocks.begin(), blocks.end(), random_);
        for (size_t i = 0; i < blocks.size() && fault_.empty(); ++i) {
            blockIdx = unflatten(blocks[i], gridDim);
            std::vector<Fiber*> fibers;
            for (size_t t = 0; t < volume(blockDim); ++t) fibers.push_back(start(*pool[t], t));
            run_block(fibers);
        }
        return fault_;
    }

    void wait_at(int line) {
        current_->barrier = line;
        swapcontext(&current_->context, &scheduler_);
    }

    // The fiber is never resumed.
    void fault(const char* what) {
        fault_ = what;
        swapcontext(&current_->context, &scheduler_);
    }

    // Exactly as large as asked, so that AddressSanitizer guards its ends.
    void* shared_memory(size_t bytes) {
        if (!shared_) shared_.reset(std::memset(std::malloc(bytes), kPoison, bytes));
        return shared_.get();
    }

private:
    Fiber* start(Fiber& fiber, size_t index) {
        fiber.index = unflatten(index, blockDim);
        fiber.finished = false;
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
        fiber.context.uc_link = &scheduler_;
        makecontext(
            &fiber.context,
            [] {
                running->thread_();
                running->current_->finished = true;
            },
            0);
        return &fiber;
    }

    // Each thread runs alone from one barrier to the next, so a missing barrier shows at once.
    void run_block(std::vector<Fiber*>& fibers) {
        shared_.reset();
        while (!fibers.empty() && fault_.empty()) {
            std::shuffle(fibers.begin(), fibers.end(), random_);
            for (Fiber* fiber : fibers) {
                current_ = fiber;
                threadIdx = fiber->index;
                swapcontext(&scheduler_, &fiber->context);
                if (!fault_.empty()) return;
            }
            const size_t left = std::erase_if(fibers, [](Fiber* fiber) { return fiber->finished; });
            for (const Fiber* fiber : fibers)
                if (left > 0 || fiber->barrier != fibers[0]->barrier)
                    fault_ = "not every thread reached the barrier on line " +
                             std::to_string(fiber->barrier);
        }
    }

    std::mt19937 random_;
    const std::function<void()>& thread_;
    ucontext_t scheduler_;
    Fiber* current_ = nullptr;
    std::unique_ptr<void, decltype(&std::free)> shared_{nullptr, std::free};
    std::string fault_;
};

thread_local Grid* Grid::running = nullptr;

}  // namespace

std::string run_grid(dim3 grid, dim3 block, unsigned seed, const std::function<void()>& thread) {
    gridDim = grid;
    blockDim = block;
    return Grid(seed, thread).run();
}

void* shared_memory(size_t bytes) { return Grid::running->shared_memory(bytes); }

// The kernels are compiled with -fsanitize=alignment, whose checks call this.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
    if (!Grid::running) std::abort();
    Grid::running->fault("misaligned address");
}

}  // namespace simt

void __syncthreads(int line) { simt::Grid::running->wait_at(line); }
