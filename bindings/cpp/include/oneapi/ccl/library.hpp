// Initialising the library, and querying its version.
#pragma once

#include "aliases.hpp"
#include "exception.hpp"
#include "setup_attributes.hpp"

OXCCL_BEGIN_NAMESPACE

// The library needs no initialisation, so a program may leave this out.
inline void init(const init_attr& = {}) {}

struct library_version {
    // The oneCCL release whose API this is.
    unsigned int major, minor, update;
    const char* product_status;
    // Empty, so that builds are reproducible.
    const char* build_date;
    // Such as "oxccl 1.2.3".
    const char* full;
    // "DPCPP" where this was compiled with SYCL, and else "CPU".
    string_class cl_backend_name;
};

// Static, since files with SYCL and without may be linked together.
static inline library_version get_library_version() {
#ifdef CCL_ENABLE_SYCL
    const char* backend = "DPCPP";
#else
    const char* backend = "CPU";
#endif
    static const std::string full = std::string(CCL_PRODUCT_FULL " ") + oxcclGetVersionString();
    int code = 0, major = 0, minor = 0, update = 0;
    detail::check(onecclGetVersion(&code));
    detail::check(onecclExtractVersionComponents(code, &major, &minor, &update));
    return {static_cast<unsigned int>(major),
            static_cast<unsigned int>(minor),
            static_cast<unsigned int>(update),
            CCL_PRODUCT_STATUS,
            CCL_PRODUCT_BUILD_DATE,
            full.c_str(),
            backend};
}

OXCCL_END_NAMESPACE
