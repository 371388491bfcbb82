/* Times a peer's collectives by the method of `oxccl bench --per-call`, on floats.
 *
 *   timer BOARD SECONDS WARMUP COLLECTIVE:BYTES...
 *
 * With -DONECCL it calls oneCCL's C API, and else MPI. BOARD is an empty file that all ranks can map.
 * For each cell, rank 0 prints "cell COLLECTIVE:BYTES MICROSECONDS". */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "timer.h"

enum { MIN_CALLS = 5, MAX_CALLS = 100000, BUSY_LOOKS = 100000, TILE = 1021, PAGE = 4096 };

static const char *const NAMES[] = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "reduce"};

static struct {
    _Alignas(128) atomic_ulong arrivals;
    _Alignas(128) atomic_ulong gate;
    _Alignas(128) char note[NOTE_BYTES];
    double slowest[MAX_CALLS];
} *board;

static int rank, ranks;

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

/* Whole numbers, whose sums are exact in any order. */
static float element(int owner, size_t index) { return (index % TILE * 5 + owner * 11) % 64; }

static float expected(struct Call call, size_t index) {
    size_t block = index / call.count, within = index % call.count, own = rank * call.count + within;
    if (call.collective == ALL_GATHER || call.collective == BROADCAST) return element(block, within);
    if (call.collective == ALL_TO_ALL) return element(block, own);
    float sum = 0;
    for (int owner = 0; owner < ranks; owner++) sum += element(owner, call.collective == REDUCE_SCATTER ? own : index);
    return sum;
}

/* oxccl's tests check every element. Here, a sample shows that the peer was asked for the right thing. */
static void check(struct Call call, size_t outputs) {
    if (call.collective == REDUCE && rank != 0) return;
    for (size_t index = 0; index < outputs; index += 1 + outputs / TILE)
        require(call.output[index] == expected(call, index), "a result is wrong");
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

static double time_cell(enum Collective collective, size_t bytes, float *memory, double budget, int warmup) {
    static double own[MAX_CALLS];
    bool gathers = collective == ALL_GATHER, scatters = collective == REDUCE_SCATTER;
    size_t blocks = gathers || scatters || collective == ALL_TO_ALL ? ranks : 1;
    size_t count = bytes < blocks * sizeof(float) ? 1 : bytes / blocks / sizeof(float);
    size_t inputs = gathers ? count : blocks * count, outputs = scatters ? count : blocks * count;
    /* MPI has a broadcast only in place. */
    float *output = collective == BROADCAST ? memory : memory + (blocks * count + PAGE) / PAGE * PAGE;
    struct Call call = {collective, memory, output, count};
    memset(output, 0xff, outputs * sizeof(float));
    if (collective == BROADCAST && rank != 0) inputs = 0;

    float tile[TILE];
    for (size_t index = 0; index < TILE; index++) tile[index] = element(rank, index);
    int calls = -warmup;
    double began = seconds();
    do {
        for (size_t done = 0; done < inputs; done += TILE)
            memcpy(memory + done, tile, (inputs - done < TILE ? inputs - done : TILE) * sizeof(float));
        meet(true);
        double start = seconds();
        bool has_worked = peer_call(call);
        own[calls < 0 ? 0 : calls] = seconds() - start;
        require(has_worked, "a call failed");
    } while (meet(++calls < MIN_CALLS || (calls < MAX_CALLS && seconds() - began < budget)));
    check(call, outputs);
    return median_of_slowest(own, calls);
}

static size_t bytes_of(const char *cell) {
    require(strchr(cell, ':'), "a cell is COLLECTIVE:BYTES");
    return strtoull(strchr(cell, ':') + 1, NULL, 10);
}

static enum Collective collective_of(const char *cell) {
    enum Collective found = 0;
    size_t length = strcspn(cell, ":");
    while (strncmp(cell, NAMES[found], length) != 0 || NAMES[found][length] != 0)
        require(++found <= REDUCE, "there is no such collective");
    return found;
}

int main(int argc, char **argv) {
    require(argc > 4, "usage: timer BOARD SECONDS WARMUP COLLECTIVE:BYTES...");
    int file = open(argv[1], O_RDWR);
    require(file >= 0 && ftruncate(file, sizeof *board) == 0, "cannot open the board");
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(board != MAP_FAILED, "cannot map the board");
    require(peer_start(&rank, &ranks, board->note), "cannot start the library");
    meet(true);
    require(peer_join(rank, ranks, board->note), "cannot make a communicator");

    size_t largest = 0;
    for (int cell = 4; cell < argc; cell++)
        if (bytes_of(argv[cell]) > largest) largest = bytes_of(argv[cell]);
    float *memory = aligned_alloc(PAGE, 2 * (largest / PAGE + 8) * PAGE);
    require(memory, "cannot allocate the buffers");
    for (int cell = 4; cell < argc; cell++) {
        double time = time_cell(collective_of(argv[cell]), bytes_of(argv[cell]), memory, atof(argv[2]), atoi(argv[3]));
        if (rank == 0) printf("cell %s %.4f\n", argv[cell], time * 1e6);
    }
    fflush(stdout);
    peer_end();
}
