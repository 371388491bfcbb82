/* Assertions about calls, and ranks as forked processes. */
#include <nccl.h>

#include "../../../c/tests/programs/processes.h"

#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, result, cause) CHECK((call) == (result) && strstr(ncclGetLastError(NULL), cause))
#define REFUSED(call, cause) FAILS(call, ncclInvalidArgument, cause)

static inline ncclUniqueId new_id(void) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    return id;
}

/* Runs `body` on each rank. Ranks exit with whatever it leaves alive. */
static inline void on_ranks(int size, void (*body)(ncclComm_t comm, int rank)) {
    ncclUniqueId id = new_id();
    EACH(rank, size) {
        ncclComm_t comm;
        if (spawn()) continue;
        OK(ncclCommInitRank(&comm, size, id, rank));
        body(comm, rank);
        exit(0);
    }
    reap(size);
}

static inline int total(int value, ncclComm_t comm) {
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL));
    return value;
}

static inline int has_place(ncclComm_t comm, int rank, int size) {
    int place[2];
    OK(ncclCommUserRank(comm, &place[0]));
    OK(ncclCommCount(comm, &place[1]));
    return place[0] == rank && place[1] == size;
}

static inline ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

/* Polls until the state is another, and returns that. */
static inline ncclResult_t state_after(ncclResult_t first, ncclComm_t comm) {
    ncclResult_t state;
    while ((state = state_of(comm)) == first) usleep(1000);
    return state;
}
