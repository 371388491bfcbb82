// The low-precision floats. They hold bits, and have no arithmetic.
#pragma once

#include <cstdint>

#include "config.hpp"

OXCCL_BEGIN_NAMESPACE

namespace detail {

// As in oneCCL, these are made from a float's bits, and not from its value.
template <class Format>
class float_bits {
public:
    constexpr float_bits(std::uint16_t bits = 0) : bits_(bits) {}

    constexpr std::uint16_t get_data() const { return bits_; }

    friend constexpr bool operator==(const Format& a, const Format& b) { return a.bits_ == b.bits_; }
    friend constexpr bool operator!=(const Format& a, const Format& b) { return a.bits_ != b.bits_; }

private:
    std::uint16_t bits_;
};

}  // namespace detail

struct float16 : detail::float_bits<float16> {
    using float_bits::float_bits;
};

struct bfloat16 : detail::float_bits<bfloat16> {
    using float_bits::float_bits;
};

OXCCL_END_NAMESPACE
