/* A loop that loses a rank half-way, and carries on with the rest.
 *
 *   cc survive.c -I PREFIX/include -L PREFIX/lib -Wl,-rpath,PREFIX/lib -lccl -o survive
 *   oxccl run -n 4 --keep-going -- ./survive 0      # rank 0 dies
 */
#include <oxccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 100, SHARDS = 12, PATIENCE_MS = 10000 };

/* What must be the same on all ranks. */
typedef struct {
    int step, total;
} Model;

static onecclResult_t train(onecclComm_t comm, Model *model, int is_doomed) {
    int rank, size;
    onecclCommUserRank(comm, &rank);
    onecclCommCount(comm, &size);
    /* A call that failed here may have succeeded elsewhere, so all take one rank's model. */
    Model shared = *model;
    onecclResult_t result = onecclBroadcast(&shared, &shared, sizeof shared, onecclInt8, 0, comm, NULL);
    if (result) return result;

    for (*model = shared; model->step < STEPS; model->step++) {
        if (is_doomed && model->step == STEPS / 2) raise(SIGKILL);
        int sum = 0;
        for (int shard = rank; shard < SHARDS; shard += size) sum += shard;
        result = onecclAllReduce(&sum, &sum, 1, onecclInt32, onecclSum, comm, NULL);
        if (result) return result;
        model->total += sum;
    }
    printf("rank %d of %d has finished with %d\n", rank, size, model->total);
    return onecclSuccess;
}

int main(int argc, char **argv) {
    onecclComm_t comm, next;
    onecclResult_t result;
    Model model = {0, 0};
    int rank;
    /* The library logs the cause of any failure. */
    if (oxcclCommInitFromEnv(&comm) || onecclCommUserRank(comm, &rank)) return 1;
    while ((result = train(comm, &model, argc > 1 && atoi(argv[1]) == rank)) == onecclError) {
        if (oxcclCommShrink(comm, PATIENCE_MS, &next, NULL)) return 1;
        onecclCommDestroy(comm);
        comm = next;
    }
    return result || onecclCommDestroy(comm) || model.total != STEPS * SHARDS * (SHARDS - 1) / 2;
}
