/* A program for CPUs gets host memory, and loads nothing for GPUs, though all of it is there to be found. */
#include <oxccl.h>

#include "../../c/tests/programs/check.h"

static void work(onecclComm_t comm, int rank) {
    const char *const names[] = {"sycl.so", "libze_", "libOpenCL", "libintelocl", "libur_", "libstdc++"};
    onecclWindow_t window;
    void *memory;
    char line[4096];
    int has_library = 0;
    OK(onecclSetDevice(rank));
    OK(onecclMemAlloc(&memory, sizeof(int)));
    OK(onecclCommWindowRegister(comm, memory, sizeof(int), &window, ONECCL_WINDOW_COLL_SYMMETRIC));
    *(int *)memory = 3;
    OK(onecclAllReduce(memory, memory, 1, onecclInt32, onecclSum, comm, NULL));
    CHECK(*(int *)memory == 6);
    REFUSED(oxcclBarrier(comm, &rank), "has not loaded libsycl");

    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);) {
        has_library |= strstr(line, "libccl.so") != NULL;
        EACH(i, sizeof names / sizeof *names) CHECK(!strstr(line, names[i]));
    }
    CHECK(has_library);
}

int main(void) { on_ranks(2, work); }
