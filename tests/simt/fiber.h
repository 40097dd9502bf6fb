// A fiber is a function that runs on its own stack, and can be suspended and resumed.
#pragma once

#include <ucontext.h>

#include <memory>

namespace simt {

// Only the first entry uses ucontext, because each of its switches is a system call.
class Fiber {
public:
    // Returns when the fiber yields. The first call starts `body`, which must never return.
    [[gnu::noinline]] void resume(void (*body)()) {
        if (__builtin_setjmp(outside_) == 0) started_ ? jump(inside_) : start(body);
    }

    [[gnu::noinline]] void yield() {
        if (__builtin_setjmp(inside_) == 0) jump(outside_);
    }

    // Makes the next call of `resume` start the body afresh.
    void abandon() { started_ = false; }

private:
    static constexpr size_t kStackBytes = 64 << 10;

    // __builtin_longjmp must not be in the same function as __builtin_setjmp.
    [[gnu::noinline]] static void jump(void** to) { __builtin_longjmp(to, 1); }

    [[gnu::noinline]] void start(void (*body)()) {
        started_ = true;
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stack_.get(), 0, kStackBytes};
        context.uc_link = nullptr;
        makecontext(&context, body, 0);
        setcontext(&context);
    }

    void *inside_[5], *outside_[5];
    bool started_ = false;
    std::unique_ptr<char[]> stack_{new char[kStackBytes]};
};

}  // namespace simt
