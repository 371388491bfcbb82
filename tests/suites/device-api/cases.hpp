// The tests of <oxccl/device.hpp>, for any kind of GPU. Whoever includes this defines first:
//
// - KERNEL, which goes after the captures of a lambda that runs on the GPU;
// - Gpu, made from a rank, with stream(), allocate(), allocate_pinned(), copy(), launch() of one block,
//   and finish().
#pragma once

#include <oxccl.h>
#include <oxccl/device.hpp>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

namespace dev = oxccl::device;

#define CHECK(truth) ((truth) ? (void)0 : (fprintf(stderr, "%s, line %d: not %s (%s)\n", __func__, __LINE__, #truth, \
                                                   onecclGetLastError(nullptr)), _exit(1)))
#define OK(call) CHECK((call) == onecclSuccess)
#define FAILS(call, result, cause) CHECK((call) == (result) && strstr(onecclGetLastError(nullptr), cause))

struct Rank {
    onecclComm_t comm;
    int rank, size, next, previous;
    Gpu &gpu;
    onecclDevComm_t kernels = {};

    Rank(onecclComm_t comm, Gpu &gpu) : comm(comm), gpu(gpu) {
        OK(onecclCommUserRank(comm, &rank));
        OK(onecclCommCount(comm, &size));
        next = (rank + 1) % size, previous = (rank + size - 1) % size;
    }

    void meet() const { OK(oxcclBarrier(comm, nullptr)); }
    void create(int barriers, int signals) { OK(oxcclDevCommCreate(comm, barriers, signals, gpu.stream(), &kernels)); }
};

// Zeroed elements in a window. They are never freed, since that may wait for other ranks' kernels.
template <typename T> struct Buffer {
    Rank &r;
    size_t count;
    T *data;
    onecclWindow_t window;

    Buffer(Rank &r, size_t count, int flags = 0) : r(r), count(count), data((T *)r.gpu.allocate(count * sizeof(T))) {
        write(std::vector<T>(count));
        OK(onecclCommWindowRegister(r.comm, data, count * sizeof(T), &window, onecclWindowFlags_t(flags)));
    }

    void write(const std::vector<T> &values) { r.gpu.copy(data, values.data(), count * sizeof(T)); }

    std::vector<T> read() const {
        std::vector<T> values(count);
        r.gpu.copy(values.data(), data, count * sizeof(T));
        return values;
    }
};

inline std::vector<uint8_t> pattern(int rank, size_t bytes) {
    std::vector<uint8_t> values(bytes);
    for (size_t i = 0; i < bytes; i++)
        values[i] = 1 + (i + i / 251 + 7 * rank) % 255;
    return values;
}

struct Range {
    size_t to, from, bytes;
};

// Every width of copy, and more than a message between hosts. The bytes around each range must stay as they were.
inline void puts_and_gets(Rank &r) {
    constexpr size_t BYTES = 300000;
    Buffer<uint8_t> source(r, BYTES), by_put(r, BYTES), by_get(r, BYTES), seen(r, BYTES);
    source.write(pattern(r.rank, BYTES));
    const Range ranges[] = {{16, 32, BYTES - 41}, {4, 8, 1003}, {1, 2, 777}, {BYTES, BYTES, 0}};
    for (const auto range : ranges) {
        by_put.write(std::vector<uint8_t>(BYTES)), by_get.write(std::vector<uint8_t>(BYTES));
        r.meet();
        r.gpu.launch([range, comm = r.kernels, next = r.next, previous = r.previous, source = source.window,
                      by_put = by_put.window, by_get = by_get.window, seen = seen.data] KERNEL(dev::Block block) {
            dev::put(block, comm, next, by_put, range.to, source, range.from, range.bytes);
            dev::signal(block, comm, next, 1);
            dev::get(block, comm, previous, by_get, range.to, source, range.from, range.bytes);
            if (!dev::wait(block, comm, previous, 1) || !dev::flush(block, comm))
                return;
            // The kernel itself must see both, and not only the host after it.
            const uint8_t *put = dev::peer_pointer<uint8_t>(comm, by_put, dev::rank(comm), 0, BYTES);
            const uint8_t *got = dev::peer_pointer<uint8_t>(comm, by_get, dev::rank(comm), 0, BYTES);
            for (size_t i = block.thread_rank(); i < BYTES; i += block.size())
                seen[i] = put[i] == got[i] ? put[i] : 0;
        });
        r.gpu.finish();
        std::vector<uint8_t> expected(BYTES);
        memcpy(expected.data() + range.to, pattern(r.previous, BYTES).data() + range.from, range.bytes);
        CHECK(seen.read() == expected && by_put.read() == expected && by_get.read() == expected);
        r.meet();
    }
}

