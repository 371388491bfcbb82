/* What <oxccl.h> adds. */
#include <oxccl.h>

#include "check.h"

static void gathers_and_uneven_blocks(onecclComm_t comm, int rank) {
    const size_t counts[3] = {1, 0, 2}, starts[3] = {0, 1, 1};
    int in[3] = {10 * rank, 10 * rank + 1, 10 * rank + 2}, out[3] = {0};
    const int is_root = rank == 2;

    OK(oxcclGather(in, is_root ? out : NULL, 1, onecclInt32, 2, comm, NULL));
    if (is_root) CHECK(out[0] == 0 && out[1] == 10 && out[2] == 20);
    OK(oxcclGatherV(in, counts[rank], out, is_root ? counts : NULL, onecclInt32, 2, comm, NULL));
    if (is_root) CHECK(out[0] == 0 && out[1] == 20 && out[2] == 21);
    OK(oxcclScatterV(in, is_root ? counts : NULL, out, counts[rank], onecclInt32, 2, comm, NULL));
    EACH(i, counts[rank]) CHECK(out[i] == 20 + (int)starts[rank] + i);
    OK(oxcclAllGatherV(in, out, counts, onecclInt32, comm, NULL));
    CHECK(out[0] == 0 && out[1] == 20 && out[2] == 21);
    OK(oxcclReduceScatterV(in, out, counts, onecclInt32, onecclAvg, comm, NULL));
    EACH(i, counts[rank]) CHECK(out[i] == 10 + (int)starts[rank] + i);
}

static void short_integers_and_bits(onecclComm_t comm, int rank) {
    const onecclRedOp_t ops[] = {oxcclAnd, oxcclOr, oxcclXor, onecclMax};
    const uint16_t in = rank ? 0x800c : 0x000a, results[] = {0x0008, 0x800e, 0x8006, 0x800c};
    uint16_t out;
    EACH(i, 4) {
        OK(onecclAllReduce(&in, &out, 1, oxcclUint16, ops[i], comm, NULL));
        CHECK(out == results[i]);
    }
    OK(onecclAllReduce(&in, &out, 1, oxcclInt16, onecclMax, comm, NULL));
    CHECK(out == 0x000a);
}

/* A transport that is named carries all traffic. A third is no bf16, and is no level beside a 1000. */
static void compressed_ops(onecclComm_t local, int rank) {
    enum { COUNT = 1 << 14 };
    static float values[COUNT];
    const char *const settings[] = {"OXCCL_TRANSPORT=tcp", "OXCCL_COMPRESSION=int8", NULL};
    const onecclRedOp_t ops[] = {onecclSum,     oxcclSumUncompressed, oxcclSumAsBf16, oxcclSumAsInt8,
                                 oxcclAvgAsInt8, oxcclAvgUncompressed, oxcclAvgAsBf16};
    const float sums[] = {0, 2.f / 3, 171.f / 256, 0, 0, 1.f / 3, 171.f / 512};
    onecclComm_t comm;
    OK(oxcclCommSplitWith(local, 0, rank, &comm, settings));
    EACH(op, 7) {
        EACH(i, COUNT) values[i] = i % 2 ? 1000 : 1.f / 3;
        OK(onecclAllReduce(values, values, COUNT, onecclFloat, ops[op], comm, NULL));
        CHECK(values[0] == sums[op] && values[1] == (op < 4 ? 2000 : 1000));
    }
    OK(onecclCommDestroy(comm));
}

static void requests(void) {
    onecclComm_t comms[2];
    oxcclRequest_t request;
    int value = 1, done = -1;
    OK(onecclCommInitAll(comms, 2, NULL));

    OK(onecclGroupStart());
    OK(oxcclBarrier(comms[0], NULL));
    OK(onecclAllReduce(&value, &value, 1, onecclInt32, onecclSum, comms[0], NULL));
    OK(oxcclGroupEndAsync(&request));
    OK(oxcclRequestTest(request, &done));
    CHECK(done == 0);

    /* Nothing but the background can be driving rank 0, whose request outlives its handle. */
    OK(onecclCommDestroy(comms[0]));
    OK(oxcclBarrier(comms[1], NULL));
    CHECK(sum_of(2, comms[1]) == 3);
    while (!done) OK(oxcclRequestTest(request, &done));
    CHECK(value == 3);
    OK(oxcclRequestWait(request));

    OK(onecclGroupStart());
    OK(oxcclGroupEndAsync(&request));
    OK(oxcclRequestWait(request));
}

static void finalize_waits(onecclComm_t comm, int rank) {
    oxcclRequest_t request;
    int value = 1;
    if (rank == 1) usleep(50000);
    OK(onecclGroupStart());
    OK(onecclAllReduce(&value, &value, 1, onecclInt32, onecclSum, comm, NULL));
    OK(oxcclGroupEndAsync(&request));
    OK(onecclCommFinalize(comm));
    CHECK(value == 2);
}

int main(void) {
    onecclComm_t alone;
    int major, minor, patch;
    CHECK(sscanf(oxcclGetVersionString(), "%d.%d.%d", &major, &minor, &patch) == 3);
    CHECK(major == OXCCL_MAJOR && minor == OXCCL_MINOR && patch == OXCCL_PATCH);
    CHECK(!strcmp(oxcclGetVersionString(), OXCCL_VERSION_STRING));
    on_ranks(3, gathers_and_uneven_blocks);
    on_ranks(2, short_integers_and_bits);
    on_ranks(2, compressed_ops);
    on_ranks(2, finalize_waits);
    requests();
    OK(oxcclCommInitFromEnv(&alone));
    CHECK(is_rank(alone, 0, 1));
}
