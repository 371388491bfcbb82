// Sends and receives. They pair in order, and agree on count and type. A send may wait for its receive.
#pragma once

#include <cstddef>

#include "detail/call.hpp"

OXCCL_BEGIN_NAMESPACE

inline event send(const void* buf, std::size_t count, datatype dtype, int peer,
                  OXCCL_CALL_PARAMETERS(pt2pt_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS, detail::call_kind::point_to_point)
        .start(onecclSend, buf, count, detail::to_c(dtype), peer);
}

template <class T>
event send(const T* buf, std::size_t count, int peer, OXCCL_CALL_PARAMETERS(pt2pt_attr)) {
    return send(buf, count, detail::datatype_of<T>(), peer, OXCCL_CALL_ARGUMENTS);
}

inline event recv(void* buf, std::size_t count, datatype dtype, int peer, OXCCL_CALL_PARAMETERS(pt2pt_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS, detail::call_kind::point_to_point)
        .start(onecclRecv, buf, count, detail::to_c(dtype), peer);
}

template <class T>
event recv(T* buf, std::size_t count, int peer, OXCCL_CALL_PARAMETERS(pt2pt_attr)) {
    return recv(buf, count, detail::datatype_of<T>(), peer, OXCCL_CALL_ARGUMENTS);
}

OXCCL_END_NAMESPACE
