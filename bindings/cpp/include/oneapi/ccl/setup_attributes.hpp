// The attributes of the library, stores, communicators and splits.
#pragma once

#include "aliases.hpp"
#include "detail/attribute_set.hpp"

OXCCL_BEGIN_NAMESPACE

enum class kvs_attr_id { ip_port };
enum class comm_split_attr_id { color };

namespace detail {

template <>
struct ccl_api_type_attr_traits<kvs_attr_id, kvs_attr_id::ip_port> : attribute_of_type<string_class> {};
template <>
struct ccl_api_type_attr_traits<comm_split_attr_id, comm_split_attr_id::color> : attribute_of_type<int> {};

}  // namespace detail

struct init_attr {};
struct comm_attr {};
struct kvs_attr : detail::attribute_set<kvs_attr_id, kvs_attr_id::ip_port> {};
struct comm_split_attr : detail::attribute_set<comm_split_attr_id, comm_split_attr_id::color> {};

const init_attr default_init_attr = init_attr();
const comm_attr default_comm_attr = comm_attr();
const kvs_attr default_kvs_attr = kvs_attr();

template <kvs_attr_id id>
detail::attribute<kvs_attr_id, id> attr_val(const string_class& value) {
    return detail::attribute<kvs_attr_id, id>(value);
}

template <comm_split_attr_id id>
detail::attribute<comm_split_attr_id, id> attr_val(int value) {
    return detail::attribute<comm_split_attr_id, id>(value);
}

inline init_attr create_init_attr() { return {}; }
inline comm_attr create_comm_attr() { return {}; }

template <class... Given>
kvs_attr create_kvs_attr(const Given&... given) {
    return detail::create_attributes<kvs_attr>(given...);
}

inline namespace preview {

template <class... Given>
comm_split_attr create_comm_split_attr(const Given&... given) {
    return detail::create_attributes<comm_split_attr>(given...);
}

}  // namespace preview

OXCCL_END_NAMESPACE
