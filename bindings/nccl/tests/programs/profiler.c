/* A program can replace a function, and call the library's by its other name. */
#include "check.h"

static int calls;

ncclResult_t pncclCommCount(const ncclComm_t comm, int *count);

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) {
    calls++;
    return pncclCommCount(comm, count);
}

int main(void) {
    ncclComm_t comms[3];
    OK(ncclCommInitAll(comms, 3, NULL));
    CHECK(has_place(comms[2], 2, 3) && calls == 1);
}
