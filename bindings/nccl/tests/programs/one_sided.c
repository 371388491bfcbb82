/* The one-sided calls of later releases. */
#include "check.h"

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 29, 0)
typedef struct {
    int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;
ncclResult_t ncclPutSignal(const void *, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int, unsigned,
                           ncclComm_t, cudaStream_t);
ncclResult_t ncclSignal(int, int, int, unsigned, ncclComm_t, cudaStream_t);
ncclResult_t ncclWaitSignal(int, ncclWaitSignalDesc_t *, ncclComm_t, cudaStream_t);
#endif

static void body(ncclComm_t comm, int rank) {
    int peer = 1 - rank, values[] = {10 + rank, 20 + rank}, *cells;
    ncclWindow_t window;
    OK(ncclMemAlloc((void **)&cells, 3 * sizeof(int)));
    OK(ncclCommWindowRegister(comm, cells, 3 * sizeof(int), &window, NCCL_WIN_COLL_SYMMETRIC));
    REFUSED(ncclPutSignal(values, 1, ncclInt, peer, window, 0, 99, 0, 0, comm, NULL), "there is no signal 99");
    REFUSED(ncclPutSignal(values, 2, ncclInt, peer, window, 8, 0, 0, 0, comm, NULL), "outside the 12 bytes");
    REFUSED(ncclSignal(peer, 0, 1, 0, comm, NULL), "ctx is 1");
    REFUSED(ncclWaitSignal(1, NULL, comm, NULL), "not an array of 1 descriptors");

    /* Both wait first, which only a group allows. */
    ncclWaitSignalDesc_t waits[] = {{.opCnt = 2, .peer = peer, .sigIdx = 1}, {.opCnt = 1, .peer = peer}};
    OK(ncclGroupStart());
    OK(ncclWaitSignal(2, waits, comm, NULL));
    OK(ncclSignal(peer, 1, 0, 0, comm, NULL));
    OK(ncclSignal(peer, 0, 0, 0, comm, NULL));
    usleep(rank * 20000);
    OK(ncclPutSignal(values, 2, ncclInt, peer, window, sizeof(int), 1, 0, 0, comm, NULL));
    OK(ncclGroupEnd());
    CHECK(cells[0] == 0 && cells[1] == 10 + peer && cells[2] == 20 + peer);

    /* The signal comes only after the group's later send, and the inner group's end does not wait for it. */
    if (rank == 0) {
        OK(ncclGroupStart());
        OK(ncclGroupStart());
        OK(ncclWaitSignal(1, &waits[1], comm, NULL));
        OK(ncclGroupEnd());
        OK(ncclSend(values, 1, ncclInt, peer, comm, NULL));
        OK(ncclGroupEnd());
        CHECK(cells[0] == 10);
    } else {
        OK(ncclRecv(values, 1, ncclInt, peer, comm, NULL));
        OK(ncclPutSignal(values, 1, ncclInt, peer, window, 0, 0, 0, 0, comm, NULL));
    }
}

int main(void) { on_ranks(2, body); }
