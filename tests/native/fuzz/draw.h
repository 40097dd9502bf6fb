// Makes the random choices of one trial. The same seed gives the same choices.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <random>

namespace fuzz {

class Draw {
public:
    explicit Draw(uint64_t seed) : random_(seed), spoil_one_in_(pick({0, 0, 8, 32, 128})) {}

    int below(int bound) { return int(random_() % bound); }
    bool one_in(int odds) { return below(odds) == odds - 1; }

    template <class T>
    T pick(std::initializer_list<T> choices) {
        return choices.begin()[below(int(choices.size()))];
    }

    // Returns a size that is usually small, and otherwise near a threshold of some schedule.
    int64_t size() {
        if (!one_in(3)) return 1 + below(9);
        return pick({0, 16, 17, 32, 33, 40, 64, 65, 70, 128, 129, 200, 257, 300, 513, 600});
    }

    // Usually returns `value`. Some trials occasionally get a value that is likely to expose a bug
    // instead, such as 0, -1, a neighbour, a limit of the type or a large power of two.
    template <class T>
    T spoiled(T value) {
        if (spoil_one_in_ == 0 || !one_in(spoil_one_in_)) return value;
        const uint64_t near = below(3) - 1;
        switch (below(5)) {
            case 0: return T(near);
            case 1: return T(uint64_t(value) + near);
            case 2: return T(uint64_t(std::numeric_limits<T>::max()) + near);
            case 3: return T(uint64_t(1 + below(255)) << below(64));
            default: return T((uint64_t(1) << below(64)) + near);
        }
    }

    // Usually returns `pointer`, and in the trials that spoil values occasionally null.
    template <class T>
    T* or_null(T* pointer) {
        return spoil_one_in_ != 0 && one_in(spoil_one_in_) ? nullptr : pointer;
    }

private:
    std::mt19937_64 random_;
    const int spoil_one_in_;
};

}  // namespace fuzz
