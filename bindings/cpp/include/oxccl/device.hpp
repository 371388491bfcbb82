// Communication from inside an application's own kernels, in SYCL or CUDA. It needs C++17.
//
// A kernel takes by value an onecclDevComm_t from oxcclDevCommCreate, and windows of device memory from
// onecclCommWindowRegister. A peer is any rank of the communicator, on any host. Offsets are in bytes.
//
// All the threads of a group make a call together, with the same arguments. A group is a Thread, a Warp or a Block.
// One group at a time may use a barrier, or a signal of one peer.
//
// If the communicator fails, a wait lasts until the program aborts or destroys it, and then returns false. Without
// NDEBUG, arguments are checked, and a bad one fails the communicator.
#pragma once

#include "device/flags.hpp"

namespace oxccl::device {

struct Thread {
    OXCCL_DEVICE int thread_rank() const { return 0; }
    OXCCL_DEVICE int size() const { return 1; }
    OXCCL_DEVICE void sync() const {}
    OXCCL_DEVICE bool all(bool condition) const { return condition; }
};

OXCCL_DEVICE int rank(const onecclDevComm_t &comm) { return detail::open(comm).rank; }
OXCCL_DEVICE int size(const onecclDevComm_t &comm) { return detail::open(comm).size; }

// The address of `count` elements in the part of `peer`, or null if the peer is on another host.
template <typename T>
OXCCL_DEVICE T *peer_pointer(const onecclDevComm_t &comm, onecclWindow_t window, int peer, size_t offset = 0,
                             size_t count = 1) {
    if (!detail::check_range(detail::open(comm), window, peer, offset, count * sizeof(T)))
        return nullptr;
    char *start = detail::part_of(window, peer).address;
    return start ? reinterpret_cast<T *>(start + offset) : nullptr;
}

// Copies from this rank's part of one window to the peer's part of another, or of the same. The source must not change
// before a flush or a barrier, or the peer's answer to a later signal.
template <typename Group>
OXCCL_DEVICE void put(const Group &group, const onecclDevComm_t &comm, int peer, onecclWindow_t to, size_t to_offset,
                      onecclWindow_t from, size_t from_offset, size_t bytes) {
    detail::transfer(group, detail::open(comm), detail::PUT, peer, to, to_offset, from, from_offset, bytes);
}

// Copies from the peer's part to this rank's. The data is there after a flush or a barrier.
template <typename Group>
OXCCL_DEVICE void get(const Group &group, const onecclDevComm_t &comm, int peer, onecclWindow_t to, size_t to_offset,
                      onecclWindow_t from, size_t from_offset, size_t bytes) {
    detail::transfer(group, detail::open(comm), detail::GET, peer, from, from_offset, to, to_offset, bytes);
}

// Gives the peer a signal, which follows the group's stores, and its puts and gets with that peer.
template <typename Group>
OXCCL_DEVICE void signal(const Group &group, const onecclDevComm_t &handle, int peer, int index = 0) {
    using namespace detail;
    const Comm comm = open(handle);
    group.sync();
    if (group.thread_rank() == 0 && check_peer(comm, peer) && check_index(comm, BAD_SIGNAL, index, comm.signals))
        detail::raise(comm, peer, index);
}

// Waits for `count` more of the peer's signals.
template <typename Group>
[[nodiscard]] OXCCL_DEVICE bool wait(const Group &group, const onecclDevComm_t &handle, int peer, int index = 0,
                                     uint32_t count = 1) {
    using namespace detail;
    const Comm comm = open(handle);
    return group.all(group.thread_rank() != 0 ||
                     (check_peer(comm, peer) && check_index(comm, BAD_SIGNAL, index, comm.signals) &&
                      await_signals(comm, peer, index, count)));
}

// Waits until the group's puts and gets have been written.
template <typename Group> [[nodiscard]] OXCCL_DEVICE bool flush(const Group &group, const onecclDevComm_t &comm) {
    group.sync();
    return group.all(group.thread_rank() != 0 || (detail::release(), detail::flush_proxy(detail::open(comm))));
}

// Waits for a group of every rank. Each then sees the stores, puts and gets that any of them made before.
template <typename Group>
[[nodiscard]] OXCCL_DEVICE bool barrier(const Group &group, const onecclDevComm_t &handle, int index = 0) {
    using namespace detail;
    const Comm comm = open(handle);
    if (!check_index(comm, BAD_BARRIER, index, comm.barriers))
        return false;
    arrive(group, comm, index);
    return group.all(await_all(group, comm, index));
}

} // namespace oxccl::device