// More signals than the proxy's queue holds, with no wait between them; and then a launch that goes on counting.
inline void signals_count(Rank &r) {
    constexpr int COUNT = 100;
    Buffer<int> source(r, COUNT), target(r, COUNT), wrong(r, 1);
    for (int launch = 1; launch <= 2; launch++) {
        source.write(std::vector<int>(COUNT, launch * 10 + r.rank));
        r.meet();
        r.gpu.launch([launch, comm = r.kernels, next = r.next, previous = r.previous, source = source.window,
                      target = target.window, got = target.data, wrong = wrong.data] KERNEL(dev::Block block) {
            if (block.thread_rank() != 0)
                return;
            for (size_t i = 0; i < COUNT; i++) {
                dev::put(dev::Thread(), comm, next, target, i * sizeof(int), source, i * sizeof(int), sizeof(int));
                dev::signal(dev::Thread(), comm, next);
            }
            for (int i = 9; i < COUNT; i += 10)
                *wrong += !dev::wait(dev::Thread(), comm, previous, 0, 10) || got[i] != launch * 10 + previous;
            *wrong += !dev::flush(dev::Thread(), comm);
        });
        r.gpu.finish();
        CHECK(wrong.read()[0] == 0 && target.read() == std::vector<int>(COUNT, launch * 10 + r.previous));
    }
    r.meet();
}

// After the barrier, a rank gets from a second what a third has put there. One rank comes late.
inline void barriers_order_third_parties(Rank &r) {
    Buffer<int> cells(r, 4);
    r.meet();
    usleep(r.rank == 0 ? 30000 : 0);
    r.gpu.launch([comm = r.kernels, window = cells.window, own = cells.data] KERNEL(dev::Block block) {
        const int rank = dev::rank(comm), size = dev::size(comm);
        for (int round = 1; round <= 5; round++) {
            if (block.thread_rank() == 0)
                own[0] = 100 * round + rank;
            dev::put(block, comm, (rank + 1) % size, window, sizeof(int), window, 0, sizeof(int));
            bool is_well = dev::barrier(block, comm, 1);
            dev::get(block, comm, (rank + 2) % size, window, 2 * sizeof(int), window, sizeof(int), sizeof(int));
            is_well &= dev::barrier(block, comm, round % 2);
            if (block.thread_rank() == 0)
                own[3] += is_well && own[2] == 100 * round + (rank + 1) % size;
        }
    });
    r.gpu.finish();
    CHECK(cells.read()[3] == 5);
    r.meet();
}

inline void peer_pointers(Rank &r) {
    Buffer<int> cells(r, r.size), has_pointer(r, r.size);
    r.meet();
    r.gpu.launch([comm = r.kernels, window = cells.window, has_pointer = has_pointer.data] KERNEL(dev::Block block) {
        for (int peer = block.thread_rank(); peer < dev::size(comm); peer += block.size())
            if (int *cell = dev::peer_pointer<int>(comm, window, peer, dev::rank(comm) * sizeof(int)))
                *cell = has_pointer[peer] = 1;
        (void)dev::barrier(block, comm);
    });
    r.gpu.finish();
    for (int peer = 0; peer < r.size; peer++) {
        void *pointer;
        OK(onecclGetPeerDevicePointer(cells.window, 0, peer, &pointer));
        CHECK(has_pointer.read()[peer] == !!pointer && cells.read()[peer] == !!pointer);
    }
    r.meet();
    OK(onecclCommWindowDeregister(r.comm, cells.window));
    FAILS(onecclCommWindowDeregister(r.comm, cells.window), onecclInvalidArgument, "not a live window");
}

