// SYCL's types, or stand-ins for them. Our classes hold them only through untyped pointers, so files
// compiled with SYCL and without can pass those classes to each other.
#pragma once

#include <string>

#include "exception.hpp"

#ifdef CCL_ENABLE_SYCL
#include <sycl/sycl.hpp>
#endif

OXCCL_BEGIN_NAMESPACE

#ifdef CCL_ENABLE_SYCL
using native_device_type = ::sycl::device;
using native_context_type = ::sycl::context;
using native_stream_type = ::sycl::queue;
using native_event_type = ::sycl::event;
#else
struct native_device_type {};
struct native_context_type {};
struct native_stream_type {};
struct native_event_type {};
#endif

namespace detail {

template <class Native>
Native& native_at(void* address, const char* owner) {
    if (!address) throw exception(std::string("this ccl::") + owner + " has no SYCL object in it");
    return *static_cast<Native*>(address);
}

}  // namespace detail

OXCCL_END_NAMESPACE
