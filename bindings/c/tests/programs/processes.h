/* Assertions, and child processes. libnccl's tests use them too. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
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

static inline void set_limit(int resource, rlim_t value) {
    struct rlimit limit;
    CHECK(!getrlimit(resource, &limit));
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    CHECK(!setrlimit(resource, &limit));
}

static inline void reap(int children) {
    int status;
    EACH(i, children) CHECK(wait(&status) > 0 && status == 0);
}
