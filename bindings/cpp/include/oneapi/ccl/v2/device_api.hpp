// oneCCL's API for SYCL kernels, on the values from onecclDevCommCreate and onecclCommWindowRegister.
//
// The load-store accessible (LSA) team is the ranks of this host. Unlike Intel's, these barriers end when the
// communicator has failed and been aborted, and a barrier of the world works between hosts.
#pragma once

#include <oneapi/ccl/v2/types.h>

#ifdef SYCL_LANGUAGE_VERSION

#include <type_traits>

#include "../../../oxccl/device.hpp"

// The work-items that make a call together.

struct onecclCoopWorkItem : oxccl::device::Thread {
    constexpr int size() const { return 1; }
    constexpr int num_threads() const { return 1; }
};

struct onecclCoopSubGroup : oxccl::device::Warp {
    onecclCoopSubGroup(const sycl::nd_item<1> &item) : Team(item.get_sub_group()) {}
    int num_threads() const { return size(); }
    const sycl::sub_group &get() const { return group_; }
};

struct onecclCoopWorkGroup : oxccl::device::Block {
    onecclCoopWorkGroup(const sycl::nd_item<1> &item) : Team(item.get_group()) {}
    int num_threads() const { return size(); }
};

struct onecclTeamTagWorld {};
struct onecclTeamTagLsa {};

inline int onecclLsaRank(const onecclDevComm_t &comm) { return oxccl::device::detail::open(comm).local_rank; }
inline int onecclLsaSize(const onecclDevComm_t &comm) { return oxccl::device::detail::open(comm).local_size; }

// Each is null if there is no such peer on this host, or no such byte in its part. The last two need that byte in
// every part on this host.

inline void *onecclGetPeerPointer(onecclWindow_t window, size_t offset, int peer) {
    using namespace oxccl::device::detail;
    if (!window || uint32_t(peer) >= uint32_t(open(window)->size))
        return nullptr;
    const Part part = part_of(window, peer);
    return part.address && offset < part.bytes ? part.address + offset : nullptr;
}

inline void *onecclGetLsaPointer(onecclWindow_t window, size_t offset, int lsa_peer) {
    const auto *known = oxccl::device::detail::open(window);
    const bool exists = known && uint32_t(lsa_peer) < uint32_t(known->local_size) && offset < known->bytes;
    return exists ? known->pointers[lsa_peer] + offset : nullptr;
}

inline void *onecclGetLocalPointer(onecclWindow_t window, size_t offset) {
    return window ? onecclGetLsaPointer(window, offset, oxccl::device::detail::open(window)->local_rank) : nullptr;
}

// A barrier of one group on each rank of a team. Every order acts as acq_rel.
template <typename Coop> class onecclLsaBarrierSession {
  public:
    template <typename Tag>
    onecclLsaBarrierSession(Coop, const onecclDevComm_t &comm, Tag, uint32_t index)
        : comm_(oxccl::device::detail::open(comm)), index_(index),
          spans_hosts_(std::is_same_v<Tag, onecclTeamTagWorld> && comm_.size != comm_.local_size) {
        using namespace oxccl::device::detail;
        is_valid_ = check_index(comm_, BAD_BARRIER, index_, comm_.barriers);
    }
    onecclLsaBarrierSession(const onecclLsaBarrierSession &) = delete;
    onecclLsaBarrierSession &operator=(const onecclLsaBarrierSession &) = delete;

    void arrive(Coop coop, sycl::memory_order = sycl::memory_order::acq_rel) {
        using namespace oxccl::device::detail;
        if (!is_valid_)
            return;
        if (spans_hosts_)
            return oxccl::device::detail::arrive(coop, comm_, index_);
        coop.sync();
        for_each_peer(coop, [&](int peer, uint32_t epoch) {
            release();
            store(local_flag(comm_, peer, comm_.local_rank, index_), epoch);
        });
        coop.sync();
    }

    void wait(Coop coop, sycl::memory_order = sycl::memory_order::acq_rel) {
        using namespace oxccl::device::detail;
        if (!is_valid_)
            return;
        if (spans_hosts_) {
            await_all(coop, comm_, index_);
        } else {
            for_each_peer(coop, [&](int peer, uint32_t epoch) {
                const int rank = comm_.rank - comm_.local_rank + peer;
                await(comm_, local_flag(comm_, comm_.local_rank, peer, index_), epoch, rank);
            });
            coop.sync();
            if (coop.thread_rank() == 0)
                add(&comm_.epochs[index_], 1);
        }
        coop.sync();
    }

    void sync(Coop coop, sycl::memory_order order = sycl::memory_order::acq_rel) {
        arrive(coop, order);
        wait(coop, order);
    }

  private:
    // Gives this work-item's share of the other ranks of the host, each with the epoch that is under way.
    template <typename Visit> void for_each_peer(Coop coop, Visit visit) const {
        for (int peer = coop.thread_rank(); peer < comm_.local_size; peer += coop.size())
            if (peer != comm_.local_rank)
                visit(peer, oxccl::device::detail::add(&comm_.epochs[index_], 0) + 1);
    }

    oxccl::device::detail::Comm comm_;
    int index_;
    bool spans_hosts_, is_valid_;
};

// Sums `count` elements at `offset` of each part on this host, in rank order. Floats of 16 bits are rounded once.
template <typename T, int UNROLL = 4, typename Coop>
void onecclLsaReduceSum(Coop coop, onecclWindow_t window, size_t offset, T *dst, int count,
                        const onecclDevComm_t &dev_comm) {
    using namespace oxccl::device::detail;
    using Sum = std::conditional_t<sizeof(T) == 2 && !std::is_integral_v<T>, float, T>;
    const Comm comm = open(dev_comm);
    const int first = comm.rank - comm.local_rank, end = first + comm.local_size;
    for (int rank = first; rank < end; rank++)
        if (count <= 0 || !check_range(comm, window, rank, offset, count * sizeof(T)))
            return;
    // Each work-item has UNROLL loads under way, and neighbours load neighbouring elements.
    for (int64_t start = coop.thread_rank(); start < count; start += UNROLL * coop.size()) {
        Sum sums[UNROLL];
        for (int rank = first; rank < end; rank++) {
            const T *source = reinterpret_cast<const T *>(part_of(window, rank).address + offset);
#pragma unroll
            for (int lane = 0; lane < UNROLL; lane++)
                if (const int64_t at = start + lane * coop.size(); at < count)
                    sums[lane] = rank == first ? Sum(source[at]) : Sum(sums[lane] + Sum(source[at]));
        }
#pragma unroll
        for (int lane = 0; lane < UNROLL; lane++)
            if (const int64_t at = start + lane * coop.size(); at < count)
                dst[at] = T(sums[lane]);
    }
}

#endif
