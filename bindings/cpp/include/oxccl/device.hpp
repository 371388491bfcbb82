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

// The room in a window for a packet of a T, whose size is a multiple of 8.
template <typename T> constexpr size_t PACKET_BYTES = 2 * sizeof(T);

// One thread writes a value to a peer of this host, at a multiple of 16 bytes. Every 4 bytes travel with the tag, so a
// packet needs no signal, and is quicker than a put. It orders nothing else. The tag must differ from the last one there.
template <typename T>
OXCCL_DEVICE void put_packet(const onecclDevComm_t &comm, int peer, onecclWindow_t window, size_t offset, const T &value,
                             uint32_t tag) {
    static_assert(sizeof(T) % 8 == 0);
    uint64_t *packet = detail::packet_at(detail::open(comm), window, peer, offset, PACKET_BYTES<T>);
    const uint64_t high = uint64_t(tag) << 32;
    uint32_t words[sizeof(T) / 4];
    __builtin_memcpy(words, &value, sizeof value);
    if (!packet)
        return;
    for (size_t word = 0; word < sizeof(T) / 4; word += 2)
        detail::store_pair(packet + word, high | words[word], high | words[word + 1]);
}

// One thread waits for the peer's packet in this rank's part. Sync a group between its puts and its waits: a device
// need not run one thread while another waits.
template <typename T>
[[nodiscard]] OXCCL_DEVICE bool wait_packet(const onecclDevComm_t &handle, int peer, onecclWindow_t window, size_t offset,
                                            T &value, uint32_t tag) {
    using namespace detail;
    static_assert(sizeof(T) % 8 == 0);
    const Comm comm = open(handle);
    const uint64_t *packet = packet_at(comm, window, comm.rank, offset, PACKET_BYTES<T>);
    return packet && check_peer(comm, peer) && await(comm, peer, PACKET_PATIENCE, [&] {
        uint64_t tagged[sizeof(T) / 4];
        uint32_t words[sizeof(T) / 4];
        bool has_come = true;
        for (size_t word = 0; word < sizeof(T) / 4; word += 2)
            load_pair(packet + word, tagged + word);
        for (size_t word = 0; word < sizeof(T) / 4; word++)
            words[word] = uint32_t(tagged[word]), has_come &= tagged[word] >> 32 == tag;
        __builtin_memcpy(static_cast<void *>(&value), words, sizeof value);
        return has_come;
    });
}

} // namespace oxccl::device
