// A Buffer has exactly the size asked for, so that AddressSanitizer sees any access past its end.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>

namespace fuzz {

class Buffer {
public:
    // The data starts `shift` bytes past an aligned address, and is filled with bytes that are NaN
    // in every floating-point type.
    explicit Buffer(size_t bytes, size_t shift = 0)
        : memory_(new char[shift + bytes]), data_(memory_.get() + shift), bytes_(bytes) {
        std::memset(data_, kPoison, bytes);
    }

    char* data() const { return data_; }

    // Repeats the bytes of a few values all the way through.
    template <class T>
    void fill(std::initializer_list<T> values) {
        size_t done = std::min(bytes_, values.size() * sizeof(T));
        std::memcpy(data_, values.begin(), done);
        for (; done < bytes_; done *= 2)
            std::memcpy(data_ + done, data_, std::min(done, bytes_ - done));
    }

    // Returns whether any element of this many bytes still has its initial value.
    bool has_unwritten(size_t element) const {
        const uint64_t poison = ~uint64_t(0);
        for (size_t at = 0; at < bytes_; at += element)
            if (std::memcmp(data_ + at, &poison, element) == 0) return true;
        return false;
    }

private:
    static constexpr int kPoison = 0xFF;

    std::unique_ptr<char[]> memory_;
    char* data_;
    size_t bytes_;
};

}  // namespace fuzz
