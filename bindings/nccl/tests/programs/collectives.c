/* Each call that moves data, and each type and op. */
#include <stdint.h>

#include "check.h"

enum { RANKS = 3, LONG = 300000 };

#define HOLDS(array, ...) CHECK(!memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})))

/* The greatest of -1, 0 and 1 tells signed from unsigned, and the guard shows the width. */
#define HAS_GREATEST(type, code, expected)                                     \
    do {                                                                       \
        type pair[2] = {(type)(rank - 1), (type)rank};                         \
        OK(ncclAllReduce(pair, pair, 1, code, ncclMax, comm, NULL));           \
        CHECK(pair[0] == (type)(expected) && pair[1] == (type)rank);           \
    } while (0)

static void types(ncclComm_t comm, int rank) {
    HAS_GREATEST(int8_t, ncclInt8, 1);
    HAS_GREATEST(uint8_t, ncclUint8, -1);
    HAS_GREATEST(int32_t, ncclInt32, 1);
    HAS_GREATEST(uint32_t, ncclUint32, -1);
    HAS_GREATEST(int64_t, ncclInt64, 1);
    HAS_GREATEST(uint64_t, ncclUint64, -1);
    HAS_GREATEST(float, ncclFloat32, 1);
    HAS_GREATEST(double, ncclFloat64, 1);
    /* 1 + 1 + 1. */
    uint16_t half = 0x3c00, brain = 0x3f80;
    OK(ncclAllReduce(&half, &half, 1, ncclFloat16, ncclSum, comm, NULL));
    OK(ncclAllReduce(&brain, &brain, 1, ncclBfloat16, ncclSum, comm, NULL));
    CHECK(half == 0x4200 && brain == 0x4040);
    /* 1 + 1 + 1, and a sum of the greatest number, which saturates. */
    uint8_t e4m3[] = {0x38, 0x7e}, e5m2[] = {0x3c, 0xfb};
    OK(ncclAllReduce(e4m3, e4m3, 2, ncclFloat8e4m3, ncclSum, comm, NULL));
    OK(ncclAllReduce(e5m2, e5m2, 2, ncclFloat8e5m2, ncclSum, comm, NULL));
    CHECK(!memcmp(e4m3, "\x44\x7e", 2) && !memcmp(e5m2, "\x42\xfb", 2));
    for (int type = ncclFloat8e4m3; type <= ncclFloat8e5m2; type++) {
        uint8_t own = 0xfd + rank, all[RANKS + 1] = {0};
        OK(ncclAllGather(&own, all, 1, type, comm, NULL));
        CHECK(!memcmp(all, "\xfd\xfe\xff", sizeof all));
    }
}

static void ops(ncclComm_t comm, int rank) {
    const float expected[] = {[ncclSum] = 9, [ncclProd] = 24, [ncclMax] = 4, [ncclMin] = 2, [ncclAvg] = 3};
    float own = rank + 2, result;
    EACH(op, ncclNumOps) {
        OK(ncclAllReduce(&own, &result, 1, ncclFloat, op, comm, NULL));
        CHECK(result == expected[op]);
    }
    /* As nccl-tests expects, the sum of integers wraps before it is divided: 150 is -106. */
    int8_t small = 50;
    OK(ncclAllReduce(&small, &small, 1, ncclInt8, ncclAvg, comm, NULL));
    CHECK(small == -35);
    /* As in PyTorch, the op is destroyed before its call starts. Only one kind of scalar is read then. */
    EACH(residence, 2) {
        float scalar = 10;
        ncclRedOp_t op;
        OK(ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat, residence, comm));
        OK(ncclGroupStart());
        OK(ncclAllReduce(&own, &result, 1, ncclFloat, op, comm, NULL));
        OK(ncclRedOpDestroy(op, comm));
        scalar = rank;
        OK(ncclGroupEnd());
        CHECK(result == (residence == ncclScalarDevice ? 11 : 90));
    }
}

static void shapes(ncclComm_t comm, int rank) {
    int in[RANKS] = {rank, 10 + rank, 20 + rank}, out[RANKS] = {0};
    OK(ncclReduce(in, rank == 1 ? out : NULL, RANKS, ncclInt, ncclSum, 1, comm, NULL));
    if (rank == 1) HOLDS(out, 3, 33, 63);
    OK(ncclReduceScatter(in, out, 1, ncclInt, ncclSum, comm, NULL));
    HOLDS(out, 30 * rank + 3);
    OK(ncclBroadcast(rank == 2 ? in : NULL, out, RANKS, ncclInt, 2, comm, NULL));
    HOLDS(out, 2, 12, 22);
    OK(ncclAlltoAll(in, out, 1, ncclInt, comm, NULL));
    HOLDS(out, 10 * rank, 10 * rank + 1, 10 * rank + 2);
    OK(ncclGather(in + 1, rank == 2 ? out : NULL, 1, ncclInt, 2, comm, NULL));
    if (rank == 2) HOLDS(out, 10, 11, 12);
    OK(ncclScatter(rank == 1 ? in : NULL, out, 1, ncclInt, 1, comm, NULL));
    HOLDS(out, 10 * rank + 1);
    OK(ncclAllGather(in + rank, in, 1, ncclInt, comm, NULL));
    HOLDS(in, 0, 11, 22);
    OK(ncclBcast(out, 1, ncclInt, 2, comm, NULL));
    HOLDS(out, 21);

    /* An empty collective needs no partner. */
    if (rank == 0) OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));
    CHECK(total(rank, comm) == 3);
}

/* An uneven all-to-all as PyTorch makes it: with empty blocks, long ones, and one to the rank itself. */
static void messages(ncclComm_t comm, int rank) {
    static int sent[RANKS][LONG], received[RANKS][LONG];
    OK(ncclGroupStart());
    EACH(peer, RANKS) {
        EACH(i, LONG) sent[peer][i] = i + 100 * rank + 10 * peer;
        OK(ncclGroupStart());
        OK(ncclSend(rank ? sent[peer] : NULL, rank ? LONG : 0, ncclInt, peer, comm, NULL));
        OK(ncclRecv(peer ? received[peer] : NULL, peer ? LONG : 0, ncclInt, peer, comm, NULL));
        OK(ncclGroupEnd());
    }
    OK(ncclGroupEnd());
    EACH(peer, RANKS) EACH(i, LONG) CHECK(received[peer][i] == (peer ? i + 100 * peer + 10 * rank : 0));

    int token = rank;
    if (rank == 2) OK(ncclSend(&token, 1, ncclInt, 0, comm, NULL));
    if (rank == 0) OK(ncclRecv(&token, 1, ncclInt, 2, comm, NULL));
    CHECK(total(token, comm) == 5);
}

static void all(ncclComm_t comm, int rank) {
    CHECK(has_place(comm, rank, RANKS));
    types(comm, rank);
    ops(comm, rank);
    shapes(comm, rank);
    messages(comm, rank);
    OK(ncclCommFinalize(comm));
    OK(ncclCommDestroy(comm));
}

int main(void) { on_ranks(RANKS, all); }
