/* The timer's calls through oneCCL's C API. With -DOXCCL it has oxccl's additions too. */
#include <oxccl.h>

#include "timer.h"

_Static_assert(sizeof(onecclUniqueId) <= NOTE_BYTES, "the id must fit the note");

static onecclComm_t comm;

static bool write_note(void *note) { return !onecclGetUniqueId(note); }
static void leave(void) { onecclCommDestroy(comm); }

static bool join(int rank, int ranks, const void *note) {
    return !onecclCommInitRank(&comm, ranks, *(const onecclUniqueId *)note, rank);
}

#ifdef OXCCL
static void *open_window(size_t bytes, onecclWindow_t *window) {
    void *memory;
    bool has_failed = onecclMemAlloc(&memory, bytes) ||
                      onecclCommWindowRegister(comm, memory, bytes, window, ONECCL_WINDOW_COLL_SYMMETRIC);
    return has_failed ? NULL : memory;
}

static void *window(size_t bytes) { return open_window(bytes, &(onecclWindow_t){0}); }

static int join_again(const struct Call *call) {
    onecclUniqueId id;
    onecclComm_t other;
    return (call->rank == 0 && onecclGetUniqueId(&id)) ||
           onecclBroadcast(&id, &id, sizeof id, onecclUint8, 0, comm, NULL) ||
           onecclCommInitRank(&other, call->ranks, id, call->rank) || onecclCommDestroy(other);
}

static int make_other(const struct Call *call) {
    float *in = call->input, *out = call->output;
    size_t count = call->count, bytes = count * sizeof(float);
    int rank = call->rank, ranks = call->ranks, peer = rank ^ 1, error = 0;
    oxcclRequest_t request;
    onecclComm_t half;
    onecclWindow_t window;
    switch (call->kind) {
    case GATHER: return oxcclGather(in, out, count, onecclFloat, 0, comm, NULL);
    case SCATTER: return onecclScatter(in, out, count, onecclFloat, 0, comm, NULL);
    case BARRIER: return oxcclBarrier(comm, NULL);
    case ALL_GATHER_V: return oxcclAllGatherV(in, out, call->counts, onecclFloat, comm, NULL);
    case REDUCE_SCATTER_V: return oxcclReduceScatterV(in, out, call->counts, onecclFloat, onecclSum, comm, NULL);
    case ALL_TO_ALL_V: return onecclAllToAllV(in, call->counts, out, call->counts, onecclFloat, comm, NULL);
    case GATHER_V: return oxcclGatherV(in, count, out, call->counts, onecclFloat, 0, comm, NULL);
    case SCATTER_V: return oxcclScatterV(in, call->counts, out, count, onecclFloat, 0, comm, NULL);
    case REQUEST:
        return onecclGroupStart() || onecclAllReduce(in, out, count, onecclFloat, onecclSum, comm, NULL) ||
               oxcclGroupEndAsync(&request) || oxcclRequestWait(request);
    case BURST:
    case GROUPED:
        error = call->kind == GROUPED && onecclGroupStart();
        for (size_t at = 0; at < PARTS * count; at += count)
            error |= onecclAllReduce(in + at, out + at, count, onecclFloat, onecclSum, comm, NULL);
        return error || (call->kind == GROUPED && onecclGroupEnd());
    case ROUND_TRIP:
        return peer < ranks && ((rank < peer && onecclSend(in, count, onecclFloat, peer, comm, NULL)) ||
                                onecclRecv(out, count, onecclFloat, peer, comm, NULL) ||
                                (rank > peer && onecclSend(in, count, onecclFloat, peer, comm, NULL)));
    case TAGGED:
        return peer < ranks && ((rank < peer && oxcclSendTagged(in, bytes, peer, 0, comm)) ||
                                oxcclRecvTagged(out, bytes, OXCCL_ANY_RANK, 0, comm, NULL) ||
                                (rank > peer && oxcclSendTagged(in, bytes, peer, 0, comm)));
    case SHIFT:
        return onecclGroupStart() || onecclRecv(out, count, onecclFloat, (rank + ranks - 1) % ranks, comm, NULL) ||
               onecclSend(in, count, onecclFloat, (rank + 1) % ranks, comm, NULL) || onecclGroupEnd();
    case MESH:
        error = onecclGroupStart();
        for (peer = 0; peer < ranks; peer++) error |= onecclRecv(out + peer * count, count, onecclFloat, peer, comm, NULL);
        for (int step = 0; step < ranks; step++) {
            peer = (rank + step) % ranks;
            error |= onecclSend(in + peer * count, count, onecclFloat, peer, comm, NULL);
        }
        return error || onecclGroupEnd();
    case WINDOW: return !(in = open_window(bytes, &window)) || onecclCommWindowDeregister(comm, window) || onecclMemFree(in);
    case SPLIT: return onecclCommSplit(comm, rank % 2, 0, &half, NULL) || onecclCommDestroy(half);
    default: return join_again(call);
    }
}
#endif

static enum Outcome call(struct Call *call) {
    float *in = call->input, *out = call->output;
    size_t count = call->count;
    switch (call->kind) {
    case ALL_REDUCE: return outcome_of(onecclAllReduce(in, out, count, call->type, call->op, comm, NULL));
    case ALL_GATHER: return outcome_of(onecclAllGather(in, out, count, onecclFloat, comm, NULL));
    case REDUCE_SCATTER: return outcome_of(onecclReduceScatter(in, out, count, onecclFloat, onecclSum, comm, NULL));
    case ALL_TO_ALL: return outcome_of(onecclAllToAll(in, out, count, onecclFloat, comm, NULL));
    case BROADCAST: return outcome_of(onecclBroadcast(in, out, count, onecclFloat, 0, comm, NULL));
    case REDUCE: return outcome_of(onecclReduce(in, out, count, onecclFloat, onecclSum, 0, comm, NULL));
#ifdef OXCCL
    default: return outcome_of(make_other(call));
#else
    default: return UNSUPPORTED;
#endif
    }
}

const struct Interface timed_interface = {
    write_note, join, call, leave,
#ifdef OXCCL
    window,
#endif
};
