// What the library gives kernels. Programs are compiled with these layouts, so they change only with the SONAME.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace oxccl::device::detail {

// An onecclDevComm_t. A slot is a signal, or after those a barrier of all ranks.
struct Comm {
    int32_t rank, size, local_rank, local_size;
    // For each rank of this host, in its memory: a flag for each of oneCCL's barriers and each rank of this host, and
    // then the same for each slot. A flag has one writer, and only its owner polls it.
    uint32_t *const *inboxes;
    int32_t barriers, signals;
    // How often each of oneCCL's barriers has been passed.
    uint32_t *epochs;
    // The commands and the faults so far; each rank's index on this host, or -1; and for each slot and each rank, the
    // signals that have been sent and awaited.
    uint32_t *counters;
    struct Mailbox *mailbox;
    uint64_t name;
};

// What an onecclWindow_t of a GPU's memory points to. A Part for each rank follows.
struct Window {
    // For each rank of this host.
    char *const *pointers;
    uint64_t pointer_count;
    // The least that any of those has.
    uint64_t bytes;
    int32_t local_rank, world_rank, local_size, size;
    uint64_t name, serial;
};

struct Part {
    // Null unless this GPU can use it.
    char *address;
    uint64_t bytes;
};

// The top 16 bits of the handle of any other window.
constexpr uint64_t HOST_WINDOW_TAG = 0xc7;

enum Kind : uint32_t {
    PUT = 1, GET, SIGNAL, FLUSH,
    BAD_PEER, BAD_SIGNAL, BAD_BARRIER, BAD_RANGE, UNMAPPED, MISALIGNED, BAD_WINDOW
};

struct Command {
    // From 1. It is written last.
    uint32_t number, padding[3];
    uint32_t kind, peer;
    // A window's serial number and an offset, at the peer and here. For a fault, the limit and what has broken it.
    uint64_t theirs[2], ours[2];
    uint64_t bytes;
};

constexpr uint32_t COMMANDS = 64;

// In pinned memory. A report of a wait for each rank follows, and one for other waits; and then for each slot and each
// rank, the flag of signals from another host.
struct Mailbox {
    // The host writes these: milliseconds, that waits are to fail, and how many commands have been carried out.
    uint32_t clock, released, done, padding[13];
    Command fault, commands[COMMANDS];
};

static_assert(sizeof(Comm) == 64 && sizeof(Window) == 56 && sizeof(Mailbox) == 64 * (2 + COMMANDS));

} // namespace oxccl::device::detail
