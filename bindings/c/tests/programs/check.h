/* Assertions about calls, and ranks as forked processes. */
#include <oneapi/ccl.h>

#include "processes.h"

#define OK(call) CHECK((call) == onecclSuccess)
#define FAILS(call, result, cause) CHECK((call) == (result) && strstr(onecclGetLastError(NULL), cause))
#define REFUSED(call, cause) FAILS(call, onecclInvalidArgument, cause)

/* Runs `body` on each rank. Ranks exit with whatever it leaves alive. */
static inline void on_ranks(int size, void (*body)(onecclComm_t comm, int rank)) {
    onecclUniqueId id;
    OK(onecclGetUniqueId(&id));
    EACH(rank, size) {
        if (spawn()) continue;
        onecclComm_t comm;
        OK(onecclCommInitRank(&comm, size, id, rank));
        body(comm, rank);
        exit(0);
    }
    reap(size);
}

static inline int sum_of(int value, onecclComm_t comm) {
    OK(onecclAllReduce(&value, &value, 1, onecclInt32, onecclSum, comm, NULL));
    return value;
}

static inline int is_rank(onecclComm_t comm, int rank, int size) {
    int actual_rank, actual_size;
    OK(onecclCommUserRank(comm, &actual_rank));
    OK(onecclCommCount(comm, &actual_size));
    return actual_rank == rank && actual_size == size;
}
