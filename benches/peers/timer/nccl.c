/* The timer's calls through NCCL's API, on host memory. */
#include <nccl.h>

#include "timer.h"

static ncclComm_t comm;

static bool write_note(void *note) { return !ncclGetUniqueId(note); }
static void leave(void) { ncclCommDestroy(comm); }

static bool join(int rank, int ranks, const void *note) {
    return !ncclCommInitRank(&comm, ranks, *(const ncclUniqueId *)note, rank);
}

static enum Outcome call(struct Call *call) {
    float *in = call->input, *out = call->output;
    size_t count = call->count;
    int rank = call->rank, ranks = call->ranks, peer = rank ^ 1, error = 0;
    ncclComm_t half;
    switch (call->kind) {
    case ALL_REDUCE: return outcome_of(ncclAllReduce(in, out, count, ncclFloat, ncclSum, comm, NULL));
    case ALL_GATHER: return outcome_of(ncclAllGather(in, out, count, ncclFloat, comm, NULL));
    case REDUCE_SCATTER: return outcome_of(ncclReduceScatter(in, out, count, ncclFloat, ncclSum, comm, NULL));
    case ALL_TO_ALL: return outcome_of(ncclAlltoAll(in, out, count, ncclFloat, comm, NULL));
    case BROADCAST: return outcome_of(ncclBroadcast(in, out, count, ncclFloat, 0, comm, NULL));
    case REDUCE: return outcome_of(ncclReduce(in, out, count, ncclFloat, ncclSum, 0, comm, NULL));
    case GATHER: return outcome_of(ncclGather(in, out, count, ncclFloat, 0, comm, NULL));
    case SCATTER: return outcome_of(ncclScatter(in, out, count, ncclFloat, 0, comm, NULL));
    case GROUPED:
        error = ncclGroupStart();
        for (size_t at = 0; at < PARTS * count; at += count)
            error |= ncclAllReduce(in + at, out + at, count, ncclFloat, ncclSum, comm, NULL);
        return outcome_of(error || ncclGroupEnd());
    case ROUND_TRIP:
        return outcome_of(peer < ranks && ((rank < peer && ncclSend(in, count, ncclFloat, peer, comm, NULL)) ||
                                           ncclRecv(out, count, ncclFloat, peer, comm, NULL) ||
                                           (rank > peer && ncclSend(in, count, ncclFloat, peer, comm, NULL))));
    case SHIFT:
        return outcome_of(ncclGroupStart() || ncclRecv(out, count, ncclFloat, (rank + ranks - 1) % ranks, comm, NULL) ||
                          ncclSend(in, count, ncclFloat, (rank + 1) % ranks, comm, NULL) || ncclGroupEnd());
    case MESH:
        error = ncclGroupStart();
        for (peer = 0; peer < ranks; peer++) error |= ncclRecv(out + peer * count, count, ncclFloat, peer, comm, NULL);
        for (int step = 0; step < ranks; step++) {
            peer = (rank + step) % ranks;
            error |= ncclSend(in + peer * count, count, ncclFloat, peer, comm, NULL);
        }
        return outcome_of(error || ncclGroupEnd());
    case SPLIT: return outcome_of(ncclCommSplit(comm, rank % 2, 0, &half, NULL) || ncclCommDestroy(half));
    default: return UNSUPPORTED;
    }
}

const struct Interface timed_interface = {write_note, join, call, leave, NULL};
