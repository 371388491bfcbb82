// What the API throws, and how the C API's results become that.
#pragma once

#include <exception>
#include <stdexcept>
#include <string>

#include "config.hpp"

OXCCL_BEGIN_NAMESPACE

class exception : public std::exception {
public:
    explicit exception(const std::string& message) : message_(message) {}

    const char* what() const noexcept override { return message_.what(); }

private:
    // Unlike a string, it can be copied without throwing.
    std::runtime_error message_;
};

class invalid_argument : public exception {
public:
    using exception::exception;
};

class host_bad_alloc : public exception {
public:
    using exception::exception;
};

class unimplemented : public exception {
public:
    using exception::exception;
};

class unsupported : public exception {
public:
    using exception::exception;
};

namespace detail {

// Throws this thread's last error, unless the result is a success.
inline void check(onecclResult_t result) {
    switch (result) {
    case onecclSuccess: return;
    case onecclInvalidArgument: throw invalid_argument(onecclGetLastError(nullptr));
    case onecclAllocFailureCPU: throw host_bad_alloc(onecclGetLastError(nullptr));
    case onecclNotImplemented: throw unimplemented(onecclGetLastError(nullptr));
    default: throw exception(onecclGetLastError(nullptr));
    }
}

}  // namespace detail

OXCCL_END_NAMESPACE
