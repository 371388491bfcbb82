/* Death, disagreement, timeouts and abort. */
#include <oxccl.h>
#include <pthread.h>

#include "check.h"

static void a_rank_dies(onecclComm_t comm, int rank) {
    OK(onecclCommGetAsyncError(comm));
    CHECK(sum_of(1, comm) == 2);
    if (rank == 1) _exit(0);
    while (onecclCommGetAsyncError(comm) == onecclSuccess) usleep(1000);
    FAILS(onecclAllReduce(&rank, &rank, 1, onecclInt, onecclSum, comm, NULL), onecclError, "rank 1");
    OK(onecclCommDestroy(comm));
}

static void ranks_disagree(onecclComm_t comm, int rank) {
    int x = 0;
    FAILS(onecclAllReduce(&x, &x, 1, rank ? onecclFloat : onecclInt, onecclSum, comm, NULL),
          onecclInvalidUsage, "f32");
    CHECK(strstr(onecclGetLastError(comm), "i32"));
}

/* Returns whether the abort found it inside a call. */
static void *call_until_aborted(void *comm) {
    onecclResult_t result;
    CHECK(!strcmp(onecclGetLastError(NULL), ""));
    while ((result = oxcclBarrier(comm, NULL)) == onecclSuccess) continue;
    CHECK(result == onecclError || result == onecclInvalidArgument);
    return result == onecclError ? comm : NULL;
}

/* With one rank, calls race with the abort. With two, the first blocks. */
static void abort_from_another_thread(int size) {
    for (int inside = 0, round = 0; inside < 20; round++) {
        onecclComm_t comms[2];
        pthread_t thread;
        void *was_inside;
        OK(onecclCommInitAll(comms, size, NULL));
        CHECK(!pthread_create(&thread, NULL, call_until_aborted, comms[0]));
        usleep(100 * round);
        OK(onecclCommAbort(comms[0]));
        CHECK(!pthread_join(thread, &was_inside));
        inside += was_inside || size == 1;
        REFUSED(onecclCommDestroy(comms[0]), "not a live communicator");
        if (size == 1) continue;
        CHECK(strstr(onecclGetLastError(comms[1]), "rank 0 aborted"));
        OK(onecclCommDestroy(comms[1]));
    }
}

static void an_interrupt_fails_a_request_and_keeps_the_handle(void) {
    onecclComm_t comms[2];
    oxcclRequest_t request;
    OK(onecclCommInitAll(comms, 2, NULL));
    OK(onecclGroupStart());
    OK(oxcclBarrier(comms[0], NULL));
    OK(oxcclGroupEndAsync(&request));
    OK(oxcclCommInterrupt(comms[0]));
    FAILS(oxcclRequestWait(request), onecclError, "aborted");
    FAILS(onecclCommFinalize(comms[0]), onecclError, "aborted");
    OK(onecclCommDestroy(comms[0]));
}

static void a_grouped_init_times_out(void) {
    onecclUniqueId id;
    onecclComm_t comm;
    OK(onecclGetUniqueId(&id));
    setenv("OXCCL_TIMEOUT", "soon", 1);
    REFUSED(onecclCommInitRank(&comm, 2, id, 0), "OXCCL_TIMEOUT");
    setenv("OXCCL_TIMEOUT", "100ms", 1);
    OK(onecclGroupStart());
    OK(onecclCommInitRank(&comm, 2, id, 0));
    CHECK(onecclGroupEnd() == onecclError && comm == NULL);
}

int main(void) {
    on_ranks(2, a_rank_dies);
    on_ranks(2, ranks_disagree);
    abort_from_another_thread(1);
    abort_from_another_thread(2);
    an_interrupt_fails_a_request_and_keeps_the_handle();
    a_grouped_init_times_out();
}
