/* Splitting, and shrinking in both ways. */
#include "check.h"

static int gate[2];

static void splits(ncclComm_t comm, int rank) {
    ncclComm_t child = comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = 1;
    OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : INT_MAX, -rank, &child, &config));
    CHECK(rank == 1 ? !child : has_place(child, rank == 0, 2) && total(rank, child) == 2);
    CHECK(total(rank, comm) == 3);
}

static void splits_in_a_group(void) {
    ncclComm_t comms[2], children[2];
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclGroupStart());
    EACH(rank, 2) OK(ncclCommSplit(comms[rank], 0, -rank, &children[rank], NULL));
    OK(ncclGroupEnd());
    EACH(rank, 2) CHECK(has_place(children[rank], 1 - rank, 2));
}

static void shrinks_and_keeps_the_parent(ncclComm_t comm, int rank) {
    ncclComm_t child;
    if (rank == 0) {
        REFUSED(ncclCommShrink(comm, (int[]){0}, 1, &child, NULL, 0), "rank 0 is excluded");
        REFUSED(ncclCommShrink(comm, (int[]){-1}, 1, &child, NULL, 0), "rank -1 is not among");
        REFUSED(ncclCommShrink(comm, NULL, 1, &child, NULL, 0), "not a list of 1 ranks");
        REFUSED(ncclCommShrink(comm, (int[]){1}, 1, &child, NULL, 2), "shrink flags");
    } else {
        OK(ncclCommShrink(comm, (int[]){0}, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
        CHECK(has_place(child, rank - 1, 2) && total(rank, child) == 3);
    }
    CHECK(total(rank, comm) == 3);
}

/* Rank 0 dies and rank 2 hangs, and neither is waited for. */
static void shrinks_after_a_failure(ncclComm_t comm, int rank) {
    int value = 0, excluded[] = {2, 0};
    char byte = 0;
    ncclComm_t child;
    if (rank == 0) {
        EACH(i, 3) CHECK(read(gate[0], &byte, 1) == 1);
        _exit(0);
    }
    CHECK(write(gate[1], &byte, 1) == 1);
    if (rank == 2) {
        /* Not before rank 0 has had its bytes. */
        while (state_of(comm) == ncclSuccess) usleep(1000);
        CHECK(read(gate[0], &byte, 1) == 1);
        return;
    }
    FAILS(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "rank 0");
    FAILS(ncclCommShrink(comm, excluded, 2, &child, NULL, NCCL_SHRINK_DEFAULT), ncclRemoteError, "SHRINK_ABORT");
    OK(ncclCommShrink(comm, excluded, 2, &child, NULL, NCCL_SHRINK_ABORT));
    /* PyTorch waits for this, and later finalises the parent. */
    CHECK(state_of(comm) == ncclSuccess);
    OK(ncclCommFinalize(comm));
    OK(ncclCommDestroy(comm));
    CHECK(has_place(child, rank / 2, 2) && total(rank, child) == 4);
    if (rank == 1) CHECK(write(gate[1], &byte, 1) == 1);
}

static void shrinks_after_a_revoke(void) {
    int value = 0;
    ncclComm_t comms[2], child;
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclCommRevoke(comms[1], NCCL_REVOKE_DEFAULT));
    CHECK(state_of(comms[1]) == ncclSuccess);
    FAILS(ncclBcast(&value, 1, ncclInt, 1, comms[0], NULL), ncclRemoteError, "rank 1 aborted");
    OK(ncclCommShrink(comms[1], (int[]){0}, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
    CHECK(has_place(child, 0, 1));
}

/* The other rank is alive and not excluded. With no timeout set, the wait is the same but takes 30 minutes. */
static void gives_up_on_a_rank_that_never_comes(void) {
    ncclComm_t comms[2], child;
    setenv("OXCCL_TIMEOUT", "200ms", 1);
    EACH(rank, 2) {
        OK(ncclCommInitAll(comms, 2, NULL));
        CHECK(ncclCommShrink(comms[rank], NULL, 0, &child, NULL, NCCL_SHRINK_DEFAULT) != ncclSuccess && !child);
        CHECK(strstr(ncclGetLastError(NULL), "timed out after 200 ms"));
        CHECK(ncclCommShrink(comms[rank], NULL, 0, &child, NULL, NCCL_SHRINK_ABORT) != ncclSuccess && !child);
        CHECK(strstr(ncclGetLastError(NULL), "within 200 ms; missing: rank"));
    }
}

int main(void) {
    CHECK(!pipe(gate));
    EACH(is_over_tcp, 2) {
        if (is_over_tcp) setenv("OXCCL_TRANSPORT", "tcp", 1), setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        on_ranks(3, splits);
        on_ranks(3, shrinks_and_keeps_the_parent);
        on_ranks(4, shrinks_after_a_failure);
    }
    splits_in_a_group();
    shrinks_after_a_revoke();
    gives_up_on_a_rank_that_never_comes();
}
