/* Times calls through one interface, by the method of `oxccl bench --per-call`.
 *
 *   timer [-p] [-w] BOARD SECONDS WARMUP CELL...
 *
 * BOARD is an empty file that all ranks can map. -p pins each rank to a CPU, and -w puts the buffers in a window.
 * For each cell, rank 0 prints "cell CELL MICROSECONDS", with no figure if the interface has no such call.
 * The cell steps:MICROSECONDS has the method of `time_steps`, and two figures. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "cell.h"

enum { MIN_CALLS = 5, MAX_CALLS = 100000, MAX_STEPS = 1 << 22, MAX_RANKS = 256, BUSY_LOOKS = 100000, PAGE = 4096 };

static const char STEP_CALL[] = "all-reduce:1024";

static struct {
    _Alignas(128) atomic_ulong arrivals;
    _Alignas(128) atomic_ulong gate;
    _Alignas(128) char note[NOTE_BYTES];
    double slowest[MAX_CALLS];
} *board;

static const struct Interface *interface;
static int rank, ranks, warmup;
static double budget;
static float *memory;

static void require(bool holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "timer: rank %d: %s\n", rank, complaint);
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* The barrier of cli/src/bench/sampler.rs. It says whether all ranks agree. */
static bool meet(bool agrees) {
    const unsigned long objection = 1ul << 32, own = agrees ? 1 : 1 + objection;
    unsigned long closed = board->gate, arrived = atomic_fetch_add(&board->arrivals, own) + own;
    if (arrived % objection == (unsigned long)ranks) {
        atomic_store_explicit(&board->arrivals, 0, memory_order_relaxed);
        atomic_store_explicit(&board->gate, (closed | 1) + 1 + (arrived < objection), memory_order_release);
    }
    for (long looks = 0; board->gate == closed; looks++)
        if (looks > BUSY_LOOKS) sched_yield();
    return board->gate & 1;
}

static int ascending(const void *first, const void *second) {
    return (*(const double *)first > *(const double *)second) - (*(const double *)first < *(const double *)second);
}

static double median_of_slowest(const double *own, int calls) {
    for (int turn = 0; turn < ranks; turn++, meet(true))
        for (int call = 0; turn == rank && call < calls; call++)
            if (rank == 0 || own[call] > board->slowest[call]) board->slowest[call] = own[call];
    if (rank != 0) return 0;
    qsort(board->slowest, calls, sizeof *own, ascending);
    return board->slowest[calls / 2];
}

static struct Cell cell_of(const char *text, int of_rank) {
    struct Cell cell;
    require(read_cell(text, of_rank, ranks, &cell), "a cell is NAME:BYTES, or all-reduce:BYTES:TYPE:OP");
    return cell;
}

/* The floats that each of a cell's buffers needs on any rank. */
static size_t room_for(const char *text) {
    struct Cell root = cell_of(text, 0);
    return ((root.inputs > root.outputs ? root.inputs : root.outputs) + PAGE) / PAGE * PAGE;
}

static struct Cell prepare(const char *text) {
    static size_t counts[MAX_RANKS];
    struct Cell cell = cell_of(text, rank);
    for (int peer = 0; peer < ranks; peer++) counts[peer] = cell.call.count;
    cell.call.counts = counts;
    cell.call.input = memory;
    cell.call.output = cell.call.kind == BROADCAST ? memory : memory + room_for(text);
    memset(cell.call.output, 0xff, cell.outputs * sizeof(float));
    return cell;
}

static void time_cell(const char *text) {
    static double own[MAX_CALLS];
    struct Cell cell = prepare(text);
    float tile[TILE];
    for (size_t index = 0; index < TILE; index++) tile[index] = input_at(&cell.call, index);
    int calls = -warmup;
    double began = seconds();
    do {
        for (size_t done = 0; done < cell.inputs; done += TILE)
            memcpy(memory + done, tile, (cell.inputs - done < TILE ? cell.inputs - done : TILE) * sizeof(float));
        meet(true);
        double start = seconds();
        enum Outcome outcome = interface->call(&cell.call);
        own[calls < 0 ? 0 : calls] = cell.call.seconds > 0 ? cell.call.seconds : seconds() - start;
        if (outcome == UNSUPPORTED) return;
        require(outcome == DONE, "a call failed");
    } while (meet(++calls < MIN_CALLS || (calls < MAX_CALLS && seconds() - began < budget)));

    /* oxccl's tests check every element. Here, a sample shows that the interface was asked for the right thing. */
    for (size_t index = 0; index < cell.outputs; index += 1 + cell.outputs / TILE)
        require(cell.call.output[index] == output_at(&cell.call, index), "a result is wrong");
    double median = median_of_slowest(own, calls);
    if (rank == 0) printf(" %.4f", median * 1e6);
}

