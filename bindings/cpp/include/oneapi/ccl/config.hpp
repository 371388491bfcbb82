// The C API, the macros that programs test, and the namespaces.
#pragma once

// Some builds put only include/oneapi on the path.
#if __has_include("../../oxccl.h")
#include "../../oxccl.h"
#else
#include <oxccl.h>
#endif

#define CCL_MAJOR_VERSION ONECCL_MAJOR
#define CCL_MINOR_VERSION ONECCL_MINOR
#define CCL_UPDATE_VERSION ONECCL_PATCH
#define CCL_PRODUCT_STATUS "oxccl"
#define CCL_PRODUCT_BUILD_DATE ""
#define CCL_PRODUCT_FULL "oxccl"
#define ONECCL_SPEC_VERSION "1.0"

// A program that uses SYCL's headers with an ordinary compiler defines this itself.
#if defined(SYCL_LANGUAGE_VERSION) && !defined(CCL_ENABLE_SYCL)
#define CCL_ENABLE_SYCL
#endif

// The inner namespace keeps our symbols apart from those of Intel's library, which a process may hold too.
#define OXCCL_BEGIN_NAMESPACE \
    namespace ccl {           \
    inline namespace oxccl_v1 {
#define OXCCL_END_NAMESPACE \
    }                       \
    }

OXCCL_BEGIN_NAMESPACE
OXCCL_END_NAMESPACE

namespace ccl {
namespace v1 = oxccl_v1;
}

namespace oneapi {
namespace ccl = ::ccl;
}
