// The specification's names for standard types.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "config.hpp"

OXCCL_BEGIN_NAMESPACE

using string = std::string;
using string_class = std::string;

template <class T, class Allocator = std::allocator<T>>
using vector_class = std::vector<T, Allocator>;

template <class T, std::size_t Size>
using array_class = std::array<T, Size>;

template <class Key, class Value>
using map_class = std::map<Key, Value>;

template <class First, class Second>
using pair_class = std::pair<First, Second>;

template <class... Types>
using tuple_class = std::tuple<Types...>;

template <class Signature>
using function_class = std::function<Signature>;

template <class T>
using shared_ptr_class = std::shared_ptr<T>;

template <class T>
using unique_ptr_class = std::unique_ptr<T>;

OXCCL_END_NAMESPACE
