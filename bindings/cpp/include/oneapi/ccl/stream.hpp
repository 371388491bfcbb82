// Where a call runs: on the host, or in order with the work of a SYCL queue.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "event.hpp"

OXCCL_BEGIN_NAMESPACE

namespace detail {

// What calls need of a sycl::queue.
class queue {
public:
    virtual ~queue() = default;
    virtual void* native() = 0;
    // Holds later work back until a sycl::event has happened.
    virtual void wait_for(void* native_event) = 0;
    // An event for all the work so far.
    virtual std::shared_ptr<completion> mark() = 0;
    // New memory, which gets a copy of `source` after all the work so far.
    virtual std::shared_ptr<void> copy(const void* source, std::size_t bytes) = 0;
};

}  // namespace detail

class stream {
public:
    stream() = default;
    explicit stream(std::shared_ptr<detail::queue> queue) : queue_(std::move(queue)) {}

    template <class Native = native_stream_type>
    Native& get_native() const {
        return detail::native_at<Native>(queue_ ? queue_->native() : nullptr, "stream");
    }

private:
    friend class detail::call;

    std::shared_ptr<detail::queue> queue_;
};

// The host. A call with this stream is the same as one with none.
inline stream create_stream() { return {}; }

const stream default_stream = stream();

OXCCL_END_NAMESPACE
