/* Shrinking, start-ups in the background, and settings for one communicator. */
#include <oxccl.h>
#include <pthread.h>

#include "check.h"

static void rank_0_dies(onecclComm_t comm, int rank) {
    onecclComm_t next, again;
    int former[3] = {-1, -1, -1};
    CHECK(sum_of(1, comm) == 3);
    if (rank == 0) _exit(0);
    FAILS(oxcclBarrier(comm, NULL), onecclError, "rank 0");
    REFUSED(oxcclCommShrink(comm, UINT64_MAX, NULL, NULL), "newcomm");
    OK(oxcclCommShrink(comm, UINT64_MAX, &next, former));
    CHECK(is_rank(next, rank - 1, 2) && former[0] == 1 && former[1] == 2 && former[2] == -1);
    FAILS(oxcclCommShrink(comm, UINT64_MAX, &again, NULL), onecclInvalidUsage, "already");
    CHECK(again == NULL);
    OK(onecclCommDestroy(comm));
    CHECK(sum_of(rank, next) == 3);
}

static void one_thread_shrinks_several_ranks(void) {
    onecclComm_t comms[3], next[3];
    OK(onecclCommInitAll(comms, 3, NULL));
    OK(onecclGroupStart());
    EACH(rank, 2) OK(oxcclCommShrink(comms[rank], 2000, &next[rank], NULL));
    OK(onecclGroupEnd());
    EACH(rank, 2) CHECK(is_rank(next[rank], rank, 2));
    FAILS(oxcclCommShrink(comms[2], 2000, &next[2], NULL), onecclError, "rank 2 was left out");
    FAILS(oxcclCommShrink(next[0], 10, &next[2], NULL), onecclError, "no quorum");
}

static void *abort_soon(void *init) {
    usleep(50000);
    OK(oxcclInitAbort(init));
    return NULL;
}

static void start_ups_are_polled_and_aborted(void) {
    onecclUniqueId id;
    oxcclInit_t inits[2];
    onecclComm_t comms[2];
    pthread_t thread;
    int done;
    OK(onecclGetUniqueId(&id));
    OK(oxcclInitStart(&inits[0], 2, &id, 0, NULL));
    CHECK(oxcclInitTest(inits[0], &done) == onecclSuccess && !done);
    CHECK(!pthread_create(&thread, NULL, abort_soon, inits[0]));
    FAILS(oxcclInitWait(inits[0], &comms[0]), onecclError, "aborted");
    CHECK(!pthread_join(thread, NULL) && comms[0] == NULL);
    REFUSED(oxcclInitTest(inits[0], &done), "not a live start-up");
    REFUSED(oxcclInitStart(&inits[0], 2, &id, 2, NULL), "rank 2 is not among");

    OK(onecclGetUniqueId(&id));
    EACH(rank, 2) OK(oxcclInitStart(&inits[rank], 2, &id, rank, NULL));
    while (!done) OK(oxcclInitTest(inits[1], &done));
    EACH(rank, 2) CHECK(!oxcclInitWait(inits[rank], &comms[rank]) && is_rank(comms[rank], rank, 2));

    OK(oxcclInitStart(&inits[0], 0, NULL, 0, NULL));
    CHECK(!oxcclInitWait(inits[0], &comms[0]) && is_rank(comms[0], 0, 1));
}

static void settings_belong_to_one_communicator(void) {
    const char *brief[] = {"OXCCL_SPIN=off", " oxccl_timeout = 100 ms", NULL};
    const char *bad[] = {"OXCCL_TIMEOUT=soon", NULL}, *unknown[] = {"TIMOUT=1", NULL};
    const char *without_arguments[] = {"OXCCL_TIMEOUT", NULL}, *nowhere[] = {"OXCCL_IFACE=no-such", NULL};
    onecclUniqueId id;
    onecclComm_t comm, child;
    int value;
    REFUSED(oxcclGetUniqueIdWith(&id, nowhere), "no-such");
    OK(oxcclGetUniqueIdWith(&id, brief));
    REFUSED(oxcclCommInitWith(&comm, 2, &id, 0, bad), "OXCCL_TIMEOUT is \"soon\"");
    REFUSED(oxcclCommInitWith(&comm, 2, &id, 0, without_arguments), "OXCCL_TIMEOUT is \"\"");
    REFUSED(oxcclCommInitWith(&comm, 2, &id, 0, unknown), "\"TIMOUT\" is not a setting");
    FAILS(oxcclCommInitWith(&comm, 2, &id, 0, brief), onecclError, "timed out after 100 ms");

    OK(oxcclCommInitWith(&comm, 0, NULL, 0, NULL));
    OK(oxcclCommSplitWith(comm, 0, 0, &child, brief));
    FAILS(onecclRecv(&value, 1, onecclInt, 0, child, NULL), onecclError, "timed out after 100 ms");
    REFUSED(oxcclCommSplitWith(comm, 0, 0, &child, bad), "soon");
    CHECK(sum_of(7, comm) == 7);
}

int main(void) {
    on_ranks(3, rank_0_dies);
    one_thread_shrinks_several_ranks();
    start_ups_are_polled_and_aborted();
    settings_belong_to_one_communicator();
    return 0;
}
