// Names of ports, attributes and axes, which are looked up without comparing strings.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

namespace trtrnn {

// A key holds a whole name at six bits for each character, with the first in the lowest bits. It is
// an encoding and not a hash, so two different names never have the same key.
using Key = unsigned __int128;

constexpr int kKeyCharacterBits = 6, kMaxNameLength = 128 / kKeyCharacterBits;

// Returns 0 unless the text is 1 to kMaxNameLength letters, digits and underscores.
constexpr Key key_of(std::string_view text) {
    if (text.size() > kMaxNameLength) return 0;
    Key key = 0;
    for (size_t i = text.size(); i-- > 0;) {
        const char c = text[i];
        const int code = c >= 'a' && c <= 'z'   ? 1 + (c - 'a')
                         : c >= 'A' && c <= 'Z' ? 27 + (c - 'A')
                         : c >= '0' && c <= '9' ? 53 + (c - '0')
                         : c == '_'             ? 63
                                                : 0;
        if (code == 0) return 0;
        key = key << kKeyCharacterBits | code;
    }
    return key;
}

// Use this only in constant expressions, where the throw is a compile error.
constexpr Key valid_key_of(std::string_view text) {
    const Key key = key_of(text);
    if (key == 0) throw "a name must be 1 to 21 letters, digits and underscores";
    return key;
}

// A name whose key was computed by the compiler. String literals convert to it.
class Name {
public:
    consteval Name(const char* text) : key_(valid_key_of(text)), text_(text) {}

    constexpr Key key() const { return key_; }
    constexpr operator const char*() const { return text_; }

    // Returns the key of "d_" + name, or 0 if that name would be too long.
    constexpr Key gradient_key() const {
        constexpr Key kPrefix = key_of("d_");
        const bool fits = key_ >> (kMaxNameLength - 2) * kKeyCharacterBits == 0;
        return fits ? key_ << 2 * kKeyCharacterBits | kPrefix : 0;
    }

private:
    Key key_;
    const char* text_;
};

using Names = std::initializer_list<Name>;

// A perfect hash table, built by the compiler, from the names of a list to their positions in it.
template <int kCapacity>
class NameTable {
public:
    // Indexes the `name` members of the items of `first`, followed by those of `second`.
    template <class Item>
    constexpr NameTable(std::span<const Item> first, std::span<const Item> second = {}) {
        int count = 0;
        for (const auto items : {first, second}) {
            for (const Item& item : items) {
                if (count == kCapacity) throw "too many names: raise kMaxPorts or kMaxAttributes";
                const Key key = valid_key_of(item.name);
                for (int i = 0; i < count; ++i)
                    if (keys_[i] == key) throw "two ports, or two attributes, have the same name";
                keys_[count++] = key;
            }
        }
        // Odd pseudo-random multipliers are tried until one gives every name its own slot.
        while (!fill_slots(count)) multiplier_ = multiplier_ * 6364136223846793005u + 2;
    }

    // Returns the position of the name with this key, or -1.
    constexpr int find(Key key) const {
        const int position = slots_[slot_of(key)];
        return position >= 0 && keys_[position] == key ? position : -1;
    }

private:
    // More slots make the table larger, and the compiler's search for a multiplier shorter.
    static constexpr int kSlotBits = 7;

    constexpr int slot_of(Key key) const {
        const uint64_t folded = uint64_t(key) + uint64_t(key >> 64) * multiplier_;
        return int(folded * multiplier_ >> (64 - kSlotBits));
    }

    // Returns false if two names need the same slot.
    constexpr bool fill_slots(int count) {
        slots_.fill(-1);
        for (int i = 0; i < count; ++i) {
            int8_t& slot = slots_[slot_of(keys_[i])];
            if (slot >= 0) return false;
            slot = int8_t(i);
        }
        return true;
    }

    std::array<Key, kCapacity> keys_{};
    std::array<int8_t, 1 << kSlotBits> slots_{};
    uint64_t multiplier_ = 0x9E3779B97F4A7C15u;
};

}  // namespace trtrnn
