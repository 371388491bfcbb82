/* Allocations, registrations and windows. */
#include "check.h"

enum { COUNT = 1 << 18, BYTES = COUNT * sizeof(int) };

/* From later releases. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **address);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address);

static void body(ncclComm_t comm, int rank) {
    void *memory, *registration, *seen;
    ncclWindow_t window;
    OK(ncclMemAlloc(&memory, BYTES));
    int *data = memory;
    EACH(i, COUNT) data[i] = i + rank;
    OK(ncclCommRegister(comm, data, BYTES, &registration));
    REFUSED(ncclCommWindowRegister(comm, data, BYTES, &window, 64), "window flags");
    OK(ncclCommWindowRegister(comm, data, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));

    OK(ncclWinGetUserPtr(comm, window, &seen));
    CHECK(seen == data);
    OK(ncclGetPeerDevicePointer(window, 5 * sizeof(int), 1 - rank, &seen));
    CHECK(*(int *)seen == 6 - rank);
    OK(ncclGetLsaDevicePointer(window, 0, 1 - rank, &seen));
    CHECK(*(int *)seen == 1 - rank && total(1, comm) == 2);

    OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, NULL));
    EACH(i, COUNT) CHECK(data[i] == 2 * i + 1);

    OK(ncclCommWindowDeregister(comm, window));
    REFUSED(ncclCommWindowDeregister(comm, window), "not a live window");
    OK(ncclCommWindowDeregister(comm, NULL));
    OK(ncclCommDeregister(comm, registration));
    REFUSED(ncclCommDeregister(comm, registration), "not a live registration");
    OK(ncclCommDeregister(comm, NULL));
    OK(ncclMemFree(data));
    REFUSED(ncclMemFree(data), "not a live allocation from ncclMemAlloc");
    OK(ncclMemFree(NULL));
}

int main(void) { on_ranks(2, body); }
