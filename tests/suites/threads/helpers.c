/* Says who helps with a long call: "nobody", "pool" or "team". It builds with and without OpenMP.
 *
 * The output's pages are fresh before each call, so whoever writes one takes a page fault. */
#include <dirent.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#include "../../../bindings/c/tests/programs/check.h"

enum { COUNT = (2 << 20) + 3, BYTES = COUNT * sizeof(int), MAX_TRIES = 500 };

static long faults(int whose) {
    struct rusage usage;
    CHECK(getrusage(whose, &usage) == 0);
    return usage.ru_minflt;
}

static int helpers(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[16] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        count += fgets(name, sizeof name, file) && strcmp(name, "oxccl-helper\n") == 0;
        fclose(file);
    }
    closedir(tasks);
    return count;
}

/* Whether other threads than this one wrote some of the result. */
static int is_helped(onecclComm_t comm, const int *input) {
    int *output = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size;
    CHECK(output != MAP_FAILED);
    madvise(output, BYTES, MADV_NOHUGEPAGE);
    long before = faults(RUSAGE_SELF) - faults(RUSAGE_THREAD);
    OK(onecclAllReduce((void *)input, output, COUNT, onecclInt32, onecclSum, comm, NULL));
    long by_others = faults(RUSAGE_SELF) - faults(RUSAGE_THREAD) - before;
    OK(onecclCommCount(comm, &size));
    EACH(i, COUNT) CHECK(output[i] == size * input[i]);
    munmap(output, BYTES);
    return by_others * sysconf(_SC_PAGESIZE) >= 256 << 10;
}

static void check_that_helpers_sleep(void) {
    usleep(200000);
    clock_t before = clock();
    usleep(200000);
    CHECK(clock() - before < CLOCKS_PER_SEC / 20);
}

static void pin(void) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(sched_getcpu(), &only);
    CHECK(sched_setaffinity(0, sizeof only, &only) == 0);
}

static void use_openmp(void) {
#ifdef _OPENMP
    int members = 0;
#pragma omp parallel reduction(+ : members)
    members++;
    CHECK(members > 0);
#endif
}

/* Had a call started the team, the child would wait for ever for threads that it lacks. */
static void start_team_late(onecclComm_t comm, const int *input) {
    CHECK(!is_helped(comm, input));
    if (!spawn()) {
        alarm(30);
        use_openmp();
        _exit(0);
    }
    reap(1);
    use_openmp();
    usleep(1100000);
}

static void report(onecclComm_t comm, int rank) {
    static int input[COUNT];
    EACH(i, COUNT) input[i] = i;
    if (getenv("PIN_AFTER_JOINING")) pin();
    if (getenv("START_TEAM_LATE")) start_team_late(comm, input);
    /* A pool's helper is given nothing if it does not get a core in time. */
    int helped = 0;
    for (int try = 0; try < 2 || (!helped && helpers() && try < MAX_TRIES); try++) helped = is_helped(comm, input);
    int pooled = helpers();
    CHECK(helped || !pooled);
    if (pooled) check_that_helpers_sleep();
    if (rank == 0) puts(pooled ? "pool" : helped ? "team" : "nobody");
    OK(onecclCommDestroy(comm));
    while (helpers()) usleep(1000);
}

/* With a number, that many forked children are the ranks. Else this process is the only one. */
int main(int argc, char **argv) {
    if (!getenv("START_TEAM_LATE")) use_openmp();
    if (argc > 1) {
        on_ranks(atoi(argv[1]), report);
        return 0;
    }
    onecclUniqueId id;
    onecclComm_t comm;
    OK(onecclGetUniqueId(&id));
    OK(onecclCommInitRank(&comm, 1, id, 0));
    report(comm, 0);
}
