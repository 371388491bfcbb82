// Calls that start together. A call outside any group is a group of its own.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "detail/pending.hpp"

OXCCL_BEGIN_NAMESPACE

namespace detail {

inline void require_no_group(const char* message) {
    int is_open = 0;
    check(oxcclGroupIsOpen(&is_open));
    if (is_open) throw exception(message);
}

// A group of the C API, from its start to its end.
class group {
public:
    group() {
        require_no_group("the C++ API cannot be used between onecclGroupStart and onecclGroupEnd");
        check(onecclGroupStart());
    }
    group(const group&) = delete;
    group& operator=(const group&) = delete;

    // If `end` was not called, a call had invalid arguments. It still takes its sequence number.
    ~group() {
        if (is_open_) onecclGroupEnd();
    }

    std::shared_ptr<pending> add(const shared_comm& comm, const std::shared_ptr<queue>& on_queue,
                                 bool blocks) {
        blocks_ = blocks_ || blocks;
        if (on_queue) {
            queued_.push_back(std::make_shared<queued_call>(comm, on_queue));
            return queued_.back();
        }
        if (!host_) host_ = std::make_shared<host_calls>();
        return host_;
    }

    void end() {
        // If no event is left, nobody else could wait for the calls or get their errors, so wait here.
        const bool in_background = host_ && host_.use_count() > 1 && !blocks_;
        const onecclResult_t result = in_background ? host_->end_group() : onecclGroupEnd();
        is_open_ = false;
        std::exception_ptr failure;
        try {
            // Even if one call was refused, the others run.
            for (const auto& call : queued_) call->mark_end();
            check(result);
        } catch (...) {
            failure = std::current_exception();
        }
        if (host_) host_->start(failure);
        for (const auto& call : queued_) call->start(failure);
        if (failure) std::rethrow_exception(failure);
        if (!blocks_) return;
        for (const auto& call : queued_) call->wait();
    }

private:
    std::shared_ptr<host_calls> host_;
    std::vector<std::shared_ptr<queued_call>> queued_;
    bool blocks_ = false;
    bool is_open_ = true;
};

// It has no destructor, so calls from static destructors can still use it.
struct open_group {
    group* outermost;
    int depth;
};

// Visible, so that a process's shared objects all have the same one.
__attribute__((visibility("default"))) inline open_group& this_threads_group() {
    static thread_local open_group open = {nullptr, 0};
    return open;
}

}  // namespace detail

// Defers this thread's calls until the matching `group_end`. Groups nest.
inline void group_start() {
    detail::open_group& open = detail::this_threads_group();
    if (!open.outermost) open.outermost = new detail::group();
    ++open.depth;
}

// The outermost starts the calls together. It waits for those on host memory if none of their events is kept.
inline void group_end() {
    detail::open_group& open = detail::this_threads_group();
    if (!open.outermost) throw exception("ccl::group_end() has no ccl::group_start() on this thread");
    if (--open.depth > 0) return;
    const std::unique_ptr<detail::group> ended(open.outermost);
    open.outermost = nullptr;
    ended->end();
}

OXCCL_END_NAMESPACE
