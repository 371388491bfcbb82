/* A rank that does what its arguments say, in order. */
#include <dlfcn.h>
#include <oxccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int join(void) {
    onecclComm_t comm;
    int rank, size;
    if (oxcclCommInitFromEnv(&comm) || onecclCommUserRank(comm, &rank) || onecclCommCount(comm, &size))
        return 1;
    int sum = rank + 1;
    if (onecclAllReduce(&sum, &sum, 1, onecclInt32, onecclSum, comm, NULL)) return 1;
    printf("joined as %d of %d\n", rank, size);
    return fflush(stdout) || onecclCommDestroy(comm) || sum != size * (size + 1) / 2;
}

/* The child runs the exit handlers. */
static int fork_and_exit(void) {
    int status;
    if (fork() == 0) exit(0);
    return wait(&status) < 0 || status != 0;
}

/* Loads MPI on first use, as Python would. */
static int call_mpi(const char *name) {
    void *library = dlopen("./mpi.so", RTLD_NOW | RTLD_LOCAL);
    int (*function)(void) = library ? (int (*)(void))dlsym(library, name) : NULL;
    return !function || function();
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        const char *step = argv[i];
        if (!strcmp(step, "join") ? join() : !strcmp(step, "fork") ? fork_and_exit() : call_mpi(step)) {
            fprintf(stderr, "step %d has failed: %s\n", i, step);
            return 1;
        }
    }
    return 0;
}
