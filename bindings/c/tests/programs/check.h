/* Assertions, and ranks as forked processes. */
#include <oneapi/ccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DEADLINE_SECONDS = 120 };

#define CHECK(condition)                                                        \
    do {                                                                        \
        if (!(condition)) {                                                     \
            fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
            _exit(1);                                                           \
        }                                                                       \
    } while (0)
#define OK(call) CHECK((call) == onecclSuccess)
#define FAILS(call, result, cause) CHECK((call) == (result) && strstr(onecclGetLastError(NULL), cause))
#define REFUSED(call, cause) FAILS(call, onecclInvalidArgument, cause)
#define EACH(i, end) for (int i = 0; i < (int)(end); i++)

__attribute__((constructor)) static void bound_in_time(void) { alarm(DEADLINE_SECONDS); }

/* A fork whose child dies with its parent. */
static inline pid_t spawn(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        bound_in_time();
    }
    return child;
}

static inline void reap(int children) {
    int status;
    EACH(i, children) CHECK(wait(&status) > 0 && status == 0);
}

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