// Each thread trades packets with its twin on the other of ranks 0 and 1. Rank 0 comes late.
inline void packets(Rank &r) {
    struct Value {
        uint32_t rank, round, thread, zero;
    };
    constexpr int THREADS = 256, ROUNDS = 4;
    constexpr size_t BYTES = dev::PACKET_BYTES<Value>;
    Buffer<uint8_t> inbox(r, 2 * THREADS * BYTES);
    Buffer<int> right(r, THREADS + 1);
    r.meet();
    usleep(r.rank == 0 ? 30000 : 0);
    if (r.rank < 2)
        r.gpu.launch([comm = r.kernels, inbox = inbox.window, right = right.data] KERNEL(dev::Block block) {
            const uint32_t rank = dev::rank(comm), peer = 1 - rank, thread = block.thread_rank();
            for (uint32_t round = 1; round <= ROUNDS; round++) {
                const size_t offset = (round % 2 * THREADS + thread) * BYTES;
                Value got;
                dev::put_packet(comm, peer, inbox, offset, Value{rank, round, thread, 0}, round);
                block.sync();
                right[thread] += dev::wait_packet(comm, peer, inbox, offset, got, round) && got.rank == peer &&
                                 got.round == round && got.thread == thread && got.zero == 0;
            }
            right[THREADS] = block.size();
        });
    r.gpu.finish();
    const std::vector<int> counts = right.read();
    CHECK(r.rank >= 2 || (counts[THREADS] > 0 && std::count(&counts[0], &counts[THREADS], ROUNDS) == counts[THREADS]));
    r.meet();
}

inline void the_host_puts_into_device_memory(Rank &r) {
    constexpr size_t BYTES = 1000;
    Buffer<uint8_t> source(r, BYTES), target(r, 2 * BYTES, OXCCL_WINDOW_ONE_SIDED);
    std::vector<uint8_t> own = pattern(r.rank, BYTES), expected = pattern(r.previous, BYTES), back(BYTES);
    source.write(own);
    OK(oxcclPut(own.data(), BYTES, r.next, target.window, 0, r.comm));
    OK(oxcclPut(source.data, BYTES, r.next, target.window, BYTES, r.comm));
    OK(oxcclSignal(r.next, 0, r.comm));
    OK(oxcclWaitSignal(r.previous, 0, 1, r.comm));
    const std::vector<uint8_t> got = target.read();
    CHECK(!memcmp(&got[0], &expected[0], BYTES) && !memcmp(&got[BYTES], &expected[0], BYTES));
    OK(oxcclGet(back.data(), BYTES, r.next, target.window, BYTES, r.comm));
    CHECK(back == own);
    r.meet();
}

inline void bad_requirements_are_refused(Rank &r) {
    onecclDevComm_t made;
    void *stream = r.gpu.stream();
    FAILS(oxcclDevCommCreate(r.comm, 1 << 20, 0, stream, &made), onecclInvalidArgument, "together, not 1048576 and 0");
    FAILS(oxcclDevCommCreate(r.comm, 1, -1, stream, &made), onecclInvalidArgument, "together, not 1 and -1");
    FAILS(oxcclDevCommCreate(r.comm, r.rank, 0, stream, &made), onecclInvalidArgument, "but rank 1 for 1 and 0");
    FAILS(onecclDevCommDestroy(r.comm, &made), onecclInvalidArgument, "not a live device communicator");
}

// Rank 1 is done with its own, and the others' kernels still write its inbox.
inline void a_signal_may_follow_the_peers_destroy(Rank &r) {
    if (r.rank == 1)
        OK(onecclDevCommDestroy(r.comm, &r.kernels));
    r.meet();
    if (r.rank == 1)
        return;
    r.gpu.launch([comm = r.kernels] KERNEL(dev::Block block) { dev::signal(block, comm, 1); });
    r.gpu.finish();
    OK(onecclDevCommDestroy(r.comm, &r.kernels));
}

enum Mistake { NO_SIGNAL, LEFT, NO_PACKET, MISALIGNED, PEER, SIGNAL, BARRIER, RANGE, WINDOW };

