// The attributes of calls. Only `synchronous` has an effect.
#pragma once

#include <cstddef>

#include "aliases.hpp"
#include "datatype.hpp"
#include "detail/attribute_set.hpp"

OXCCL_BEGIN_NAMESPACE

enum class operation_attr_id { priority, to_cache, synchronous, match_id, last_value = match_id };
enum class allreduce_attr_id { reduction_fn };
enum class reduce_attr_id { reduction_fn };
enum class reduce_scatter_attr_id { reduction_fn };

struct fn_context {
    const char* match_id;
    const std::size_t offset;
};

// Only reduction::custom would call it.
using reduction_fn = void (*)(const void*, std::size_t, void*, std::size_t*, datatype, const fn_context*);

namespace detail {

template <>
struct ccl_api_type_attr_traits<operation_attr_id, operation_attr_id::priority>
    : attribute_of_type<std::size_t> {};
template <>
struct ccl_api_type_attr_traits<operation_attr_id, operation_attr_id::to_cache> : attribute_of_type<bool> {};
template <>
struct ccl_api_type_attr_traits<operation_attr_id, operation_attr_id::synchronous> : attribute_of_type<bool> {
};
template <>
struct ccl_api_type_attr_traits<operation_attr_id, operation_attr_id::match_id>
    : attribute_of_type<string_class> {};

template <allreduce_attr_id id>
struct ccl_api_type_attr_traits<allreduce_attr_id, id> : attribute_of_type<reduction_fn> {};
template <reduce_attr_id id>
struct ccl_api_type_attr_traits<reduce_attr_id, id> : attribute_of_type<reduction_fn> {};
template <reduce_scatter_attr_id id>
struct ccl_api_type_attr_traits<reduce_scatter_attr_id, id> : attribute_of_type<reduction_fn> {};

using operation_attr =
    attribute_set<operation_attr_id, operation_attr_id::priority, operation_attr_id::to_cache,
                  operation_attr_id::synchronous, operation_attr_id::match_id>;

template <class Id, class Own = attribute_set<Id, Id::reduction_fn>>
struct reducing_attr : operation_attr, Own {
    using operation_attr::get;
    using operation_attr::is_valid;
    using operation_attr::set;
    using Own::get;
    using Own::is_valid;
    using Own::set;
};

}  // namespace detail

struct allgather_attr : detail::operation_attr {};
struct allgatherv_attr : detail::operation_attr {};
struct allreduce_attr : detail::reducing_attr<allreduce_attr_id> {};
struct alltoall_attr : detail::operation_attr {};
struct alltoallv_attr : detail::operation_attr {};
struct barrier_attr : detail::operation_attr {};
struct broadcast_attr : detail::operation_attr {};
struct pt2pt_attr : detail::operation_attr {};
struct reduce_attr : detail::reducing_attr<reduce_attr_id> {};
struct reduce_scatter_attr : detail::reducing_attr<reduce_scatter_attr_id> {};

const allgather_attr default_allgather_attr = allgather_attr();
const allgatherv_attr default_allgatherv_attr = allgatherv_attr();
const allreduce_attr default_allreduce_attr = allreduce_attr();
const alltoall_attr default_alltoall_attr = alltoall_attr();
const alltoallv_attr default_alltoallv_attr = alltoallv_attr();
const barrier_attr default_barrier_attr = barrier_attr();
const broadcast_attr default_broadcast_attr = broadcast_attr();
const pt2pt_attr default_pt2pt_attr = pt2pt_attr();
const reduce_attr default_reduce_attr = reduce_attr();
const reduce_scatter_attr default_reduce_scatter_attr = reduce_scatter_attr();

template <operation_attr_id id>
detail::attribute<operation_attr_id, id> attr_val(
    const typename detail::attribute<operation_attr_id, id>::type& value) {
    return detail::attribute<operation_attr_id, id>(value);
}

// Takes any number of `attr_val`s.
template <class Attributes, class... Given>
Attributes create_operation_attr(const Given&... given) {
    return detail::create_attributes<Attributes>(given...);
}

OXCCL_END_NAMESPACE
