/* Bad arguments: a clear error, a communicator that still works, and never a call paired wrongly. */
#include <oxccl.h>

#include "check.h"

enum { MISTAKES = 11 };

static void make_mistake(int which, onecclComm_t comm) {
    int x = 0, y[2] = {0};
    size_t counts[2] = {1, 1};
    onecclWindow_t window;
    switch (which) {
    case 0: REFUSED(onecclAllReduce(&x, &x, 1, 99, onecclSum, comm, NULL), "99 is not a data type"); break;
    case 1: REFUSED(onecclAllReduce(&x, &x, 1, onecclInt, onecclNumOps, comm, NULL), "5 is not a red"); break;
    case 2: REFUSED(onecclAllReduce(&x, &x, 1, onecclInt, -1, comm, NULL), "-1 is not a reduction"); break;
    case 3: REFUSED(onecclAllReduce(&x, &x, 1, onecclFloat, oxcclXor, comm, NULL), "for integers"); break;
    case 4: REFUSED(onecclAllReduce(&x, &x, 1, onecclInt, onecclSum, comm, &x), "stream must be"); break;
    case 5: REFUSED(onecclAllGather(NULL, y, 1, onecclInt, comm, NULL), "input is a null"); break;
    case 6: REFUSED(onecclBroadcast(&x, &x, 1, onecclInt, -3, comm, NULL), "root -3"); break;
    case 7: REFUSED(onecclAllToAllV(y, counts, y, NULL, onecclInt, comm, NULL), "counts is a null"); break;
    case 8: REFUSED(onecclCommSplit(comm, 0, 0, NULL, NULL), "newcomm is a null"); break;
    case 9: REFUSED(onecclCommWindowRegister(comm, NULL, 4, &window, 0), "buff is a null"); break;
    case 10: REFUSED(onecclCommWindowRegister(comm, &x, 4, &window, 8), "window flags"); break;
    }
}

static int mistake, grouped;

static void make_the_mistake(onecclComm_t comm) {
    if (grouped) OK(onecclGroupStart());
    make_mistake(mistake, comm);
    if (grouped) REFUSED(onecclGroupEnd(), "onecclGroupEnd: ");
}

static void all_make_it(onecclComm_t comm, int rank) {
    make_the_mistake(comm);
    CHECK(sum_of(rank + 1, comm) == 3);
}

static void one_makes_it(onecclComm_t comm, int rank) {
    if (rank == 0) make_the_mistake(comm);
    CHECK(onecclAllReduce(&rank, &rank, 1, onecclInt, onecclSum, comm, NULL) == onecclInvalidUsage);
}

static void a_refused_send_takes_a_sequence_number(onecclComm_t comm, int rank) {
    if (rank == 0) {
        REFUSED(onecclSend(&rank, 1, -1, 1, comm, NULL), "-1 is not a data type");
        onecclSend(&rank, 1, onecclInt, 1, comm, NULL); /* a rank that only sends may succeed */
        CHECK(oxcclBarrier(comm, NULL) == onecclInvalidUsage);
    } else {
        CHECK(onecclRecv(&rank, 1, onecclInt, 0, comm, NULL) == onecclInvalidUsage);
    }
}

static void bad_handles(void) {
    onecclComm_t stale, fresh;
    void *out;
    int x;
    OK(oxcclCommInitFromEnv(&stale));
    OK(onecclCommDestroy(stale));
    OK(oxcclCommInitFromEnv(&fresh));
    void *handles[] = {NULL, stale, &x, (void *)1, (void *)-1, (void *)((uintptr_t)fresh & 0xffffffff)};
    EACH(i, sizeof handles / sizeof *handles) {
        REFUSED(onecclAllReduce(&x, &x, 1, onecclInt, onecclSum, handles[i], NULL), "communicator");
        REFUSED(onecclCommCount(handles[i], &x), "communicator");
        REFUSED(onecclCommAbort(handles[i]), "communicator");
        REFUSED(onecclCommDestroy(handles[i]), "communicator");
        CHECK(strstr(onecclGetLastError(handles[i]), "onecclCommDestroy"));
        REFUSED(onecclGetLocalDevicePointer(handles[i], 0, &out), "window");
        REFUSED(oxcclRequestWait(handles[i]), "request");
    }
    CHECK(sum_of(4, fresh) == 4);
}

static void bad_starts(void) {
    onecclUniqueId id;
    onecclComm_t comm = (onecclComm_t)1;
    OK(onecclGetUniqueId(&id));
    REFUSED(onecclCommInitRank(NULL, 1, id, 0), "comm is a null");
    REFUSED(onecclCommInitRank(&comm, 0, id, 0), "not 0");
    REFUSED(onecclCommInitRank(&comm, 2, id, -1), "rank -1");
    REFUSED(onecclCommInitAll(&comm, -1, NULL), "not -1");
    memset(&id, 0xee, sizeof id);
    REFUSED(onecclCommInitRank(&comm, 1, id, 0), "oxccl id");
    CHECK(comm == NULL);
    REFUSED(onecclGetUniqueId(NULL), "uniqueId is a null");
    REFUSED(onecclGetVersion(NULL), "version is a null");
}

static void bad_local_calls(onecclComm_t comm, int x) {
    onecclRedOp_t op;
    oxcclRequest_t request;
    REFUSED(onecclExtractVersionComponents(-1, &x, &x, &x), "not a version");
    REFUSED(onecclCommUserRank(comm, NULL), "rank is a null");
    REFUSED(onecclRedOpCreatePreMulSum(&op, NULL, onecclInt, onecclScalarDevice, comm), "scalar is a null");
    REFUSED(onecclRedOpCreatePreMulSum(&op, &x, onecclInt, 2, comm), "residence");
    REFUSED(onecclRedOpDestroy(onecclSum, comm), "reduction op");
    REFUSED(onecclDevCommDestroy(comm, NULL), "dev_comm is a null");
    void *stream = &x;
    FAILS(oxcclStreamFromCuda(&stream, NULL), onecclFailureGPU, "CUDA");
    CHECK(!stream);

    FAILS(onecclGroupEnd(), onecclInvalidUsage, "no open group");
    EACH(depth, 2) OK(onecclGroupStart());
    FAILS(oxcclGroupEndAsync(&request), onecclInvalidUsage, "outermost");
    OK(onecclGroupEnd());
    make_mistake(0, comm);
    REFUSED(oxcclGroupEndAsync(NULL), "request is a null");
    OK(oxcclGroupEndAsync(&request));
    REFUSED(oxcclRequestWait(request), "99 is not a data type");
    REFUSED(oxcclRequestWait(request), "not a live request");
}

int main(void) {
    for (mistake = 0; mistake < MISTAKES; mistake++)
        for (grouped = 0; grouped < 2; grouped++) {
            on_ranks(2, all_make_it);
            on_ranks(2, one_makes_it);
        }
    on_ranks(2, a_refused_send_takes_a_sequence_number);
    on_ranks(1, bad_local_calls);
    bad_handles();
    bad_starts();
}
