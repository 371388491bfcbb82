/* A call costs about the same however many objects the process holds. */
#include <oxccl.h>
#include <time.h>

#include "check.h"

/* A scan of so many objects costs 9 to 500 times as much, which is far outside the noise. */
enum { HELD = 30000, CALLS = 100, TRIALS = 15, ALLOWED_RATIO = 6, BYTES = 4096 };

static onecclComm_t comm;
static int value;
static char *last;

static void allocate(int keep) {
    void *memory;
    OK(onecclMemAlloc(&memory, BYTES));
    if (!keep) OK(onecclMemFree(memory));
}

static void register_buffer(int keep) {
    void *registration;
    OK(onecclCommRegister(comm, &value, sizeof value, &registration));
    if (!keep) OK(onecclCommDeregister(comm, registration));
}

static void create_op(int keep) {
    onecclRedOp_t op;
    OK(onecclRedOpCreatePreMulSum(&op, &value, onecclInt, onecclScalarHostImmediate, comm));
    if (!keep) OK(onecclRedOpDestroy(op, comm));
}

static void request(int keep) {
    oxcclRequest_t request;
    OK(onecclGroupStart());
    OK(oxcclGroupEndAsync(&request));
    if (!keep) OK(oxcclRequestWait(request));
}

static void register_window(int keep) {
    onecclWindow_t window;
    if (keep || !last) OK(onecclMemAlloc((void **)&last, BYTES));
    OK(onecclCommWindowRegister(comm, last, BYTES, &window, ONECCL_WINDOW_DEFAULT));
    if (!keep) OK(onecclCommWindowDeregister(comm, window));
}

static void reduce_outside_windows(int keep) {
    static char buffer[BYTES];
    if (keep) register_window(keep);
    else OK(onecclAllReduce(buffer, buffer, BYTES, onecclChar, onecclSum, comm, NULL));
}

static void destroy_a_communicator(int keep) {
    onecclComm_t other;
    if (keep) {
        EACH(twice, 2) create_op(keep), register_buffer(keep);
        return;
    }
    OK(onecclCommInitAll(&other, 1, NULL));
    OK(onecclCommDestroy(other));
}

/* The least of several trials, in this thread's processor time, so that other load does not count. */
static double cost_of(void (*call)(int keep)) {
    double least = 1e9;
    EACH(trial, TRIALS) {
        struct timespec start, end;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
        EACH(i, CALLS) call(0);
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
        double seconds = (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) / 1e9;
        if (seconds < least) least = seconds;
    }
    return least;
}

static void assert_flat(const char *name, void (*call)(int keep)) {
    if (spawn()) {
        reap(1);
        return;
    }
    OK(onecclCommInitAll(&comm, 1, NULL));
    call(1);
    double with_one = cost_of(call);
    EACH(i, HELD) call(1);
    double ratio = cost_of(call) / with_one;
    if (ratio > ALLOWED_RATIO) fprintf(stderr, "%s costs %.1f times as much\n", name, ratio);
    _exit(0);
}

#define FLAT(call) assert_flat(#call, call)

/* It logs each that is not flat. */
int main(void) {
    FLAT(allocate);
    FLAT(register_buffer);
    FLAT(create_op);
    FLAT(request);
    FLAT(register_window);
    FLAT(reduce_outside_windows);
    FLAT(destroy_a_communicator);
}
