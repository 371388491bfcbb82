/* Aborts, deaths and stale handles. */
#include <pthread.h>

#include "check.h"

static void *wait_in_vain(void *comm) {
    int value = 0;
    /* The second, if the abort came before the call. */
    ncclResult_t result = ncclRecv(&value, 1, ncclInt, 1, comm, NULL);
    CHECK(result == ncclRemoteError || result == ncclInvalidArgument);
    return NULL;
}

static void an_abort_ends_a_call_of_another_thread(void) {
    ncclComm_t comms[2];
    pthread_t thread;
    OK(ncclCommInitAll(comms, 2, NULL));
    CHECK(!pthread_create(&thread, NULL, wait_in_vain, comms[0]));
    usleep(100000);
    OK(ncclCommAbort(comms[0]));
    CHECK(!pthread_join(thread, NULL));
    REFUSED(ncclCommAbort(comms[0]), "not a live communicator");
}

static void an_abort_with_a_call_pending_reaches_the_peers(void) {
    int value = 0;
    ncclComm_t comms[2];
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclGroupStart());
    OK(ncclRecv(&value, 1, ncclInt, 1, comms[0], NULL));
    OK(ncclCommAbort(comms[0]));
    FAILS(ncclGroupEnd(), ncclRemoteError, "rank 0 aborted");
    FAILS(state_of(comms[1]), ncclRemoteError, "rank 0 aborted");
    FAILS(ncclCommFinalize(comms[1]), ncclRemoteError, "rank 0 aborted");
    OK(ncclCommDestroy(comms[1]));
}

static void an_abort_after_the_last_call_spoils_nothing(void) {
    int value = 7, received = 0;
    ncclComm_t comms[2];
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclBcast(&value, 1, ncclInt, 0, comms[0], NULL));
    OK(ncclCommAbort(comms[0]));
    CHECK(state_of(comms[1]) == ncclSuccess);
    OK(ncclBcast(&received, 1, ncclInt, 0, comms[1], NULL));
    CHECK(received == 7);
    FAILS(ncclBcast(&received, 1, ncclInt, 0, comms[1], NULL), ncclRemoteError, "rank 0");
}

static void a_death_is_no_error_until_a_call_meets_it(ncclComm_t comm, int rank) {
    int value = 0;
    if (rank == 1) {
        OK(ncclRecv(&value, 1, ncclInt, 0, comm, NULL));
        _exit(0);
    }
    OK(ncclSend(&value, 1, ncclInt, 1, comm, NULL));
    while (!strstr(ncclGetLastError(comm), "rank 1 died")) usleep(1000);
    CHECK(state_of(comm) == ncclSuccess);
    FAILS(ncclRecv(&value, 1, ncclInt, 1, comm, NULL), ncclRemoteError, "rank 1 died");
    FAILS(state_of(comm), ncclRemoteError, "rank 1 died");
    REFUSED(ncclGetVersion(NULL), "null pointer");
    CHECK(strstr(ncclGetLastError(comm), "rank 1 died"));
    OK(ncclCommAbort(comm));
}

/* As a watchdog sees it. The call waits for a rank that is alive. */
static void a_death_shows_while_a_call_is_pending(ncclComm_t comm, int rank) {
    pthread_t thread;
    int value = 0;
    if (rank == 2) {
        EACH(peer, 2) OK(ncclRecv(&value, 1, ncclInt, peer, comm, NULL));
        _exit(0);
    }
    /* It fails if it is still pending at the abort. */
    ncclSend(&value, 1, ncclInt, 2, comm, NULL);
    if (rank == 1) {
        CHECK(ncclRecv(&value, 1, ncclInt, 0, comm, NULL) == ncclRemoteError);
        return;
    }
    CHECK(!pthread_create(&thread, NULL, wait_in_vain, comm));
    FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "rank 2 died");
    OK(ncclCommAbort(comm));
    CHECK(!pthread_join(thread, NULL));
}

static void ranks_that_disagree_are_told(ncclComm_t comm, int rank) {
    int values[2] = {0};
    FAILS(ncclAllReduce(values, values, 1 + rank, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, "all_reduce");
}

int main(void) {
    on_ranks(2, a_death_is_no_error_until_a_call_meets_it);
    on_ranks(3, a_death_shows_while_a_call_is_pending);
    on_ranks(2, ranks_that_disagree_are_told);
    an_abort_ends_a_call_of_another_thread();
    an_abort_with_a_call_pending_reaches_the_peers();
    an_abort_after_the_last_call_spoils_nothing();
    OK(ncclCommFinalize(NULL));
    OK(ncclCommAbort(NULL));
    OK(ncclCommDestroy(NULL));
}
