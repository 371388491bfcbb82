// What all attribute types are made of: values that are set and read by an enumerator.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "../config.hpp"

OXCCL_BEGIN_NAMESPACE
namespace detail {

// The type of each attribute. oneCCL's benchmark knows it by this name.
template <class Id, Id id>
struct ccl_api_type_attr_traits;

template <class T>
struct attribute_of_type {
    using type = T;
    using return_type = T;
};

template <class Id, Id id>
struct attribute {
    using type = typename ccl_api_type_attr_traits<Id, id>::type;

    attribute() : value(), is_set(false) {}
    explicit attribute(const type& given) : value(given), is_set(true) {}

    type value;
    bool is_set;
};

template <class Id, Id... ids>
class attribute_set : attribute<Id, ids>... {
public:
    // Returns the value that it had.
    template <Id id>
    typename attribute<Id, id>::type set(const typename attribute<Id, id>::type& given) {
        const auto old = get<id>();
        static_cast<attribute<Id, id>&>(*this) = attribute<Id, id>(given);
        return old;
    }

    // For callers that spell out the value's type.
    template <Id id, class Value>
    typename attribute<Id, id>::type set(const typename std::remove_cv<Value>::type& given) {
        return set<id>(given);
    }

    template <Id id>
    const typename attribute<Id, id>::type& get() const {
        return attribute<Id, id>::value;
    }

    // Whether it has been set.
    template <Id id>
    bool is_valid() const {
        return attribute<Id, id>::is_set;
    }
};

template <class Attributes, class Id, Id id>
int assign(Attributes& attributes, const attribute<Id, id>& given) {
    attributes.template set<id>(given.value);
    return 0;
}

template <class Attributes, class... Given>
Attributes create_attributes(const Given&... given) {
    Attributes attributes;
    static_cast<void>(std::initializer_list<int>{assign(attributes, given)...});
    return attributes;
}

}  // namespace detail
OXCCL_END_NAMESPACE
