/* What is wrong or not supported says so, and leaves the communicator usable. */
#include "check.h"

/* From NCCL's other headers, and its later releases. */
typedef struct {
    int size, rank, stride;
} Team;
typedef struct {
    size_t size;
    unsigned magic, version;
    void *hints[6], *launch_event;
} CallConfig;
Team ncclTeamWorld(ncclComm_t comm);
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void *requirements, void *made);
ncclResult_t ncclAllReduceConfig(const void *, void *, size_t, int, int, ncclComm_t, cudaStream_t, CallConfig *);

#define UNSUPPORTED(call, what) FAILS(call, ncclInvalidUsage, "does not support " what)

static void body(ncclComm_t comm, int rank) {
    int value = rank;
    ncclRedOp_t op;
    REFUSED(ncclRedOpCreatePreMulSum(&op, &value, ncclNumTypes, 1, comm), "12 is not a data type");
    REFUSED(ncclBcast(&value, 1, ncclNumTypes, 0, comm, NULL), "12 is not a data type");
    REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, 0x100, comm, NULL), "256 is not a reduction op");
    REFUSED(ncclAllReduce(NULL, &value, 1, ncclInt, ncclSum, comm, NULL), "null pointer");
    REFUSED(ncclBcast(NULL, 0, ncclInt, -1, comm, NULL), "root -1 is not among");
    REFUSED(ncclSend(&value, 1, ncclInt, 2, comm, NULL), "peer 2 is not among");
    REFUSED(ncclBcast(&value, 1, ncclInt, 0, (ncclComm_t)&value, NULL), "not a live communicator");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no open group");

    /* cudaStreamLegacy, with no driver or no device. */
    FAILS(ncclBcast(&value, 1, ncclInt, 0, comm, (cudaStream_t)1), ncclUnhandledCudaError, "CUDA");

    UNSUPPORTED(ncclDevCommCreate(comm, NULL, NULL), "NCCL's device API");
    CHECK(ncclTeamWorld(comm).size == 0 && strstr(ncclGetLastError(comm), "ncclTeamWorld"));
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL));
    UNSUPPORTED(ncclGroupSimulateEnd(&estimate), "estimating");
    CHECK(value == rank);

    CallConfig config = {sizeof config, 0xcafebeef, 23200, {0}, &value};
    UNSUPPORTED(ncclAllReduceConfig(&value, &value, 1, ncclInt, ncclSum, comm, NULL, &config), "launch");
    config.size -= sizeof config.launch_event;
    OK(ncclAllReduceConfig(&value, &value, 1, ncclInt, ncclSum, comm, NULL, &config));
    CHECK(value == 1);
}

/* As a ring would, if it put all of its steps in one group. */
static void forwarding(ncclComm_t comm, int rank) {
    int blocks[8] = {rank, rank, rank, rank, rank, rank, rank, rank}, peer = 1 - rank;
    /* The send touches both receives, and overlaps neither. */
    OK(ncclGroupStart());
    OK(ncclRecv(blocks + 4, 2, ncclInt, peer, comm, NULL));
    OK(ncclRecv(blocks, 2, ncclInt, peer, comm, NULL));
    EACH(twice, 2) OK(ncclSend(blocks + 2, 2, ncclInt, peer, comm, NULL));
    OK(ncclGroupEnd());
    CHECK(blocks[1] == peer && blocks[2] == rank && blocks[4] == peer);

    OK(ncclGroupStart());
    OK(ncclSend(blocks, 2, ncclInt, peer, comm, NULL));
    OK(ncclRecv(blocks + 5, 2, ncclInt, peer, comm, NULL));
    OK(ncclRecv(blocks + 2, 2, ncclInt, peer, comm, NULL));
    OK(ncclGroupStart());
    FAILS(ncclSend(blocks + 6, 2, ncclInt, peer, comm, NULL), ncclInvalidUsage, "reads the buffer of a receive");
    OK(ncclGroupEnd());
    CHECK(ncclGroupEnd() != ncclSuccess);
}

#define STALE(call, what) FAILS(call, ncclInvalidUsage, what " of its group, and would not wait")

/* Both ranks make the same calls, so the communicators stay usable. */
static void collectives_and_messages(ncclComm_t comm, int rank) {
    int data[4] = {1, 1, 1, 1}, got, peer = 1 - rank;
    ncclComm_t other;
    OK(ncclCommSplit(comm, 0, rank, &other, NULL));
    /* A communicator's collectives are in order, and a gather in place leaves the rank's own block alone. */
    OK(ncclGroupStart());
    EACH(twice, 2) OK(ncclAllReduce(data + 2, data + 2, 1, ncclInt, ncclSum, comm, NULL));
    OK(ncclAllGather(data + rank, data, 1, ncclInt, comm, NULL));
    OK(ncclSend(data + rank, 1, ncclInt, peer, comm, NULL));
    OK(ncclRecv(&got, 1, ncclInt, peer, comm, NULL));
    OK(ncclGroupEnd());
    CHECK(data[2] == 4 && got == 1);

    OK(ncclGroupStart());
    OK(ncclAllGather(data + rank, data, 1, ncclInt, comm, NULL));
    OK(ncclSend(data + 3, 1, ncclInt, peer, comm, NULL));
    OK(ncclRecv(data + 2, 1, ncclInt, peer, comm, NULL));
    STALE(ncclSend(data + peer, 1, ncclInt, peer, comm, NULL), "send reads the buffer of a collective");
    STALE(ncclAllReduce(data, data, 2, ncclInt, ncclSum, other, NULL), "reads the buffer of a collective");
    STALE(ncclReduceScatter(data + 1, &got, 1, ncclInt, ncclSum, comm, NULL), "the buffer of a receive");
    CHECK(ncclGroupEnd() == ncclInvalidUsage && total(1, comm) == 2 && total(1, other) == 2);
}

int main(void) {
    on_ranks(2, collectives_and_messages);
    on_ranks(2, forwarding);
    on_ranks(2, body);
    EACH(code, ncclNumResults) CHECK(strcmp(ncclGetErrorString(code), ncclGetErrorString(ncclNumResults)));
}
