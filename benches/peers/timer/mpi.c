/* The timer's calls through MPI. */
#include <mpi.h>

#include "timer.h"

#define WORLD MPI_COMM_WORLD

enum { MAX_RANKS = 256 };

static bool write_note(void *note) { return true; }
static bool join(int rank, int ranks, const void *note) { return !MPI_Init(NULL, NULL); }
static void leave(void) { MPI_Finalize(); }

static enum Outcome all_reduce(const struct Call *call) {
    static const MPI_Datatype types[16] = {
        MPI_INT8_T, MPI_UINT8_T, MPI_INT32_T, MPI_UINT32_T, MPI_INT64_T, MPI_UINT64_T,
        [7] = MPI_FLOAT, MPI_DOUBLE, [14] = MPI_INT16_T, MPI_UINT16_T};
    static const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN, [0x100] = MPI_BAND, MPI_BOR, MPI_BXOR};
    if (!types[call->type] || !ops[call->op]) return UNSUPPORTED;
    return outcome_of(MPI_Allreduce(call->input, call->output, call->count, types[call->type], ops[call->op], WORLD));
}

static int uneven(const struct Call *call) {
    int counts[MAX_RANKS], starts[MAX_RANKS], count = call->count;
    float *in = call->input, *out = call->output;
    for (int peer = 0; peer < call->ranks; peer++) counts[peer] = count, starts[peer] = peer * count;
    switch (call->kind) {
    case ALL_GATHER_V: return MPI_Allgatherv(in, count, MPI_FLOAT, out, counts, starts, MPI_FLOAT, WORLD);
    case REDUCE_SCATTER_V: return MPI_Reduce_scatter(in, out, counts, MPI_FLOAT, MPI_SUM, WORLD);
    case ALL_TO_ALL_V: return MPI_Alltoallv(in, counts, starts, MPI_FLOAT, out, counts, starts, MPI_FLOAT, WORLD);
    case GATHER_V: return MPI_Gatherv(in, count, MPI_FLOAT, out, counts, starts, MPI_FLOAT, 0, WORLD);
    default: return MPI_Scatterv(in, counts, starts, MPI_FLOAT, out, count, MPI_FLOAT, 0, WORLD);
    }
}

static int round_trip(const struct Call *call, int peer, int source) {
    if (peer == call->ranks) return 0;
    return (call->rank < peer && MPI_Send(call->input, call->count, MPI_FLOAT, peer, 0, WORLD)) ||
           MPI_Recv(call->output, call->count, MPI_FLOAT, source, 0, WORLD, MPI_STATUS_IGNORE) ||
           (call->rank > peer && MPI_Send(call->input, call->count, MPI_FLOAT, peer, 0, WORLD));
}

static int make(const struct Call *call) {
    float *in = call->input, *out = call->output;
    int count = call->count, rank = call->rank, ranks = call->ranks, error = 0;
    MPI_Request requests[2 * MAX_RANKS];
    MPI_Comm half;
    MPI_Win window;
    switch (call->kind) {
    case ALL_GATHER: return MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, WORLD);
    case REDUCE_SCATTER: return MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, WORLD);
    case ALL_TO_ALL: return MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, WORLD);
    case BROADCAST: return MPI_Bcast(out, count, MPI_FLOAT, 0, WORLD);
    case REDUCE: return MPI_Reduce(in, out, count, MPI_FLOAT, MPI_SUM, 0, WORLD);
    case GATHER: return MPI_Gather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, 0, WORLD);
    case SCATTER: return MPI_Scatter(in, count, MPI_FLOAT, out, count, MPI_FLOAT, 0, WORLD);
    case BARRIER: return MPI_Barrier(WORLD);
    case REQUEST:
        return MPI_Iallreduce(in, out, count, MPI_FLOAT, MPI_SUM, WORLD, requests) ||
               MPI_Wait(requests, MPI_STATUS_IGNORE);
    case BURST:
        for (size_t at = 0; at < PARTS * call->count; at += count)
            error |= MPI_Allreduce(in + at, out + at, count, MPI_FLOAT, MPI_SUM, WORLD);
        return error;
    case GROUPED:
        for (size_t at = 0, part = 0; part < PARTS; at += count, part++)
            error |= MPI_Iallreduce(in + at, out + at, count, MPI_FLOAT, MPI_SUM, WORLD, &requests[part]);
        return error || MPI_Waitall(PARTS, requests, MPI_STATUSES_IGNORE);
    case ROUND_TRIP: return round_trip(call, rank ^ 1, rank ^ 1);
    case TAGGED: return round_trip(call, rank ^ 1, MPI_ANY_SOURCE);
    case SHIFT:
        return MPI_Sendrecv(in, count, MPI_FLOAT, (rank + 1) % ranks, 0, out, count, MPI_FLOAT,
                            (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
    case MESH:
        for (int peer = 0; peer < ranks; peer++)
            error |= MPI_Irecv(out + peer * call->count, count, MPI_FLOAT, peer, 0, WORLD, &requests[peer]);
        for (int step = 0; step < ranks; step++) {
            int peer = (rank + step) % ranks;
            error |= MPI_Isend(in + peer * call->count, count, MPI_FLOAT, peer, 0, WORLD, &requests[ranks + peer]);
        }
        return error || MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
    case WINDOW:
        return MPI_Win_allocate_shared(call->count * sizeof(float), 1, MPI_INFO_NULL, WORLD, &in, &window) ||
               MPI_Win_free(&window);
    case SPLIT: return MPI_Comm_split(WORLD, rank % 2, 0, &half) || MPI_Comm_free(&half);
    default: return uneven(call);
    }
}

static enum Outcome call(struct Call *call) {
    return call->kind == ALL_REDUCE ? all_reduce(call) : call->kind == JOIN ? UNSUPPORTED : outcome_of(make(call));
}

const struct Interface timed_interface = {write_note, join, call, leave, NULL};
