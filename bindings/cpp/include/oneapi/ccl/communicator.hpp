// Communicators, and the ways to make them.
#pragma once

#include <utility>

#include "aliases.hpp"
#include "detail/rendezvous.hpp"
#include "detail/outputs.hpp"
#include "device.hpp"

OXCCL_BEGIN_NAMESPACE

// One rank. Copies are the same rank, which leaves when the last of them is destroyed.
class communicator {
public:
    communicator(detail::shared_comm comm, device own_device, context own_context)
        : comm_(std::move(comm)), device_(std::move(own_device)), context_(std::move(own_context)) {}

    int rank() const { return query(onecclCommUserRank); }
    int size() const { return query(onecclCommCount); }
    device get_device() const { return device_; }
    context get_context() const { return context_; }

    // A collective. Ranks of one colour form a communicator, ordered by key and then by their old rank.
    // ONECCL_SPLIT_NOCOLOR gets an empty one.
    communicator split(int color, int key) const {
        detail::require_no_group("cannot split a communicator while a group is open");
        onecclComm_t child = nullptr;
        detail::check(onecclCommSplit(handle(), color, key, &child, nullptr));
        return {detail::adopt(child), device_, context_};
    }

    communicator split(const comm_split_attr& attr) const {
        return split(attr.get<comm_split_attr_id::color>(), 0);
    }

    // An addition of oxccl's: the handle for the C API. It stays this object's to destroy.
    onecclComm_t handle() const {
        if (!comm_)
            throw invalid_argument("this communicator has been moved from, or was split with no colour");
        return comm_.get();
    }

private:
    friend class detail::call;

    int query(onecclResult_t (*getter)(onecclComm_t, int*)) const {
        int answer = 0;
        detail::check(getter(handle(), &answer));
        return answer;
    }

    detail::shared_comm comm_;
    std::shared_ptr<detail::outputs> outputs_ = std::make_shared<detail::outputs>();
    device device_;
    context context_;
};

// Joins as each of these ranks, and waits for the others. The result is in the order given.
inline vector_class<communicator> create_communicators(int size,
                                                       const vector_class<pair_class<int, device>>& devices,
                                                       const context& ctx,
                                                       const shared_ptr_class<kvs_interface>& store,
                                                       const comm_attr& = {}) {
    std::vector<int> ranks;
    for (const auto& entry : devices) ranks.push_back(entry.first);
    const auto joined = detail::rendezvous(size, std::move(ranks)).through(store.get());
    vector_class<communicator> comms;
    for (std::size_t i = 0; i < joined.size(); ++i) comms.emplace_back(joined[i], devices[i].second, ctx);
    return comms;
}

// A template, so that a list in braces means the vector.
template <class Device>
vector_class<communicator> create_communicators(int size, const map_class<int, Device>& devices,
                                                const context& ctx,
                                                const shared_ptr_class<kvs_interface>& store,
                                                const comm_attr& attr = {}) {
    const vector_class<pair_class<int, device>> listed(devices.begin(), devices.end());
    return create_communicators(size, listed, ctx, store, attr);
}

// Joins as `rank`, and waits for the others, which may be threads of this process.
inline communicator create_communicator(int size, int rank, const device& dev, const context& ctx,
                                        const shared_ptr_class<kvs_interface>& store,
                                        const comm_attr& attr = {}) {
    return create_communicators(size, {std::make_pair(rank, dev)}, ctx, store, attr).front();
}

inline communicator create_communicator(int size, int rank, const shared_ptr_class<kvs_interface>& store,
                                        const comm_attr& attr = {}) {
    return create_communicator(size, rank, create_device(), create_context(), store, attr);
}

// oneCCL's name for it when ranks are threads.
template <class... Arguments>
communicator create_communicatorExt(const Arguments&... arguments) {
    return create_communicator(arguments...);
}

inline communicator split_communicator(const communicator& comm, int color, int key) {
    return comm.split(color, key);
}

OXCCL_END_NAMESPACE
