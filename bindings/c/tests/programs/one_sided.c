/* The host's puts, gets and signals. */
#include <oxccl.h>

#include "check.h"

static void calls(onecclComm_t comm, int rank) {
    const onecclWindowFlags_t flags = (onecclWindowFlags_t)OXCCL_WINDOW_ONE_SIDED;
    int peer = 1 - rank, value = 10 + rank, ordinary = 0, *cells;
    onecclWindow_t plain, window, unmapped;
    OK(onecclMemAlloc((void **)&cells, 2 * sizeof(int)));
    OK(onecclCommWindowRegister(comm, cells, 2 * sizeof(int), &plain, ONECCL_WINDOW_DEFAULT));
    REFUSED(oxcclPut(&value, sizeof value, peer, plain, 0, comm), "not registered for one-sided calls");
    FAILS(oxcclSignal(peer, 0, comm), onecclInvalidUsage, "only once it has had a window for one-sided calls");

    OK(onecclCommWindowRegister(comm, cells, 2 * sizeof(int), &window, flags));
    OK(oxcclPut(&value, sizeof value, peer, window, sizeof(int), comm));
    OK(oxcclSignal(peer, OXCCL_SIGNALS - 1, comm));
    OK(oxcclWaitSignal(peer, OXCCL_SIGNALS - 1, 1, comm));
    CHECK(cells[0] == 0 && cells[1] == 10 + peer);
    value = 0;
    OK(oxcclGet(&value, sizeof value, peer, window, sizeof(int), comm));
    CHECK(value == 10 + rank);
    OK(oxcclFlushPuts(comm));

    OK(onecclCommWindowRegister(comm, &ordinary, sizeof ordinary, &unmapped, flags));
    REFUSED(oxcclPut(&value, sizeof value, peer, unmapped, 0, comm), "cannot map the memory of rank");
    REFUSED(oxcclPut(&value, sizeof value, peer, window, 5, comm), "4 bytes at offset 5 are outside the 8 bytes");
    REFUSED(oxcclPut(NULL, 1, peer, window, 0, comm), "buff is a null");
    REFUSED(oxcclGet(&value, 1, peer, cells, 0, comm), "is not a live window");
    REFUSED(oxcclSignal(peer, OXCCL_SIGNALS, comm), "there is no signal 32");
    REFUSED(oxcclWaitSignal(peer, 0, -1, comm), "cannot be for -1 signals");

    onecclDevComm_t kernels;
    onecclDevCommRequirements_t requirements = {1};
    REFUSED(onecclDevCommCreate(comm, NULL, &kernels), "reqs is a null");
    FAILS(onecclDevCommCreate(comm, &requirements, &kernels), onecclNotImplemented, "rank 0 has no GPU");
    OK(oxcclBarrier(comm, NULL));

    /* A signal outlives its sender. */
    if (rank == 1) {
        OK(oxcclSignal(0, 0, comm));
        _exit(0);
    }
    OK(oxcclWaitSignal(1, 0, 1, comm));
    FAILS(oxcclWaitSignal(1, 0, 1, comm), onecclError, "rank 1 died");
}

int main(void) { on_ranks(2, calls); }
