/* Groups: order cannot deadlock, and one thread can drive several ranks. */
#include "check.h"

/* More than the library buffers, so a send must wait for its receive. */
enum { SIZE = 3, LARGE = 8 << 20 };
static char outgoing[LARGE], incoming[LARGE];

static void everyone_sends_first_on_two_communicators(onecclComm_t comm, int rank) {
    onecclComm_t comms[2] = {comm, NULL};
    const int half = LARGE / 2, next = (rank + 1) % SIZE, previous = (rank + SIZE - 1) % SIZE;
    OK(onecclCommSplit(comm, 0, 0, &comms[1], NULL));
    EACH(i, 2) memset(outgoing + i * half, 10 * i + rank + 1, half);

    OK(onecclGroupStart());
    OK(onecclGroupStart());
    EACH(i, 2) OK(onecclSend(outgoing + i * half, half, onecclChar, next, comms[i], NULL));
    OK(onecclGroupEnd());
    EACH(i, 2) OK(onecclRecv(incoming + (1 - i) * half, half, onecclChar, previous, comms[1 - i], NULL));
    CHECK(incoming[0] == 0);
    OK(onecclGroupEnd());
    EACH(i, LARGE) CHECK(incoming[i] == 10 * (i / half) + previous + 1);
}

static void arguments_are_kept_until_the_end(onecclComm_t comm, int rank) {
    size_t counts[2] = {1, 1};
    int in[2] = {rank, rank}, out[2] = {-1, -1}, scalar = 5, sum, late_sum;
    onecclRedOp_t op, late_op;
    OK(onecclRedOpCreatePreMulSum(&op, &scalar, onecclInt32, onecclScalarHostImmediate, comm));
    OK(onecclRedOpCreatePreMulSum(&late_op, &scalar, onecclInt32, onecclScalarDevice, comm));
    OK(onecclGroupStart());
    OK(onecclAllToAllV(in, counts, out, counts, onecclInt32, comm, NULL));
    OK(onecclAllReduce(in, &sum, 1, onecclInt32, op, comm, NULL));
    OK(onecclAllReduce(in, &late_sum, 1, onecclInt32, late_op, comm, NULL));
    counts[0] = counts[1] = scalar = 1000;
    OK(onecclRedOpDestroy(op, comm));
    OK(onecclCommDestroy(comm));
    OK(onecclGroupEnd());
    CHECK(out[0] == 0 && out[1] == 1 && sum == 5);
    /* A scalar on the device is data, and so is read when its call runs. */
    CHECK(late_sum == 1000);
}

static void one_thread_drives_every_rank(void) {
    onecclUniqueId id;
    onecclComm_t comms[SIZE], children[SIZE];
    onecclWindow_t windows[SIZE];
    void *memory[SIZE];
    int before[SIZE], after[SIZE], device;
    OK(onecclGetUniqueId(&id));

    OK(onecclGroupStart());
    EACH(rank, SIZE) {
        OK(onecclSetDevice(10 + rank));
        OK(onecclCommInitRank(&comms[rank], SIZE, id, rank));
    }
    OK(onecclGroupEnd());

    /* The send waits for a receive that comes after all the set-up. */
    memset(outgoing, 9, LARGE);
    OK(onecclGroupStart());
    OK(onecclSend(outgoing, LARGE, onecclChar, 1, comms[0], NULL));
    EACH(rank, SIZE) {
        before[rank] = rank + 1;
        OK(onecclMemAlloc(&memory[rank], 64));
        OK(onecclAllReduce(&before[rank], &before[rank], 1, onecclInt32, onecclSum, comms[rank], NULL));
        OK(onecclCommSplit(comms[rank], 0, -rank, &children[rank], NULL));
        OK(onecclCommWindowRegister(comms[rank], memory[rank], 64, &windows[rank], ONECCL_WINDOW_DEFAULT));
        OK(onecclAllReduce(&before[rank], &after[rank], 1, onecclInt32, onecclSum, comms[rank], NULL));
    }
    OK(onecclRecv(incoming, LARGE, onecclChar, 0, comms[1], NULL));
    OK(onecclGroupEnd());

    CHECK(!memcmp(incoming, outgoing, LARGE));
    EACH(rank, SIZE) {
        CHECK(after[rank] == 18 && is_rank(children[rank], SIZE - 1 - rank, SIZE));
        OK(onecclCommDevice(children[rank], &device));
        CHECK(device == 10 + rank);
        OK(onecclCommWindowDeregister(comms[rank], windows[rank]));
    }
}

int main(void) {
    on_ranks(SIZE, everyone_sends_first_on_two_communicators);
    on_ranks(2, arguments_are_kept_until_the_end);
    one_thread_drives_every_rank();
}
