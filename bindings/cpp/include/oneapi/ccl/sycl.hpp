// Devices, contexts, streams and events made from SYCL's.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "device.hpp"
#include "event.hpp"
#include "stream.hpp"

OXCCL_BEGIN_NAMESPACE

namespace detail {

class sycl_event final : public completion {
public:
    explicit sycl_event(::sycl::event native) : event_(std::move(native)) {}

    void wait() override { event_.wait(); }

    bool test() override {
        return event_.get_info<::sycl::info::event::command_execution_status>() ==
               ::sycl::info::event_command_status::complete;
    }

    void* native() override { return &event_; }

private:
    ::sycl::event event_;
};

class sycl_queue final : public queue {
public:
    explicit sycl_queue(::sycl::queue native) : queue_(std::move(native)) {}

    void* native() override { return &queue_; }

    void wait_for(void* native_event) override {
        // A barrier with a list of events blocks its caller while one of them is behind a host task.
        void* byte = scratch();
        queue_.submit([native_event, byte](::sycl::handler& commands) {
            commands.depends_on(*static_cast<::sycl::event*>(native_event));
            if (byte) return commands.memset(byte, 0, 1);
            commands.ext_oneapi_barrier();
        });
    }

    std::shared_ptr<completion> mark() override {
        void* byte = scratch();
        return std::make_shared<sycl_event>(byte ? queue_.memset(byte, 0, 1)
                                                 : queue_.ext_oneapi_submit_barrier());
    }

    std::shared_ptr<void> copy(const void* source, std::size_t bytes) override {
        const ::sycl::context owner = queue_.get_context();
        auto kind = ::sycl::get_pointer_type(source, owner);
        if (kind == ::sycl::usm::alloc::unknown) kind = ::sycl::usm::alloc::host;
        void* address = ::sycl::malloc(bytes, queue_, kind);
        if (!address) throw exception("SYCL cannot allocate " + std::to_string(bytes) + " bytes");
        const ::sycl::event copied =
            queue_.is_in_order() ? queue_.memcpy(address, source, bytes)
                                 : queue_.memcpy(address, source, bytes, queue_.ext_oneapi_submit_barrier());
        return {address, [owner, copied](void* memory) {
                    // The call that it was for may have been refused.
                    ::sycl::event(copied).wait();
                    ::sycl::free(memory, owner);
                }};
    }

private:
    // In an in-order queue of Level Zero, a write to this byte replaces a barrier, whose event DPC++ 2025.3
    // can release twice. It is null for other queues. Each context and device has one, until the process
    // ends.
    void* scratch() {
        if (!queue_.is_in_order() || queue_.get_backend() != ::sycl::backend::ext_oneapi_level_zero) {
            return nullptr;
        }
        static std::mutex lock;
        static auto& known = *new std::vector<std::tuple<::sycl::context, ::sycl::device, void*>>;
        const std::lock_guard<std::mutex> guard(lock);
        for (const auto& [owner, owner_device, byte] : known) {
            if (owner == queue_.get_context() && owner_device == queue_.get_device()) return byte;
        }
        known.emplace_back(queue_.get_context(), queue_.get_device(), ::sycl::malloc_device(1, queue_));
        return std::get<void*>(known.back());
    }

    ::sycl::queue queue_;
};

}  // namespace detail

inline device create_device(const ::sycl::device& native) {
    return device(std::make_shared<::sycl::device>(native));
}

inline context create_context(const ::sycl::context& native) {
    return context(std::make_shared<::sycl::context>(native));
}

inline stream create_stream(const ::sycl::queue& native) {
    return stream(std::make_shared<detail::sycl_queue>(native));
}

inline event create_event(const ::sycl::event& native) {
    return event(std::make_shared<detail::sycl_event>(native));
}

OXCCL_END_NAMESPACE
