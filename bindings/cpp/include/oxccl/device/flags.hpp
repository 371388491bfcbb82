// How kernels raise flags and wait for them, ask things of the proxy, and report their mistakes.
#pragma once

#include <oneapi/ccl/v2/types.h>

#include "abi.hpp"

#ifdef __CUDACC__
#include "cuda.hpp"
#else
#include "sycl.hpp"
#endif

namespace oxccl::device::detail {

#ifdef NDEBUG
constexpr bool IS_CHECKED = false;
#else
constexpr bool IS_CHECKED = true;
#endif

// A wait polls its own flag this often between two looks at the host's memory.
constexpr int PATIENCE = 256;
// The same for packets, which thousands of threads may wait for.
constexpr int PACKET_PATIENCE = 4096;

OXCCL_DEVICE Comm open(const onecclDevComm_t &handle) {
    Comm comm;
    __builtin_memcpy(&comm, &handle, sizeof comm);
    return comm;
}

OXCCL_DEVICE const Window *open(onecclWindow_t handle) { return static_cast<const Window *>(handle); }

OXCCL_DEVICE const Part &part_of(onecclWindow_t window, int rank) {
    return reinterpret_cast<const Part *>(open(window) + 1)[rank];
}

OXCCL_DEVICE bool is_on_one_host(const Comm &comm) { return comm.local_size == comm.size; }

// The index of `rank` on this host, or -1.
OXCCL_DEVICE int index_of(const Comm &comm, int rank) {
    return is_on_one_host(comm) ? rank : int(comm.counters[2 + rank]);
}

OXCCL_DEVICE uint32_t *sent_to(const Comm &comm, int peer, int slot) {
    return comm.counters + 2 + comm.size + 2 * (slot * comm.size + peer);
}

OXCCL_DEVICE uint32_t *awaited_from(const Comm &comm, int peer, int slot) { return sent_to(comm, peer, slot) + 1; }

OXCCL_DEVICE uint64_t *reports(const Comm &comm) { return reinterpret_cast<uint64_t *>(comm.mailbox + 1); }

// Counts wrap around.
OXCCL_DEVICE bool has_reached(const uint32_t *flag, uint32_t count) { return int32_t(load(flag) - count) >= 0; }

// Waits, and tells the host for how long it has waited for `peer`. Returns false once the host has said so.
template <typename Poll> OXCCL_DEVICE bool await(const Comm &comm, int peer, int patience, Poll has_come) {
    uint32_t start = 0;
    for (bool is_first = true;; is_first = false) {
        for (int polls = 0; polls < patience; polls++)
            if (has_come())
                return acquire(), true;
        // The host counts on a poll after each of these.
        const uint32_t now = load(&comm.mailbox->clock), is_released = load(&comm.mailbox->released);
        acquire();
        if (has_come())
            return acquire(), true;
        if (is_released)
            return false;
        start = is_first ? now : start;
        uint64_t *report = reports(comm) + peer;
        if (const uint32_t waited = now - start + 1; waited >= uint32_t(load(report)))
            store(report, uint64_t(now) << 32 | waited);
    }
}

OXCCL_DEVICE bool await(const Comm &comm, const uint32_t *flag, uint32_t count, int peer) {
    return await(comm, peer, PATIENCE, [=] { return has_reached(flag, count); });
}

// For a flag that the host writes.
OXCCL_DEVICE bool await_host(const Comm &comm, const uint32_t *flag, uint32_t count) {
    return await(comm, flag, count, comm.size);
}

OXCCL_DEVICE void write(Command *to, uint32_t number, const Command &command) {
    store(reinterpret_cast<uint64_t *>(&to->kind), uint64_t(command.peer) << 32 | command.kind);
    for (int word = 0; word < 2; word++)
        store(&to->theirs[word], command.theirs[word]), store(&to->ours[word], command.ours[word]);
    store(&to->bytes, command.bytes);
    release();
    store(&to->number, number);
}

// For one thread of a warp. Returns the command's number. It is dropped if the communicator has failed.
OXCCL_DEVICE uint32_t post(const Comm &comm, const Command &command) {
    const uint32_t number = add(&comm.counters[0], 1);
    if (await_host(comm, &comm.mailbox->done, number - COMMANDS))
        write(&comm.mailbox->commands[(number - 1) % COMMANDS], number, command);
    return number;
}

// Fails the communicator, and waits as any call does after that. It returns false.
OXCCL_DEVICE bool fault(const Comm &comm, Kind kind, int peer, uint64_t limit = 0, uint64_t value = 0,
                        uint64_t bytes = 0) {
    if (add(&comm.counters[1], 1) == 1)
        write(&comm.mailbox->fault, 1, {0, {}, kind, uint32_t(peer), {limit, value}, {}, bytes});
    await_host(comm, &comm.mailbox->released, 1);
    return false;
}

OXCCL_DEVICE bool check_peer(const Comm &comm, int peer) {
    return !IS_CHECKED || uint32_t(peer) < uint32_t(comm.size) || fault(comm, BAD_PEER, peer);
}

OXCCL_DEVICE bool check_index(const Comm &comm, Kind kind, int index, int count) {
    return !IS_CHECKED || uint32_t(index) < uint32_t(count) || fault(comm, kind, 0, count, index);
}

OXCCL_DEVICE bool check_range(const Comm &comm, onecclWindow_t window, int rank, size_t offset, size_t bytes) {
    if (!IS_CHECKED)
        return true;
    if (!window || reinterpret_cast<uint64_t>(window) >> 48 == HOST_WINDOW_TAG || open(window)->name != comm.name)
        return fault(comm, BAD_WINDOW, 0);
    if (!check_peer(comm, rank))
        return false;
    const Part part = part_of(window, rank);
    if (offset > part.bytes || bytes > part.bytes - offset)
        return fault(comm, BAD_RANGE, rank, part.bytes, offset, bytes);
    return part.address || bytes == 0 || index_of(comm, rank) < 0 || fault(comm, UNMAPPED, rank);
}

// Null after a fault.
OXCCL_DEVICE uint64_t *packet_at(const Comm &comm, onecclWindow_t window, int rank, size_t offset, size_t bytes) {
    if (!check_range(comm, window, rank, offset, bytes))
        return nullptr;
    char *part = part_of(window, rank).address;
    if (!part || (IS_CHECKED && reinterpret_cast<uintptr_t>(part + offset) % 16 != 0))
        return fault(comm, part ? MISALIGNED : UNMAPPED, rank, 0, offset), nullptr;
    return reinterpret_cast<uint64_t *>(part + offset);
}

// The flag that the rank at index `sender` of this host raises for the one at `receiver`.
OXCCL_DEVICE uint32_t *local_flag(const Comm &comm, int receiver, int sender, int row) {
    return comm.inboxes[receiver] + row * comm.local_size + sender;
}

// For one thread, after a barrier with those whose writes the signal is to follow.
OXCCL_DEVICE void raise(const Comm &comm, int peer, int slot) {
    if (const int index = index_of(comm, peer); index >= 0) {
        const uint32_t count = add(sent_to(comm, peer, slot), 1);
        uint32_t *flag = local_flag(comm, index, comm.local_rank, comm.barriers + slot);
        release();
        store(flag, count);
    } else {
        const uint64_t offset = sizeof(uint32_t) * (slot * comm.size + comm.rank);
        post(comm, {0, {}, SIGNAL, uint32_t(peer), {0, offset}, {}, 0});
    }
}

OXCCL_DEVICE bool await_signals(const Comm &comm, int peer, int slot, uint32_t count) {
    const int index = index_of(comm, peer);
    const uint32_t *flag = index >= 0 ? local_flag(comm, comm.local_rank, index, comm.barriers + slot)
                                      : reinterpret_cast<uint32_t *>(reports(comm) + comm.size + 1) +
                                            slot * comm.size + peer;
    return await(comm, flag, add(awaited_from(comm, peer, slot), count), peer);
}

// For one thread.
OXCCL_DEVICE bool flush_proxy(const Comm &comm) {
    return is_on_one_host(comm) || await_host(comm, &comm.mailbox->done, post(comm, {0, {}, FLUSH, 0, {}, {}, 0}));
}

// The first half of a barrier of all ranks.
template <typename Group> OXCCL_DEVICE void arrive(const Group &group, const Comm &comm, int index) {
    group.sync();
    if (!is_on_one_host(comm)) {
        // No rank may pass before this one's puts have been written, wherever they went.
        if (group.thread_rank() == 0 && flush_proxy(comm))
            for (int peer = 0; peer < comm.size; peer++)
                if (peer != comm.rank)
                    raise(comm, peer, comm.signals + index);
    } else {
        for (int peer = group.thread_rank(); peer < comm.size; peer += group.size())
            if (peer != comm.rank)
                raise(comm, peer, comm.signals + index);
    }
    // A device need not run one thread's stores while another of its group waits.
    group.sync();
}

// The second half, for this thread's share of the ranks.
template <typename Group> OXCCL_DEVICE bool await_all(const Group &group, const Comm &comm, int index) {
    bool is_well = true;
    for (int peer = group.thread_rank(); peer < comm.size; peer += group.size())
        is_well &= peer == comm.rank || await_signals(comm, peer, comm.signals + index, 1);
    return is_well;
}

template <typename Unit, typename Group>
OXCCL_DEVICE size_t copy_units(const Group &group, char *to, const char *from, size_t done, size_t bytes) {
    if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % sizeof(Unit) != 0)
        return done;
    const size_t units = bytes / sizeof(Unit);
    for (size_t unit = done / sizeof(Unit) + group.thread_rank(); unit < units; unit += group.size())
        __builtin_memcpy(__builtin_assume_aligned(to + unit * sizeof(Unit), sizeof(Unit)),
                         __builtin_assume_aligned(from + unit * sizeof(Unit), sizeof(Unit)), sizeof(Unit));
    return units * sizeof(Unit);
}

template <typename Group>
OXCCL_DEVICE void transfer(const Group &group, const Comm &comm, Kind kind, int peer, onecclWindow_t theirs,
                           size_t their_offset, onecclWindow_t ours, size_t our_offset, size_t bytes) {
    group.sync();
    if (!check_range(comm, theirs, peer, their_offset, bytes) || !check_range(comm, ours, comm.rank, our_offset, bytes))
        return;
    if (index_of(comm, peer) >= 0) {
        char *there = part_of(theirs, peer).address + their_offset;
        char *here = part_of(ours, comm.rank).address + our_offset;
        char *to = kind == PUT ? there : here, *from = kind == PUT ? here : there;
        size_t done = copy_units<Chunk>(group, to, from, 0, bytes);
        done = copy_units<uint32_t>(group, to, from, done, bytes);
        copy_units<char>(group, to, from, done, bytes);
    } else if (group.thread_rank() == 0) {
        const uint64_t there = open(theirs)->serial, here = open(ours)->serial;
        post(comm, {0, {}, kind, uint32_t(peer), {there, their_offset}, {here, our_offset}, bytes});
    }
}

} // namespace oxccl::device::detail
