/* Tagged sends and receives. */
#include <oxccl.h>

#include "check.h"

static void tagged(onecclComm_t comm, int rank) {
    char text[8] = "", other[8] = "";
    oxcclStatus_t status, second;
    oxcclRequest_t request;
    size_t cancelled;
    if (rank == 1) {
        OK(oxcclBarrier(comm, NULL));
        OK(oxcclSendTagged("one", 4, 0, 1, comm));
        OK(oxcclSendTagged("too long", 9, 0, 2, comm));
        OK(oxcclSendTagged("three", 6, 0, 3, comm));
        OK(oxcclSendTagged("", 0, 0, UINT64_MAX, comm));
        OK(oxcclBarrier(comm, NULL));
        return;
    }
    OK(onecclGroupStart());
    OK(oxcclRecvTagged(text, sizeof text, OXCCL_ANY_RANK, 1, comm, &status));
    OK(oxcclGroupEndAsync(&request));
    OK(oxcclRequestCancel(request, &cancelled));
    FAILS(oxcclRequestWait(request), onecclError, "cancelled its recv from any rank with tag 1");
    CHECK(cancelled == 1 && status.rank == -1);

    OK(onecclGroupStart());
    OK(oxcclRecvTagged(text, sizeof text, OXCCL_ANY_RANK, 3, comm, &status));
    OK(oxcclBarrier(comm, NULL));
    OK(oxcclRecvTagged(other, sizeof other, 1, 1, comm, &second));
    OK(onecclGroupEnd());
    CHECK(!strcmp(text, "three") && status.rank == 1 && status.bytes == 6);
    CHECK(!strcmp(other, "one") && second.rank == 1 && second.bytes == 4);

    CHECK(oxcclRecvTagged(text, sizeof text, 1, 2, comm, &status) != onecclSuccess && status.rank == -1);
    REFUSED(oxcclRecvTagged(text, sizeof text, -2, 0, comm, NULL), "peer -2 is not among the 2 ranks");
    OK(oxcclRecvTagged(NULL, 0, 1, UINT64_MAX, comm, NULL));
    OK(oxcclBarrier(comm, NULL));
}

int main(void) { on_ranks(2, tagged); }
