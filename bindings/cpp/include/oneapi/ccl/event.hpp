// The event that signals the completion of a call.
#pragma once

#include <memory>
#include <utility>

#include "native.hpp"

OXCCL_BEGIN_NAMESPACE

namespace detail {

class call;

class completion {
public:
    virtual ~completion() = default;
    virtual void wait() = 0;
    virtual bool test() = 0;
    // The sycl::event, if there is one.
    virtual void* native() = 0;
};

}  // namespace detail

// Copies stand for the same call. The last copy of a call on host memory waits for it when it is destroyed.
class event {
public:
    // One that has already happened.
    event() = default;
    explicit event(std::shared_ptr<detail::completion> completion) : completion_(std::move(completion)) {}

    // Both throw if the call has failed, each time that they are asked.
    void wait() const {
        if (completion_) completion_->wait();
    }
    bool test() const { return !completion_ || completion_->test(); }

    template <class Native = native_event_type>
    Native& get_native() const {
        return detail::native_at<Native>(native(), "event");
    }

    explicit operator bool() const { return completion_ != nullptr; }

private:
    friend class detail::call;

    void* native() const { return completion_ ? completion_->native() : nullptr; }

    std::shared_ptr<detail::completion> completion_;
    // The communicator whose later collectives on host memory are already ordered after this call.
    onecclComm_t order_ = nullptr;
};

OXCCL_END_NAMESPACE
