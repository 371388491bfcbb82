// Devices and contexts. A communicator only keeps them: a call's stream says where it runs.
#pragma once

#include <memory>
#include <utility>

#include "native.hpp"

OXCCL_BEGIN_NAMESPACE

class device {
public:
    device() = default;
    explicit device(std::shared_ptr<void> native) : native_(std::move(native)) {}

    template <class Native = native_device_type>
    Native& get_native() const {
        return detail::native_at<Native>(native_.get(), "device");
    }

private:
    std::shared_ptr<void> native_;
};

class context {
public:
    context() = default;
    explicit context(std::shared_ptr<void> native) : native_(std::move(native)) {}

    template <class Native = native_context_type>
    Native& get_native() const {
        return detail::native_at<Native>(native_.get(), "context");
    }

private:
    std::shared_ptr<void> native_;
};

// The host.
inline device create_device() { return {}; }
inline context create_context() { return {}; }

OXCCL_END_NAMESPACE
