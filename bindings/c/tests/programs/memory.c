/* Allocations, registrations and windows. */
#include "check.h"

enum { COUNT = 1 << 18, BYTES = COUNT * sizeof(int) };

static void allocations(void) {
    void *memory;
    OK(onecclMemAlloc(&memory, BYTES));
    CHECK((uintptr_t)memory % 4096 == 0 && ((int *)memory)[COUNT - 1] == 0);
    REFUSED(onecclMemFree((char *)memory + 1), "not a live allocation");
    OK(onecclMemFree(memory));
    REFUSED(onecclMemFree(memory), "not a live allocation");
    OK(onecclMemFree(NULL));
    FAILS(onecclMemAlloc(&memory, SIZE_MAX), onecclAllocFailureCPU, "cannot allocate");
    CHECK(memory == NULL);
    REFUSED(onecclMemAlloc(NULL, 1), "ptr is a null pointer");
}

/* Rank 2 has ordinary memory. */
static void windows(onecclComm_t comm, int rank) {
    void *memory = malloc(BYTES), *address;
    onecclWindow_t window;
    if (rank != 2) OK(onecclMemAlloc(&memory, BYTES));
    int *data = (int *)memory;
    EACH(i, COUNT) data[i] = rank + i;
    OK(onecclCommWindowRegister(comm, data, BYTES, &window, ONECCL_WINDOW_COLL_SYMMETRIC));

    OK(onecclGetLocalDevicePointer(window, 8, &address));
    CHECK(address == data + 2);
    EACH(peer, 2) {
        OK(onecclGetPeerDevicePointer(window, 8, peer, &address));
        CHECK(*(int *)address == peer + 2);
        OK(onecclGetLsaDevicePointer(window, 12, peer, &address));
        CHECK(*(int *)address == peer + 3);
    }
    OK(onecclGetPeerDevicePointer(window, 0, 2, &address));
    CHECK(address == (rank == 2 ? data : NULL));
    REFUSED(onecclGetPeerDevicePointer(window, BYTES, 0, &address), "is outside");
    REFUSED(onecclGetPeerDevicePointer(window, 0, -1, &address), "peer -1");
    CHECK(sum_of(1, comm) == 3);

    OK(onecclAllReduce(data, data, COUNT, onecclInt32, onecclSum, comm, NULL));
    EACH(i, COUNT) CHECK(data[i] == 3 + 3 * i);
    OK(onecclCommWindowDeregister(comm, window));
    REFUSED(onecclGetLocalDevicePointer(window, 0, &address), "not a live window");
}

static void handles_belong_to_one_communicator(onecclComm_t comm, int rank) {
    onecclComm_t other;
    onecclWindow_t window;
    onecclRedOp_t op;
    void *registration, *address;
    OK(onecclCommSplit(comm, 0, 0, &other, NULL));
    OK(onecclCommRegister(comm, &rank, sizeof rank, &registration));
    OK(onecclCommWindowRegister(comm, &rank, sizeof rank, &window, ONECCL_WINDOW_DEFAULT));
    OK(onecclRedOpCreatePreMulSum(&op, &rank, onecclInt32, onecclScalarDevice, comm));

    REFUSED(onecclCommDeregister(other, registration), "another communicator");
    REFUSED(onecclCommWindowDeregister(other, window), "another communicator");
    REFUSED(onecclAllReduce(&rank, &rank, 1, onecclInt32, op, other, NULL), "another communicator");
    REFUSED(onecclCommWindowDeregister(comm, registration), "not a live window");
    REFUSED(onecclCommDestroy((onecclComm_t)window), "not a live communicator");
    OK(onecclCommDeregister(comm, registration));
    REFUSED(onecclCommDeregister(comm, registration), "not a live registration");

    OK(onecclCommDestroy(comm));
    REFUSED(onecclGetLocalDevicePointer(window, 0, &address), "not a live window");
    REFUSED(onecclRedOpDestroy(op, other), "not a live reduction op");
}

int main(void) {
    allocations();
    on_ranks(3, windows);
    on_ranks(1, handles_belong_to_one_communicator);
}
