/* Each limit in docs/c-api.md, at its value and one past it, under the usual `ulimit -n`.
 * Streams need a driver, so bindings/sycl/tests/handles.c has theirs. */
#include <oxccl.h>

#include "check.h"

enum { COMMS = 8192, OBJECTS = 65536, WINDOWS_OF_A_COMM = 32767 };

#define IS_FULL(call, what) FAILS(call, onecclInvalidUsage, " live " what)

static onecclComm_t comms[COMMS];
static void *memory[OBJECTS];

static void communicators(onecclComm_t comm, int rank) {
    onecclComm_t extra;
    comms[0] = comm;
    EACH(i, COMMS - 1) OK(onecclCommSplit(comm, 0, rank, &comms[i + 1], NULL));
    IS_FULL(onecclCommSplit(comm, 0, rank, &extra, NULL), "communicators");
    EACH(i, COMMS) CHECK(sum_of(i, comms[i]) == 2 * i);
    if (rank == 1) _exit(0);
    /* The kernel marks only 2,048 robust mutexes of a thread that dies. */
    EACH(i, COMMS) {
        while (onecclCommGetAsyncError(comms[i]) == onecclSuccess) usleep(1000);
        CHECK(strstr(onecclGetLastError(comms[i]), "rank 1 died"));
        OK(onecclCommDestroy(comms[i]));
    }
}

static void start_ups(onecclComm_t comm, int rank) {
    static oxcclInit_t inits[COMMS + 1];
    OK(onecclCommDestroy(comm));
    EACH(i, COMMS) {
        OK(oxcclInitStart(&inits[i], 0, NULL, 0, NULL));
        for (int done = 0; !done; usleep(50)) OK(oxcclInitTest(inits[i], &done));
    }
    IS_FULL(oxcclInitStart(&inits[COMMS], 0, NULL, 0, NULL), "start-ups");
    EACH(i, COMMS) OK(oxcclInitWait(inits[i], &comms[i]));
    CHECK(is_rank(comms[COMMS - 1], rank, 1));
}

static void registrations_and_ops(onecclComm_t comm, int rank) {
    static onecclRedOp_t ops[OBJECTS + 1];
    void *extra;
    EACH(i, OBJECTS) OK(onecclCommRegister(comm, &rank, sizeof rank, &memory[i]));
    IS_FULL(onecclCommRegister(comm, &rank, sizeof rank, &extra), "registrations");
    EACH(i, OBJECTS) OK(onecclRedOpCreatePreMulSum(&ops[i], &i, onecclInt, onecclScalarHostImmediate, comm));
    IS_FULL(onecclRedOpCreatePreMulSum(&ops[OBJECTS], &rank, onecclInt, onecclScalarHostImmediate, comm),
            "reduction ops");
    EACH(i, OBJECTS) {
        int value = 1;
        OK(onecclAllReduce(&value, &value, 1, onecclInt, ops[i], comm, NULL));
        CHECK(value == i);
    }
}

static void requests(onecclComm_t comm, int rank) {
    static oxcclRequest_t pending[OBJECTS + 1];
    static int values[OBJECTS + 1];
    EACH(i, OBJECTS + 1) {
        values[i] = i + rank;
        OK(onecclGroupStart());
        OK(onecclAllReduce(values + i, values + i, 1, onecclInt, onecclSum, comm, NULL));
        if (i < OBJECTS) OK(oxcclGroupEndAsync(&pending[i]));
    }
    IS_FULL(oxcclGroupEndAsync(&pending[OBJECTS]), "requests");
    EACH(i, OBJECTS) OK(oxcclRequestWait(pending[i]));
    EACH(i, OBJECTS + 1) CHECK(values[i] == 2 * i + 1);
}

/* Each window has an allocation of its own. Linux would allow only 65,530 mappings. */
static void allocations_and_windows(onecclComm_t comm, int rank) {
    static onecclWindow_t windows[OBJECTS];
    onecclWindow_t extra;
    void *address;
    EACH(i, OBJECTS) OK(onecclMemAlloc(&memory[i], sizeof i));
    IS_FULL(onecclMemAlloc(&address, 1), "allocations");
    EACH(i, 3) OK(onecclCommSplit(comm, 0, rank, &comms[i], NULL));
    EACH(i, OBJECTS) {
        OK(onecclCommWindowRegister(comms[i / WINDOWS_OF_A_COMM], memory[i], sizeof i, &windows[i], 0));
    }
    IS_FULL(onecclCommWindowRegister(comm, memory[0], 1, &extra, 0), "windows");
    for (int i = 0; i < OBJECTS; i += 255) {
        *(int *)memory[i] = i + rank;
        OK(oxcclBarrier(comm, NULL));
        OK(onecclGetPeerDevicePointer(windows[i], 0, 1 - rank, &address));
        CHECK(*(int *)address == i + 1 - rank);
    }
    OK(oxcclBarrier(comm, NULL));

    /* A communicator that is full has room for as many as every rank closes. */
    OK(onecclCommWindowDeregister(comms[0], windows[5]));
    OK(onecclCommWindowRegister(comms[0], memory[5], 1, &windows[5], 0));
    OK(onecclCommDestroy(comms[2]));
    OK(oxcclBarrier(comm, NULL));
    FAILS(onecclCommWindowRegister(comms[0], memory[0], 1, &extra, 0), onecclInvalidUsage, "32767 windows");
    CHECK(onecclCommGetAsyncError(comms[0]) == onecclInvalidUsage && sum_of(1, comms[1]) == 2);
}

static void settings(void) {
    const char *list[258] = {NULL};
    onecclComm_t comm;
    EACH(i, 256) list[i] = "OXCCL_TIMEOUT=30s";
    OK(oxcclCommInitWith(&comm, 0, NULL, 0, list));
    list[256] = list[0];
    REFUSED(oxcclCommInitWith(&comm, 0, NULL, 0, list), "at most 256");
}

int main(void) {
    set_limit(RLIMIT_NOFILE, 1024);
    /* A rank that spins keeps its peer from a busy core. */
    setenv("OXCCL_SPIN", "0", 1);
    on_ranks(2, communicators);
    on_ranks(1, start_ups);
    on_ranks(1, registrations_and_ops);
    on_ranks(2, requests);
    on_ranks(2, allocations_and_windows);
    settings();
}
