/* Ranks as threads, and what each thread keeps to itself. */
#include <pthread.h>

#include "check.h"

enum { SIZE = 4 };
static onecclComm_t comms[SIZE];

static void *be_a_rank(void *argument) {
    onecclComm_t comm = *(onecclComm_t *)argument, child;
    int rank, device;
    OK(onecclCommUserRank(comm, &rank));
    OK(onecclCommDevice(comm, &device));
    CHECK(&comms[rank] == argument && device == 7 - rank);
    EACH(round, 10) {
        OK(onecclCommSplit(comm, rank % 2, 0, &child, NULL));
        EACH(call, 20) CHECK(sum_of(call, comm) == SIZE * call && sum_of(round, child) == 2 * round);
        OK(onecclCommDestroy(child));
    }
    OK(onecclCommDestroy(comm));
    return NULL;
}

int main(void) {
    const int devices[SIZE] = {7, 6, 5, 4};
    pthread_t threads[SIZE];
    OK(onecclCommInitAll(comms, SIZE, devices));
    /* It must not hold back the calls of other threads. */
    OK(onecclGroupStart());
    EACH(rank, SIZE) CHECK(!pthread_create(&threads[rank], NULL, be_a_rank, &comms[rank]));
    EACH(rank, SIZE) CHECK(!pthread_join(threads[rank], NULL));
    OK(onecclGroupEnd());
}
