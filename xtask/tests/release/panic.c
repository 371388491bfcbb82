/* A panic in the optimised library unwinds to the API, and the program's own backtraces still work. */
#include <errno.h>
#include <oneapi/ccl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

static __thread int is_clock_broken;

/* Rust's standard library panics if this fails. */
int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!is_clock_broken) return syscall(SYS_clock_gettime, clock, time);
    errno = EINVAL;
    return -1;
}

static _Unwind_Reason_Code count(struct _Unwind_Context *frame, void *frames) {
    (void)frame;
    ++*(int *)frames;
    return _URC_NO_REASON;
}

int main(void) {
    onecclUniqueId id;
    onecclComm_t comm;
    int frames = 0;
    _Unwind_Backtrace(count, &frames);
    if (frames == 0 || onecclGetUniqueId(&id) != onecclSuccess) return 1;
    is_clock_broken = 1;
    if (onecclCommInitRank(&comm, 2, id, 0) != onecclInternalError) return 2;
    puts(onecclGetLastError(NULL));
    return 0;
}
