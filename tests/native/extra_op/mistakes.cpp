// Each declaration in the namespace `wrong` must be a compile error, and nothing else may be one.
#include "core/op.h"

using namespace trtrnn;

constexpr trtrnn_attribute_spec kAttributes[] = {{"first", false, 0, 9}, {"last", false, 0, 9}};
constexpr trtrnn_port kX[] = {{"x", kData}}, kY[] = {{"y", kData}};

consteval Op op_with(std::span<const trtrnn_port> outputs, std::span<const Default> defaults) {
    return make_op({.name = "Op",
                    .inputs = kX,
                    .outputs = outputs,
                    .attributes = kAttributes,
                    .defaults = defaults,
                    .shapes = nullptr,
                    .run = nullptr});
}

constexpr Default kRight[] = {{"last", {9}}}, kNotLast[] = {{"first", {1}}},
                  kTooLarge[] = {{"last", {10}}}, kTooLong[] = {{"last", {1, 2}}},
                  kTooMany[] = {{"first", {1}}, {"last", {1}}, {"other", {1}}};
constexpr Op kOp = op_with(kY, kRight);

// The longest names are told apart by their last character, and have no room for the "d_".
static_assert(key_of("abcdefghijklmnopqrstu") != key_of("abcdefghijklmnopqrstv"));
static_assert(Name("abcdefghijklmnopqrs").gradient_key() == key_of("d_abcdefghijklmnopqrs"));
static_assert(Name("abcdefghijklmnopqrst").gradient_key() == 0);
static_assert(kOp.port_table.find(key_of("y")) == 1 && kOp.port_table.find(key_of("z")) == -1);
static_assert(kOp.port_table.find(0) == -1);

namespace wrong {

constexpr Key kLongName = valid_key_of("abcdefghijklmnopqrstuv");
Name name_with_a_space = "a b";
constexpr Op kSamePortTwice = op_with(kX, kRight);
constexpr Op kDefaultNotLast = op_with(kY, kNotLast);
constexpr Op kDefaultTooLarge = op_with(kY, kTooLarge);
constexpr Op kDefaultTooLong = op_with(kY, kTooLong);
constexpr Op kTooManyDefaults = op_with(kY, kTooMany);

}  // namespace wrong
