/* Each of oneCCL's calls passes its arguments on in the right places. */
#include "check.h"

enum { SIZE = 3, BLOCK = 5, ALL = SIZE * BLOCK };

static void blocks(onecclComm_t comm, int rank) {
    int in[ALL], out[ALL];
    EACH(i, ALL) in[i] = 100 * rank + i;

    OK(onecclAllReduce(in, out, ALL, onecclInt32, onecclSum, comm, NULL));
    EACH(i, ALL) CHECK(out[i] == 300 + 3 * i);
    OK(onecclReduce(in, rank == 1 ? out : NULL, ALL, onecclInt32, onecclMax, 1, comm, NULL));
    if (rank == 1) EACH(i, ALL) CHECK(out[i] == 200 + i);
    OK(onecclReduceScatter(in, out, BLOCK, onecclInt32, onecclAvg, comm, NULL));
    EACH(i, BLOCK) CHECK(out[i] == 100 + rank * BLOCK + i);
    OK(onecclAllGather(in, out, BLOCK, onecclInt32, comm, NULL));
    EACH(i, ALL) CHECK(out[i] == 100 * (i / BLOCK) + i % BLOCK);
    OK(onecclBroadcast(rank == 2 ? in : NULL, out, ALL, onecclInt32, 2, comm, NULL));
    EACH(i, ALL) CHECK(out[i] == 200 + i);
    OK(onecclScatter(rank == 1 ? in : NULL, out, BLOCK, onecclInt32, 1, comm, NULL));
    EACH(i, BLOCK) CHECK(out[i] == 100 + rank * BLOCK + i);
    OK(onecclAllToAll(in, out, BLOCK, onecclInt32, comm, NULL));
    EACH(i, ALL) CHECK(out[i] == 100 * (i / BLOCK) + rank * BLOCK + i % BLOCK);

    /* Rank r gets r + 1 elements from each. */
    size_t sent[SIZE] = {1, 2, 3}, received[SIZE];
    EACH(peer, SIZE) received[peer] = rank + 1;
    OK(onecclAllToAllV(in, sent, out, received, onecclInt32, comm, NULL));
    EACH(i, SIZE * (rank + 1)) CHECK(out[i] == 100 * (i / (rank + 1)) + rank * (rank + 1) / 2 + i % (rank + 1));

    if (rank == 2) OK(onecclSend(in, ALL, onecclInt32, 0, comm, NULL));
    if (rank == 0) OK(onecclRecv(out, ALL, onecclInt32, 2, comm, NULL));
    if (rank == 0) EACH(i, ALL) CHECK(out[i] == 200 + i);
    OK(onecclAllReduce(NULL, NULL, 0, onecclInt32, onecclSum, comm, NULL));
    OK(onecclCommFinalize(comm));
    OK(onecclCommDestroy(comm));
}

/* The second element shows that the first was not too wide. */
#define REDUCES(type, code, op, first, second, result)                     \
    do {                                                                   \
        type value[2] = {rank ? (type)(second) : (type)(first), (type)7};  \
        OK(onecclAllReduce(value, value, 1, code, op, comm, NULL));        \
        CHECK(value[0] == (type)(result) && value[1] == 7);                \
    } while (0)

static void types_and_ops(onecclComm_t comm, int rank) {
    REDUCES(int8_t, onecclInt8, onecclMin, -2, 1, -2);
    REDUCES(uint8_t, onecclUint8, onecclMin, -2, 1, 1);
    REDUCES(int32_t, onecclInt32, onecclAvg, -2, -7, -4);
    REDUCES(uint32_t, onecclUint32, onecclMax, -2, 1, -2);
    REDUCES(int64_t, onecclInt64, onecclAvg, -(1LL << 40), 0, -(1LL << 39));
    REDUCES(uint64_t, onecclUint64, onecclMax, 1ULL << 63, 1, 1ULL << 63);
    REDUCES(uint16_t, onecclFloat16, onecclSum, 0x3c00, 0x4000, 0x4200); /* 1 + 2 */
    REDUCES(uint16_t, onecclBfloat16, onecclSum, 0x3f80, 0x4000, 0x4040);
    REDUCES(float, onecclFloat32, onecclProd, 1.5, 4, 6);
    REDUCES(double, onecclFloat64, onecclSum, 1e300, 1e300, 2e300);
}

static void pre_multiplied_sums(onecclComm_t comm, int rank) {
    onecclRedOp_t fixed, live;
    float scalar = rank + 1;
    OK(onecclRedOpCreatePreMulSum(&fixed, &scalar, onecclFloat32, onecclScalarHostImmediate, comm));
    OK(onecclRedOpCreatePreMulSum(&live, &scalar, onecclFloat32, onecclScalarDevice, comm));
    scalar *= 2;
    REDUCES(float, onecclFloat32, fixed, 1, 10, 21);
    REDUCES(float, onecclFloat32, live, 1, 10, 42);
    OK(onecclRedOpDestroy(fixed, comm));
    OK(onecclRedOpDestroy(live, comm));
}

static void splits(onecclComm_t comm, int rank) {
    onecclComm_t child = comm;
    OK(onecclCommSplit(comm, rank == 4 ? ONECCL_SPLIT_NOCOLOR : rank % 2, -rank, &child, NULL));
    OK(onecclCommDestroy(comm));
    CHECK(rank == 4 ? child == ONECCL_COMM_NULL : is_rank(child, 1 - rank / 2, 2));
    if (child) CHECK(sum_of(rank, child) == 2 + rank % 2 * 2);
}

int main(void) {
    on_ranks(SIZE, blocks);
    on_ranks(2, types_and_ops);
    on_ranks(2, pre_multiplied_sums);
    on_ranks(5, splits);
}
