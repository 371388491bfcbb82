// The host memory that a communicator's pending collectives write.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "pending.hpp"

OXCCL_BEGIN_NAMESPACE
namespace detail {

class outputs {
public:
    // Collectives run in order, so the latest stands for all those that it overlaps.
    void add(const void* buffer, std::size_t bytes, const std::shared_ptr<pending>& work) {
        if (bytes == 0) return;
        std::uintptr_t start = reinterpret_cast<std::uintptr_t>(buffer), end = start + bytes;
        std::lock_guard<std::mutex> lock(mutex_);
        auto next = by_end_.upper_bound(start);
        for (; next != by_end_.end() && next->second.start < end; next = by_end_.erase(next)) {
            if (next->second.work.expired()) continue;
            start = std::min(start, next->second.start);
            end = std::max(end, next->first);
        }
        by_end_.emplace_hint(next, end, output{start, work});
        if (by_end_.size() > prune_at_) prune();
    }

    // The calls that write any of these bytes, and may not have finished.
    std::vector<std::shared_ptr<pending>> writers_of(const void* buffer, std::size_t bytes) {
        const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(buffer);
        std::vector<std::shared_ptr<pending>> found;
        std::lock_guard<std::mutex> lock(mutex_);
        auto next = by_end_.upper_bound(start);
        for (; next != by_end_.end() && next->second.start < start + bytes; ++next) {
            if (const auto work = next->second.work.lock()) found.push_back(work);
        }
        return found;
    }

private:
    struct output {
        std::uintptr_t start;
        // A call whose events have all gone has finished.
        std::weak_ptr<pending> work;
    };

    void prune() {
        for (auto next = by_end_.begin(); next != by_end_.end();) {
            next = next->second.work.expired() ? by_end_.erase(next) : std::next(next);
        }
        prune_at_ = 2 * by_end_.size() + 16;
    }

    std::mutex mutex_;
    // No two overlap.
    std::map<std::uintptr_t, output> by_end_;
    std::size_t prune_at_ = 16;
};

}  // namespace detail
OXCCL_END_NAMESPACE