// Rank 0's kernel makes a mistake. It stops its stream until the abort, and its call then returns false.
inline void a_mistake_fails(Rank &parent, Mistake mistake, const char *cause) {
    const char *settings[] = {mistake == NO_SIGNAL && parent.rank == 0 ? "OXCCL_TIMEOUT=5s" : nullptr, nullptr};
    Buffer<int> stranger(parent, 1);
    volatile int *outcome = static_cast<int *>(parent.gpu.allocate_pinned(sizeof(int)));
    onecclComm_t comm;
    *outcome = 0;
    parent.meet();
    OK(oxcclCommSplitWith(parent.comm, 0, 0, &comm, settings));
    Rank r(comm, parent.gpu);
    r.create(1, 1);
    Buffer<int> cells(r, 8);
    parent.meet();
    if (r.rank == 0) {
        r.gpu.launch([mistake, comm = r.kernels, window = cells.window, stranger = stranger.window,
                      outcome] KERNEL(dev::Block block) {
            if (mistake == RANGE || mistake == WINDOW)
                dev::put(block, comm, 1, window, 28, mistake == WINDOW ? stranger : window, 0,
                         mistake == RANGE ? 8 : 4);
            uint64_t value;
            bool is_well;
            if (mistake == NO_PACKET || mistake == MISALIGNED)
                is_well = block.all(dev::wait_packet(comm, 1, window, mistake == MISALIGNED ? 4 : 0, value, 1));
            else if (mistake == BARRIER)
                is_well = dev::barrier(block, comm, 1);
            else
                is_well = dev::wait(block, comm, mistake == PEER ? -1 : 1, mistake == SIGNAL);
            *outcome = is_well ? 1 : 2;
        });
        while (onecclCommGetAsyncError(comm) == onecclSuccess)
            usleep(1000);
        CHECK(strstr(onecclGetLastError(nullptr), cause));
        usleep(20000);
        CHECK(*outcome == 0);
        OK(onecclCommAbort(comm));
        r.gpu.finish();
        CHECK(*outcome == 2);
    } else if ((mistake == LEFT || mistake == NO_PACKET) && r.rank == 1) {
        OK(onecclCommDestroy(comm));
        comm = nullptr;
    }
    parent.meet();
    if (r.rank != 0 && comm)
        OK(onecclCommAbort(comm));
}

// Ranks 0 and 1 are on one host.
inline void all_cases(Rank &r) {
    bad_requirements_are_refused(r);
    r.create(2, 2);
    puts_and_gets(r);
    signals_count(r);
    barriers_order_third_parties(r);
    peer_pointers(r);
    packets(r);
    the_host_puts_into_device_memory(r);
    a_signal_may_follow_the_peers_destroy(r);
    // It is slow, so not every job has it.
    if (r.size == 2)
        a_mistake_fails(r, NO_SIGNAL, "5 s (OXCCL_TIMEOUT) in a kernel's wait or barrier, waiting for rank 1");
    a_mistake_fails(r, LEFT, "rank 1 destroyed its communicator, but is needed for a kernel's wait");
    a_mistake_fails(r, NO_PACKET, "rank 1 destroyed its communicator, but is needed for a kernel's wait");
    a_mistake_fails(r, MISALIGNED, "a packet at offset 4 of rank 0 is not aligned to 16 bytes");
    a_mistake_fails(r, PEER, "a kernel of rank 0 made an invalid call: peer -1 is not among the");
    a_mistake_fails(r, SIGNAL, "there is no signal 1: its device communicator has 1");
    a_mistake_fails(r, BARRIER, "there is no barrier 1: its device communicator has 1");
    a_mistake_fails(r, RANGE, "8 bytes at offset 28 are outside the 32 bytes that rank 1 registered");
    a_mistake_fails(r, WINDOW, "the window is not one of device memory that is registered with its communicator");
}

// Runs `body` on this process's rank, or with "threads N" on a thread for each. It gets the rest of the words.
inline void on_ranks(char **words, const std::function<void(Rank &, char **)> &body) {
    const bool has_threads = words[1] && !strcmp(words[1], "threads");
    std::vector<onecclComm_t> comms(has_threads ? atoi(words[2]) : 1);
    std::vector<std::thread> threads;
    alarm(240);
    OK(has_threads ? onecclCommInitAll(comms.data(), comms.size(), nullptr) : oxcclCommInitFromEnv(&comms[0]));
    for (onecclComm_t world : comms)
        threads.emplace_back([&, world] {
            int rank;
            OK(onecclCommUserRank(world, &rank));
            Gpu gpu(rank);
            Rank r(world, gpu);
            body(r, words + (has_threads ? 3 : 1));
            r.meet();
            OK(onecclCommDestroy(world));
        });
    for (std::thread &thread : threads)
        thread.join();
}
