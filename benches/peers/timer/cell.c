#include "cell.h"

#include <stdio.h>
#include <string.h>

/* Each kind's name, and the kind that gives the same result. */
static const struct {
    const char *name;
    enum Kind like;
} TABLE[KINDS] = {
    {"all-reduce", ALL_REDUCE}, {"all-gather", ALL_GATHER}, {"reduce-scatter", REDUCE_SCATTER},
    {"all-to-all", ALL_TO_ALL}, {"broadcast", BROADCAST}, {"reduce", REDUCE}, {"gather", GATHER},
    {"scatter", SCATTER}, {"barrier", BARRIER}, {"all-gather-v", ALL_GATHER}, {"reduce-scatter-v", REDUCE_SCATTER},
    {"all-to-all-v", ALL_TO_ALL}, {"gather-v", GATHER}, {"scatter-v", SCATTER}, {"request", ALL_REDUCE},
    {"burst", BURST}, {"grouped", BURST}, {"round-trip", ROUND_TRIP}, {"tagged", ROUND_TRIP}, {"shift", SHIFT},
    {"mesh", ALL_TO_ALL}, {"window", BARRIER}, {"split", BARRIER}, {"join", BARRIER},
};

/* By oneCCL's numbers, with oxccl's 16-bit integers. */
static const size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, [14] = 2, 2};
enum { FLOAT = 7, SUM = 0 };

/* How many blocks of `count` elements this rank's input and output have. */
static void count_blocks(const struct Call *call, size_t *inputs, size_t *outputs) {
    size_t all = call->ranks, at_root = call->rank == 0;
    switch (TABLE[call->kind].like) {
    case ALL_GATHER: *inputs = 1, *outputs = all; break;
    case REDUCE_SCATTER: *inputs = all, *outputs = 1; break;
    case ALL_TO_ALL: *inputs = *outputs = all; break;
    case BROADCAST: *inputs = at_root, *outputs = 1; break;
    case REDUCE: *inputs = 1, *outputs = at_root; break;
    case GATHER: *inputs = 1, *outputs = at_root * all; break;
    case SCATTER: *inputs = at_root * all, *outputs = 1; break;
    case BARRIER: *inputs = *outputs = 0; break;
    case BURST: *inputs = *outputs = PARTS; break;
    case ROUND_TRIP: *inputs = *outputs = (call->rank ^ 1) < call->ranks; break;
    default: *inputs = *outputs = 1;
    }
}

bool read_cell(const char *text, int rank, int ranks, struct Cell *cell) {
    char name[32];
    size_t bytes, inputs, outputs;
    struct Call call = {.ranks = ranks, .type = FLOAT, .op = SUM};
    if (sscanf(text, "%31[^:]:%zu:%d:%d", name, &bytes, &call.type, &call.op) < 2) return false;
    while (strcmp(name, TABLE[call.kind].name) != 0)
        if (++call.kind == KINDS) return false;
    size_t width = (size_t)call.type < sizeof WIDTHS / sizeof *WIDTHS ? WIDTHS[call.type] : 0;
    if (width == 0) return false;

    /* The root's buffers are the largest. */
    count_blocks(&call, &inputs, &outputs);
    size_t blocks = inputs > outputs ? inputs : outputs > 0 ? outputs : 1;
    call.count = bytes < blocks * width ? 1 : bytes / blocks / width;
    call.rank = rank;
    count_blocks(&call, &inputs, &outputs);
    size_t floats = call.count * width / sizeof(float);
    *cell = (struct Cell){call, inputs * floats, outputs * floats};
    return true;
}

/* Whole numbers, whose sums are exact in any order. Other types and ops get zeros, which they all leave zero. */
static float element(const struct Call *call, int owner, size_t index) {
    return call->type == FLOAT && call->op == SUM ? (index % TILE * 5 + owner * 11) % 64 : 0;
}

float input_at(const struct Call *call, size_t index) { return element(call, call->rank, index); }

float output_at(const struct Call *call, size_t index) {
    size_t block = index / call->count, within = index % call->count, own = call->rank * call->count + within;
    float sum = 0;
    switch (TABLE[call->kind].like) {
    case ALL_GATHER:
    case GATHER:
    case BROADCAST: return element(call, block, within);
    case ALL_TO_ALL:
    case SCATTER: return element(call, block, own);
    case ROUND_TRIP: return element(call, call->rank ^ 1, index);
    case SHIFT: return element(call, (call->rank + call->ranks - 1) % call->ranks, index);
    case REDUCE_SCATTER: index = own; break;
    default: break;
    }
    for (int owner = 0; owner < call->ranks; owner++) sum += element(call, owner, index);
    return sum;
}
