/* Each way to make a communicator, all from one thread. */
#include "check.h"

static void add_and_destroy(ncclComm_t comms[2]) {
    int values[2] = {20, 22};
    OK(ncclGroupStart());
    EACH(rank, 2) OK(ncclAllReduce(values + rank, values + rank, 1, ncclInt, ncclSum, comms[rank], NULL));
    OK(ncclGroupEnd());
    EACH(rank, 2) CHECK(values[rank] == 42 && has_place(comms[rank], rank, 2));
    EACH(rank, 2) OK(ncclCommFinalize(comms[rank]));
    EACH(rank, 2) CHECK(state_of(comms[rank]) == ncclSuccess);
    EACH(rank, 2) OK(ncclCommDestroy(comms[rank]));
}

static void blocking(void) {
    ncclComm_t comms[2];
    ncclUniqueId ids[2] = {new_id(), new_id()};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    int device;
    CHECK(memchr(ids[0].internal, 0, NCCL_UNIQUE_ID_BYTES) && sizeof ids[0] == 128);

    OK(ncclGroupStart());
    OK(ncclCommInitRank(&comms[0], 2, ids[1], 0));
    OK(ncclCommInitRankConfig(&comms[1], 2, ids[1], 1, &config));
    OK(ncclGroupEnd());
    add_and_destroy(comms);

    OK(ncclGroupStart());
    EACH(rank, 2) OK(ncclCommInitRankScalable(&comms[rank], 2, rank, 2, ids, NULL));
    OK(ncclGroupEnd());
    add_and_destroy(comms);

    EACH(is_listed, 2) {
        OK(ncclCommInitAll(comms, 2, is_listed ? (int[]){5, 5} : NULL));
        OK(ncclCommCuDevice(comms[1], &device));
        CHECK(device == (is_listed ? 5 : 1));
        add_and_destroy(comms);
    }
}

static void not_blocking(void) {
    /* The config of NCCL 2.14 ended here, and later ones are longer than the header's. */
    struct {
        size_t size;
        unsigned magic, version;
        int blocking;
    } oldest = {sizeof oldest, 0xcafebeef, NCCL_VERSION(2, 14, 3), 0};
    struct {
        ncclConfig_t known;
        char more[64];
    } newer = {NCCL_CONFIG_INITIALIZER, {1}};
    newer.known.size = sizeof newer;
    newer.known.blocking = 0;

    ncclComm_t comms[2];
    ncclUniqueId id = new_id();
    CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, (void *)&oldest) == ncclInProgress);
    CHECK(state_of(comms[0]) == ncclInProgress);
    CHECK(ncclCommInitRankConfig(&comms[1], 2, id, 1, &newer.known) == ncclInProgress);
    CHECK(state_after(ncclInProgress, comms[0]) == ncclSuccess);
    /* The other has not been polled. */
    add_and_destroy(comms);

    /* Nobody comes. */
    CHECK(ncclCommInitRankConfig(&comms[0], 2, new_id(), 0, &newer.known) == ncclInProgress);
    OK(ncclCommAbort(comms[0]));
    setenv("OXCCL_TIMEOUT", "50ms", 1);
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    CHECK(ncclCommInitRankConfig(&comms[0], 2, new_id(), 0, NULL) == ncclInProgress);
    FAILS(state_after(ncclInProgress, comms[0]), ncclRemoteError, "50");
    OK(ncclCommAbort(comms[0]));
    /* The form with no config waits all the same. */
    FAILS(ncclCommInitRank(&comms[0], 2, new_id(), 0), ncclRemoteError, "50");
    CHECK(comms[0] == NCCL_COMM_NULL);
    unsetenv("NCCL_COMM_BLOCKING");
}

static void refused(void) {
    ncclComm_t comms[2];
    ncclUniqueId id = new_id(), foreign;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    memset(&foreign, 0xa5, sizeof foreign);
    REFUSED(ncclCommInitRank(comms, 1, foreign, 0), "not a whole oxccl id");
    REFUSED(ncclCommInitRank(comms, -1, id, 0), "ranks, not -1");
    REFUSED(ncclCommInitRank(comms, 2, id, 2), "rank 2 is not among");
    REFUSED(ncclCommInitRank(NULL, 1, id, 0), "comm is a null pointer");
    REFUSED(ncclCommInitRankScalable(comms, 1, 0, 0, &id, NULL), "there is no id");
    REFUSED(ncclCommInitAll(comms, 2, (int[]){0, -3}), "-3 is not the number of a device");
    config.blocking = 2;
    REFUSED(ncclCommInitRankConfig(comms, 1, id, 0, &config), "must be 0 or 1");
    config.magic = 0;
    REFUSED(ncclCommInitRankConfig(comms, 1, id, 0, &config), "initialiser");
}

/* Rank 0 waits for a rank 1 that has its secret. */
static void guarded_by_the_secret(void) {
    ncclComm_t comm;
    ncclUniqueId id = new_id();
    if (!spawn()) {
        setenv("OXCCL_SECRET", "ours", 1);
        OK(ncclCommInitRank(&comm, 2, id, 0));
        exit(total(1, comm) != 2);
    }
    FAILS(ncclCommInitRank(&comm, 2, id, 1), ncclInvalidArgument, "OXCCL_SECRET differs");
    setenv("OXCCL_SECRET", "ours", 1);
    OK(ncclCommInitRank(&comm, 2, id, 1));
    CHECK(total(1, comm) == 2);
    OK(ncclCommDestroy(comm));
    unsetenv("OXCCL_SECRET");
    reap(1);
}

int main(void) {
    int version;
    OK(ncclGetVersion(&version));
    CHECK(version == NCCL_VERSION(2, 28, 9) && NCCL_VERSION(2, 8, 4) == 2804);
    CHECK(NCCL_VERSION_CODE == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
    blocking();
    refused();
    guarded_by_the_secret();
    not_blocking();
}
