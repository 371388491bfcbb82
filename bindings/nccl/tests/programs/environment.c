/* An error and a start-up. The caller sets variables, and checks the log. */
#include "check.h"

int main(void) {
    int size;
    ncclUniqueId id;
    ncclComm_t comm;
    REFUSED(ncclCommCount(NULL, &size), "null");
    if (ncclGetUniqueId(&id) == ncclSuccess) OK(ncclCommInitRank(&comm, 1, id, 0));

    setenv("OXCCL_LOG", "off", 1);
    ncclResetDebugInit();
    REFUSED(ncclCommUserRank(NULL, &size), "null");
}