/* In each step one rank computes for `work`, and then all make a short all-reduce. No barrier comes between steps,
 * so this shows how the library waits. Prints the mean step on rank 0, and the 99th percentile. */
static void time_steps(double work) {
    static double own[MAX_STEPS];
    struct Call call = prepare(STEP_CALL).call;
    int steps = -warmup;
    double began = seconds(), last = began;
    do {
        while (abs(steps) % ranks == rank && seconds() < last + work) {}
        call.input[0] = steps >= MIN_CALLS && (steps == MAX_STEPS - 1 || seconds() - began > budget);
        require(interface->call(&call) == DONE, "a call failed");
        double now = seconds();
        if (steps < 0) began = now;
        else own[steps] = now - last;
        last = now;
        steps++;
    } while (call.output[0] == 0);
    if (rank != 0) return;
    qsort(own, steps, sizeof *own, ascending);
    printf(" %.4f %.4f", (last - began) / steps * 1e6, own[(long)steps * 99 / 100] * 1e6);
}

static void find_rank(void) {
    const char *const names[][2] = {
        {"OXCCL_RANK", "OXCCL_SIZE"}, {"PMI_RANK", "PMI_SIZE"}, {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}};
    for (size_t launcher = 0; launcher < sizeof names / sizeof *names; launcher++)
        if (getenv(names[launcher][0]) && getenv(names[launcher][1]))
            rank = atoi(getenv(names[launcher][0])), ranks = atoi(getenv(names[launcher][1]));
    require(ranks >= 1 && ranks <= MAX_RANKS, "start it with a launcher, and at most 256 ranks");
}

static void pin(void) {
    cpu_set_t cpus;
    require(sched_getaffinity(0, sizeof cpus, &cpus) == 0, "cannot read the affinity");
    for (int cpu = 0, own = rank % CPU_COUNT(&cpus); cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && own-- != 0) CPU_CLR(cpu, &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "cannot set the affinity");
}

static void join(const char *board_file) {
    int file = open(board_file, O_RDWR);
    require(file >= 0 && ftruncate(file, sizeof *board) == 0, "cannot open the board");
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(board != MAP_FAILED, "cannot map the board");
    require(rank != 0 || interface->write_note(board->note), "cannot start the library");
    meet(true);
    require(interface->join(rank, ranks, board->note), "cannot make a communicator");
}

int run_timer(int argc, char **argv, const struct Interface *timed) {
    const char *usage = "usage: timer [-p] [-w] BOARD SECONDS WARMUP CELL...";
    bool has_window = false;
    interface = timed;
    find_rank();
    for (int flag; (flag = getopt(argc, argv, "pw")) != -1;) {
        require(flag == 'p' || (flag == 'w' && interface->window), usage);
        if (flag == 'p') pin();
        else has_window = true;
    }
    require(argc > optind + 3, usage);
    char **cells = argv + optind + 3, **end = argv + argc;
    budget = atof(argv[optind + 1]), warmup = atoi(argv[optind + 2]);
    join(argv[optind]);

    double work;
    size_t room = room_for(STEP_CALL);
    for (char **cell = cells; cell < end; cell++)
        if (sscanf(*cell, "steps:%lf", &work) != 1 && room_for(*cell) > room) room = room_for(*cell);
    size_t bytes = 2 * room * sizeof(float);
    memory = has_window ? interface->window(bytes) : aligned_alloc(PAGE, bytes);
    require(memory, "cannot allocate the buffers");
    for (char **cell = cells; cell < end; cell++) {
        if (rank == 0) printf("cell %s", *cell);
        if (sscanf(*cell, "steps:%lf", &work) == 1) time_steps(work / 1e6);
        else time_cell(*cell);
        if (rank == 0) puts("");
    }
    fflush(stdout);
    interface->leave();
    return 0;
}
