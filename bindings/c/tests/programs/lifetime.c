/* Fork, exit and leaks. */
#include <dirent.h>
#include <oxccl.h>
#include <pthread.h>

#include "check.h"

static onecclComm_t survivor;

static void a_child_leaves_its_parent_alone(onecclComm_t comm, int rank) {
    void *memory;
    OK(onecclMemAlloc(&memory, sizeof rank));
    *(int *)memory = 7;
    if (!spawn()) {
        FAILS(oxcclBarrier(comm, NULL), onecclInvalidUsage, "forked child");
        OK(onecclCommAbort(comm));
        OK(onecclMemFree(memory));
        exit(0);
    }
    reap(1);
    CHECK(sum_of(*(int *)memory, comm) == 14);
}

static void use_every_table(void) {
    onecclComm_t comm;
    onecclWindow_t window;
    onecclRedOp_t op;
    oxcclRequest_t request;
    void *memory, *registration;
    OK(oxcclCommInitFromEnv(&comm));
    OK(onecclMemAlloc(&memory, 8));
    OK(onecclCommRegister(comm, memory, 8, &registration));
    OK(onecclCommWindowRegister(comm, memory, 8, &window, ONECCL_WINDOW_DEFAULT));
    OK(onecclRedOpCreatePreMulSum(&op, memory, onecclInt, onecclScalarDevice, comm));
    OK(onecclGroupStart());
    OK(oxcclBarrier(comm, NULL));
    OK(oxcclGroupEndAsync(&request));
    OK(oxcclRequestWait(request));
    OK(onecclMemFree(memory));
    OK(onecclCommDestroy(comm));
}

static void *keep_busy(void *unused) {
    for (;;) use_every_table();
    return unused;
}

/* It also exits while the other thread is in the library. */
static void forks_while_another_thread_is_busy(onecclComm_t comm, int rank) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, keep_busy, NULL));
    EACH(i, 30) {
        if (!spawn()) use_every_table(), exit(0);
        reap(1);
    }
    CHECK(is_rank(comm, rank, 1));
}

/* By now the thread's destructors have run. */
static void at_exit(void) {
    OK(onecclGroupStart());
    OK(oxcclBarrier(survivor, NULL));
    OK(onecclGroupEnd());
    OK(onecclCommDestroy(survivor));
    REFUSED(onecclCommDestroy(survivor), "not a live communicator");
}

static void calls_from_an_exit_handler(onecclComm_t comm, int rank) {
    survivor = comm;
    atexit(at_exit);
    OK(onecclGroupStart());
    REFUSED(onecclCommCount(NULL, &rank), "null");
    OK(onecclGroupEnd());
}

/* Descriptors, threads and shared mappings. */
static int resources(void) {
    const char *folders[] = {"/proc/self/fd", "/proc/self/task"};
    char line[4096];
    int count = 0;
    EACH(i, 2) {
        DIR *folder = opendir(folders[i]);
        while (readdir(folder)) count++;
        closedir(folder);
    }
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) count += strstr(line, "memfd:") != NULL;
    fclose(maps);
    return count;
}

static void destroy_frees_what_was_left_registered(void) {
    int before = resources();
    EACH(i, 20) use_every_table();
    /* A thread stays listed for a moment after it has been joined. */
    for (int tries = 0; resources() != before; tries++) {
        CHECK(tries < 1000);
        usleep(10000);
    }
}

int main(void) {
    on_ranks(2, a_child_leaves_its_parent_alone);
    on_ranks(1, forks_while_another_thread_is_busy);
    on_ranks(2, calls_from_an_exit_handler);
    destroy_frees_what_was_left_registered();
}
