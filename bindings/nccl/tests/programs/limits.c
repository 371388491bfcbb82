/* As many communicators as the manual promises, under the usual `ulimit -n`. */
#include "check.h"

enum { COMMS = 8192 };

int main(void) {
    static ncclComm_t comms[COMMS + 1];
    set_limit(RLIMIT_NOFILE, 1024);
    EACH(i, COMMS) OK(ncclCommInitRank(&comms[i], 1, new_id(), 0));
    FAILS(ncclCommInitRank(&comms[COMMS], 1, new_id(), 0), ncclInvalidUsage, "8192 live communicators");
    EACH(i, COMMS) CHECK(total(i, comms[i]) == i);
    EACH(i, COMMS) OK(ncclCommDestroy(comms[i]));
}
