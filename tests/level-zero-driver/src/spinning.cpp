#include "spinning.hpp"

#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>

#include "driver.hpp"

namespace driver {

// It sleeps rather than yields: a yield would give a whole time slice to any busy process of the machine.
// After the first sleeps, the kernel probably waits for a rank that is far behind, so they grow longer.
constexpr long RUN_NS = 40'000, SHORT_SLEEP_NS = 40'000, LONG_SLEEP_NS = 200'000;
constexpr unsigned SHORT_SLEEPS = 50;

static std::atomic<bool> are_kernels_stopped = false;
static thread_local timer_t sleep_timer;
static thread_local volatile bool is_sharing = false;
static thread_local volatile unsigned sleeps = 0;

static void set_timer(long nanoseconds) {
    itimerspec once{{}, {0, nanoseconds}};
    timer_settime(sleep_timer, 0, &once, nullptr);
}

static void sleep_briefly(int) {
    if (!is_sharing)
        return;
    int saved = errno;
    bool is_spinning = ++sleeps > SHORT_SLEEPS;
    timespec length{0, is_spinning ? LONG_SLEEP_NS : SHORT_SLEEP_NS};
    nanosleep(&length, nullptr);
    // Not sooner, when the thread may still be in the OpenCL runtime, and hold one of its locks.
    while (is_spinning && are_kernels_stopped)
        pause();
    set_timer(RUN_NS);
    errno = saved;
}

static void create_timer() {
    int number = SIGRTMAX - 5;
    struct sigaction action = {};
    action.sa_handler = sleep_briefly;
    action.sa_flags = SA_RESTART;
    sigaddset(&action.sa_mask, number);
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = number;
    event._sigev_un._tid = gettid();
    REQUIRE(sigaction(number, &action, nullptr) == 0 &&
                pthread_sigmask(SIG_UNBLOCK, &action.sa_mask, nullptr) == 0 &&
                timer_create(CLOCK_MONOTONIC, &event, &sleep_timer) == 0,
            "cannot create a timer: %m");
    prctl(PR_SET_TIMERSLACK, 1);
}

SharedCpu::SharedCpu() {
    static thread_local bool has_timer = false;
    if (!std::exchange(has_timer, true))
        create_timer();
    sleeps = 0;
    is_sharing = true;
    set_timer(RUN_NS);
}

SharedCpu::~SharedCpu() {
    is_sharing = false;
    set_timer(0);
}

void stop_spinning_kernels() { are_kernels_stopped = true; }

} // namespace driver
