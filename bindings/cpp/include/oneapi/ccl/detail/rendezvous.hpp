// How a process's ranks get an id from a store, and join the others.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "../group.hpp"
#include "../kvs.hpp"

OXCCL_BEGIN_NAMESPACE
namespace detail {

inline shared_comm adopt(onecclComm_t comm) { return comm ? shared_comm(comm, onecclCommDestroy) : nullptr; }

class rendezvous {
public:
    rendezvous(int size, std::vector<int> ranks) : size_(size), ranks_(std::move(ranks)) {
        require_no_group("cannot create a communicator while a group is open");
        if (ranks_.empty()) throw invalid_argument("this process has been given no ranks");
        // Checked here, before a record is written for each rank.
        if (size > max_ranks)
            throw invalid_argument("a communicator has at most " + std::to_string(max_ranks) + " ranks");
        for (const int rank : ranks_) {
            const std::string name = "rank " + std::to_string(rank);
            if (rank < 0 || rank >= size) {
                throw invalid_argument(name + " is not among the " + std::to_string(size) + " ranks");
            }
            if (std::count(ranks_.begin(), ranks_.end(), rank) > 1) {
                throw invalid_argument(name + " has been given twice");
            }
        }
    }

    // A communicator for each of the ranks, in their order.
    std::vector<shared_comm> through(kvs_interface* store) const {
        if (!store) throw invalid_argument("the key-value store is a null pointer");
        // Other processes may share the store, and know nothing of this communicator.
        if (size_ == 1) return join(fresh_id());
        if (const auto chain = store->built_in_chain()) return through(*chain);
        try {
            return join(share_id(*store));
        } catch (const holds_no_records& forwarded) {
            return through(*forwarded.chain);
        }
    }

private:
    std::vector<shared_comm> through(id_chain& chain) const {
        const id_text used = chain.current();
        auto comms = join(used);
        std::vector<id_text> next(comms.size());
        for (std::size_t i = 0; i < comms.size(); ++i) {
            if (ranks_[i] == 0) next[i] = fresh_id();
        }
        group together;
        for (std::size_t i = 0; i < comms.size(); ++i) {
            check(
                onecclBroadcast(&next[i], &next[i], sizeof(id_text), onecclChar, 0, comms[i].get(), nullptr));
        }
        together.end();
        chain.advance(used, next.front());
        return comms;
    }

    // Rank 0 leaves a record for each other rank, which removes it before it joins. So the store is clean
    // again when any rank returns, and can serve the next communicator.
    id_text share_id(kvs_interface& store) const {
        const auto is_here = [this](int rank) { return std::count(ranks_.begin(), ranks_.end(), rank) > 0; };
        id_text id = {};
        if (is_here(0)) {
            id = fresh_id();
            const std::vector<char> record(id.data(), id.data() + std::strlen(id.data()));
            for (int rank = 1; rank < size_; ++rank) {
                if (!is_here(rank)) store.set(key(rank), record);
            }
            return id;
        }
        for (const int rank : ranks_) {
            const std::vector<char> record = await(store, key(rank));
            std::copy_n(record.begin(), std::min(record.size(), id.size()), id.begin());
            store.set(key(rank), {});
        }
        return id;
    }

    std::string key(int rank) const {
        return "oxccl1_id_for_" + std::to_string(rank) + "_of_" + std::to_string(size_);
    }

    static std::vector<char> await(kvs_interface& store, const std::string& name) {
        using namespace std::chrono;
        std::uint64_t timeout_ms = 0;
        check(oxcclGetTimeout(&timeout_ms));
        steady_clock::duration awake{};
        for (auto last = steady_clock::now();;) {
            std::vector<char> record = store.get(name);
            if (!record.empty()) return record;
            // A longer gap means that this process was suspended.
            const auto now = steady_clock::now();
            awake += std::min<steady_clock::duration>(now - last, milliseconds(400));
            last = now;
            const auto waited = duration_cast<milliseconds>(awake);
            if (static_cast<std::uint64_t>(waited.count()) >= timeout_ms) {
                throw exception("rank 0 has not put \"" + name + "\" in the key-value store within " +
                                std::to_string(timeout_ms) + " ms (OXCCL_TIMEOUT)");
            }
            std::this_thread::sleep_for(std::min(milliseconds(1) + waited / 8, milliseconds(200)));
        }
    }

    std::vector<shared_comm> join(const id_text& text) const {
        onecclUniqueId id = {};
        std::copy(text.begin(), text.end(), id.data);
        std::vector<onecclComm_t> handles(ranks_.size());
        // In a group the ranks join concurrently, and its end reports their errors.
        check(onecclGroupStart());
        for (std::size_t i = 0; i < ranks_.size(); ++i) {
            onecclCommInitRank(&handles[i], static_cast<std::size_t>(size_), id, ranks_[i]);
        }
        const onecclResult_t result = onecclGroupEnd();
        std::vector<shared_comm> comms;
        for (const onecclComm_t handle : handles) comms.push_back(adopt(handle));
        check(result);
        return comms;
    }

    static constexpr int max_ranks = 16384;

    int size_;
    std::vector<int> ranks_;
};

}  // namespace detail
OXCCL_END_NAMESPACE
