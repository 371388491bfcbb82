/* The calls of each peer. The root is rank 0, and reductions are sums. */
enum Collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE };

struct Call {
    enum Collective collective;
    float *input, *output;
    /* The elements that one rank sends to one other. */
    size_t count;
};

/* What rank 0 writes to the note as it starts, all can read as they join. */
enum { NOTE_BYTES = 4096 };

#ifdef ONECCL
#include <oneapi/ccl.h>

_Static_assert(sizeof(onecclUniqueId) <= NOTE_BYTES, "the id must fit the note");

static onecclComm_t comm;

static bool peer_start(int *rank, int *ranks, void *note) {
    if (!getenv("PMI_RANK") || !getenv("PMI_SIZE")) return false;
    *rank = atoi(getenv("PMI_RANK"));
    *ranks = atoi(getenv("PMI_SIZE"));
    return *rank != 0 || onecclGetUniqueId(note) == onecclSuccess;
}

static bool peer_join(int rank, int ranks, const void *note) {
    return onecclCommInitRank(&comm, ranks, *(const onecclUniqueId *)note, rank) == onecclSuccess;
}

static bool peer_call(struct Call call) {
    float *in = call.input, *out = call.output;
    switch (call.collective) {
    case ALL_REDUCE: return !onecclAllReduce(in, out, call.count, onecclFloat32, onecclSum, comm, NULL);
    case ALL_GATHER: return !onecclAllGather(in, out, call.count, onecclFloat32, comm, NULL);
    case REDUCE_SCATTER: return !onecclReduceScatter(in, out, call.count, onecclFloat32, onecclSum, comm, NULL);
    case ALL_TO_ALL: return !onecclAllToAll(in, out, call.count, onecclFloat32, comm, NULL);
    case BROADCAST: return !onecclBroadcast(in, out, call.count, onecclFloat32, 0, comm, NULL);
    case REDUCE: return !onecclReduce(in, out, call.count, onecclFloat32, onecclSum, 0, comm, NULL);
    }
    return false;
}

static void peer_end(void) { onecclCommDestroy(comm); }

#else
#include <mpi.h>

static bool peer_start(int *rank, int *ranks, void *note) {
    return !MPI_Init(NULL, NULL) && !MPI_Comm_rank(MPI_COMM_WORLD, rank) && !MPI_Comm_size(MPI_COMM_WORLD, ranks);
}

static bool peer_join(int rank, int ranks, const void *note) { return true; }

static bool peer_call(struct Call call) {
    float *in = call.input, *out = call.output;
    int count = call.count;
    switch (call.collective) {
    case ALL_REDUCE: return !MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    case ALL_GATHER: return !MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
    case REDUCE_SCATTER: return !MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    case ALL_TO_ALL: return !MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
    case BROADCAST: return !MPI_Bcast(out, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
    case REDUCE: return !MPI_Reduce(in, out, count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD);
    }
    return false;
}

static void peer_end(void) { MPI_Finalize(); }
#endif
