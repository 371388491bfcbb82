/* The dlopen mode: the same calls, with the library opened by the first of them.
 *
 * Define OXCCL_DLOPEN, include the usual headers, and link with -ldl in place of -lccl.
 *
 * A call that cannot reach the library says why on standard error. It returns onecclSystemError, or
 * onecclNotImplemented if the library lacks that function. One that returns text, such as
 * onecclGetLastError, returns the reason instead. The next call tries again. */
#ifndef OXCCL_DLOPEN_LOADER_H
#define OXCCL_DLOPEN_LOADER_H

#include <dlfcn.h>
#include <stdio.h>

#include "../../oneapi/ccl/v2/types.h"

/* What to give to dlopen: any expression of type const char *. */
#ifndef OXCCL_DLOPEN_LIBRARY
#define OXCCL_DLOPEN_LIBRARY "libccl.so.2"
#endif

enum { OXCCL_DLOPEN_REASON_BYTES_ = 1024 };

static inline char *oxccl_dlopen_reason_(void) {
    static __thread char reason[OXCCL_DLOPEN_REASON_BYTES_];
    return reason;
}

/* Threads that race here get the same handle. It is never closed. */
static inline void *oxccl_dlopen_handle_(void) {
    static void *oxccl_cache_;
    void *oxccl_handle_ = __atomic_load_n(&oxccl_cache_, __ATOMIC_ACQUIRE);
    if (oxccl_handle_) return oxccl_handle_;

    oxccl_handle_ = dlopen(OXCCL_DLOPEN_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (oxccl_handle_)
        __atomic_store_n(&oxccl_cache_, oxccl_handle_, __ATOMIC_RELEASE);
    else
        snprintf(oxccl_dlopen_reason_(), OXCCL_DLOPEN_REASON_BYTES_,
                 "cannot open oneCCL's library (%.800s): install oxccl, and put the folder of libccl.so.2 "
                 "in LD_LIBRARY_PATH",
                 dlerror());
    return oxccl_handle_;
}

/* NULL if the library is open or can be opened, and else the reason. It prints nothing. */
static inline const char *oxcclDlopenError(void) {
    return oxccl_dlopen_handle_() ? NULL : oxccl_dlopen_reason_();
}

/* Makes sure that `cache` holds the address of the function. */
static inline onecclResult_t oxccl_dlopen_find_(void **cache, const char *name) {
    void *handle, *address;
    if (__atomic_load_n(cache, __ATOMIC_ACQUIRE)) return onecclSuccess;
    handle = oxccl_dlopen_handle_();
    if (!handle) return onecclSystemError;

    address = dlsym(handle, name);
    if (!address) {
        snprintf(oxccl_dlopen_reason_(), OXCCL_DLOPEN_REASON_BYTES_,
                 "the library lacks this function (%.800s): it is older than these headers, or is not oxccl",
                 dlerror());
        return onecclNotImplemented;
    }
    __atomic_store_n(cache, address, __ATOMIC_RELEASE);
    return onecclSuccess;
}

/* Some callers ignore result codes. */
static inline onecclResult_t oxccl_dlopen_report_(onecclResult_t result, const char *name) {
    fprintf(stderr, "oxccl: error: %s: %s\n", name, oxccl_dlopen_reason_());
    return result;
}

/* The function that oxccl_dlopen_find_ has found. */
#define OXCCL_DLOPEN_FUNCTION_(name, cache) \
    (__extension__(__typeof__(name) *) __atomic_load_n(cache, __ATOMIC_RELAXED))

#endif
