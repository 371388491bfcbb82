// The pending work behind an event.
#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "../stream.hpp"

OXCCL_BEGIN_NAMESPACE
namespace detail {

using shared_comm = std::shared_ptr<onecclComm>;

// Work that starts when its group ends. It keeps its outcome, and any thread may wait for it or test it.
class pending : public completion {
public:
    void wait() final {
        std::lock_guard<std::mutex> lock(mutex_);
        settle();
    }

    bool test() final {
        // The lock is held while another thread waits, and the work then counts as not done.
        std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
        if (!lock || stage_ == stage::deferred || (stage_ == stage::running && !is_done())) return false;
        settle();
        return true;
    }

    bool is_deferred() {
        std::lock_guard<std::mutex> lock(mutex_);
        return stage_ == stage::deferred;
    }

    // Keeps memory that the work reads, until it is done.
    void keep(std::shared_ptr<void> memory) { kept_.push_back(std::move(memory)); }

    // Its group has ended, with this error or none.
    void start(const std::exception_ptr& failure) {
        std::lock_guard<std::mutex> lock(mutex_);
        failure_ = failure;
        stage_ = stage::running;
    }

protected:
    bool is_running() const { return stage_ == stage::running; }
    bool keeps_memory() const { return !kept_.empty(); }

    void leak_memory() {
        if (keeps_memory()) new std::vector<std::shared_ptr<void>>(std::move(kept_));
    }

    static exception too_early() {
        return exception("this call starts at ccl::group_end(), so nothing can wait for it before that");
    }

private:
    enum class stage { deferred, running, done };

    virtual bool is_done() = 0;
    // Waits, and throws the work's error. It is called once.
    virtual void finish() = 0;

    void settle() {
        if (stage_ == stage::deferred) throw too_early();
        if (stage_ == stage::running) {
            stage_ = stage::done;
            try {
                finish();
            } catch (...) {
                if (!failure_) failure_ = std::current_exception();
            }
            kept_.clear();
        }
        if (failure_) std::rethrow_exception(failure_);
    }

    std::mutex mutex_;
    stage stage_ = stage::deferred;
    std::exception_ptr failure_;
    std::vector<std::shared_ptr<void>> kept_;
};

// All of one group's calls on host memory.
class host_calls final : public pending {
public:
    // Waits, since the buffers may be about to be freed. The library logs any error, and later calls throw
    // it.
    ~host_calls() override {
        if (is_running() && request_) oxcclRequestWait(request_);
    }

    onecclResult_t end_group() { return oxcclGroupEndAsync(&request_); }

    void* native() override { return nullptr; }

private:
    bool is_done() override {
        int done = 1;
        if (request_) check(oxcclRequestTest(request_, &done));
        return done != 0;
    }

    void finish() override {
        if (request_) check(oxcclRequestWait(request_));
    }

    // None if the group waited for its calls itself.
    oxcclRequest_t request_ = nullptr;
};

// One call in a SYCL queue.
class queued_call final : public pending {
public:
    queued_call(shared_comm comm, std::shared_ptr<queue> on_queue)
        : comm_(std::move(comm)), queue_(std::move(on_queue)) {}

    ~queued_call() override {
        try {
            if (keeps_memory() && end_) end_->wait();
        } catch (...) {
            // The queue has failed, and its next user will get the error.
        }
    }

    // The call is now the last work in its queue.
    void mark_end() { end_ = queue_->mark(); }

    void* native() override {
        if (!end_) throw too_early();
        return end_->native();
    }

private:
    bool is_done() override {
        return !end_ || end_->test() || onecclCommGetAsyncError(comm_.get()) != onecclSuccess;
    }

    // It polls, since a failed call stops its queue, and the event then never happens.
    void finish() override {
        using clock = std::chrono::steady_clock;
        for (const auto start = clock::now(); !is_done();) {
            const auto waited = clock::now() - start;
            if (waited < std::chrono::milliseconds(1)) {
                std::this_thread::yield();
            } else {
                std::this_thread::sleep_for(std::min<clock::duration>(waited / 16, std::chrono::milliseconds(1)));
            }
        }
        // Drop our reference: destroying the communicator is what releases a stopped queue, and this must not
        // delay that.
        const shared_comm comm = std::move(comm_);
        const onecclResult_t result = onecclCommGetAsyncError(comm.get());
        // Freeing memory may wait for the queue, which a failed call has stopped.
        if (result != onecclSuccess) leak_memory();
        check(result);
    }

    shared_comm comm_;
    std::shared_ptr<queue> queue_;
    std::shared_ptr<completion> end_;
};

}  // namespace detail
OXCCL_END_NAMESPACE
