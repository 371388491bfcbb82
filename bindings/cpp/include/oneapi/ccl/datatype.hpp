// Element types: their names, their sizes, and which C++ type is which.
#pragma once

#include <cstddef>
#include <string>
#include <type_traits>

#include "exception.hpp"
#include "lp_types.hpp"

OXCCL_BEGIN_NAMESPACE

enum class datatype : int {
    int8,
    uint8,
    int16,
    uint16,
    int32,
    uint32,
    int64,
    uint64,
    float16,
    float32,
    float64,
    bfloat16,
    last_predefined = bfloat16
};

namespace detail {

struct element {
    onecclDataType_t code;
    std::size_t size;
};

inline element describe(datatype dtype) {
    switch (dtype) {
    case datatype::int8: return {onecclInt8, 1};
    case datatype::uint8: return {onecclUint8, 1};
    case datatype::int16: return {oxcclInt16, 2};
    case datatype::uint16: return {oxcclUint16, 2};
    case datatype::int32: return {onecclInt32, 4};
    case datatype::uint32: return {onecclUint32, 4};
    case datatype::int64: return {onecclInt64, 8};
    case datatype::uint64: return {onecclUint64, 8};
    case datatype::float16: return {onecclFloat16, 2};
    case datatype::float32: return {onecclFloat32, 4};
    case datatype::float64: return {onecclFloat64, 8};
    case datatype::bfloat16: return {onecclBfloat16, 2};
    }
    throw invalid_argument(std::to_string(static_cast<int>(dtype)) + " is not a ccl::datatype");
}

inline onecclDataType_t to_c(datatype dtype) { return describe(dtype).code; }

template <datatype Type>
struct supported_type {
    static constexpr bool is_supported = true;
    static constexpr datatype dtype = Type;
};

#if __cplusplus < 201703L
template <datatype Type>
constexpr bool supported_type<Type>::is_supported;
template <datatype Type>
constexpr datatype supported_type<Type>::dtype;
#endif

// A sum of bools would leave bytes that are not bools.
template <class T>
using if_integer = typename std::enable_if<std::is_integral<T>::value && !std::is_same<T, bool>::value &&
                                           sizeof(T) <= 8>::type;

constexpr datatype integer_type(std::size_t size, bool is_signed) {
    return size == 1   ? (is_signed ? datatype::int8 : datatype::uint8)
           : size == 2 ? (is_signed ? datatype::int16 : datatype::uint16)
           : size == 4 ? (is_signed ? datatype::int32 : datatype::uint32)
                       : (is_signed ? datatype::int64 : datatype::uint64);
}

}  // namespace detail

inline std::size_t get_datatype_size(datatype dtype) { return detail::describe(dtype).size; }

// `dtype` is the datatype of T, if it has one.
template <class T, class = void>
struct native_type_info {
    static constexpr bool is_supported = false;
};

template <class T>
struct native_type_info<T, detail::if_integer<T>>
    : detail::supported_type<detail::integer_type(sizeof(T), std::is_signed<T>::value)> {};

template <>
struct native_type_info<float16> : detail::supported_type<datatype::float16> {};
template <>
struct native_type_info<float> : detail::supported_type<datatype::float32> {};
template <>
struct native_type_info<double> : detail::supported_type<datatype::float64> {};
template <>
struct native_type_info<bfloat16> : detail::supported_type<datatype::bfloat16> {};

namespace detail {

template <class T>
constexpr datatype datatype_of() {
    static_assert(native_type_info<T>::is_supported, "this element type has no ccl::datatype: pass one");
    return native_type_info<T>::dtype;
}

}  // namespace detail

OXCCL_END_NAMESPACE
