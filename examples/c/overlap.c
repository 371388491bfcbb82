/* Averages one layer's gradient, with no copy, while the next is computed. Build it as all_reduce.c. */
#include <oxccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { LAYERS = 4, WEIGHTS = 1 << 18 };

/* The library has logged the cause. */
static void must(onecclResult_t result) {
    if (result != onecclSuccess) exit(1);
}

int main(void) {
    const size_t bytes = sizeof(float) * LAYERS * WEIGHTS;
    onecclComm_t comm;
    onecclWindow_t window;
    oxcclRequest_t requests[LAYERS];
    void *memory;
    int rank, size, wrong = 0;

    must(oxcclCommInitFromEnv(&comm));
    must(onecclCommUserRank(comm, &rank));
    must(onecclCommCount(comm, &size));
    must(onecclMemAlloc(&memory, bytes));
    must(onecclCommWindowRegister(comm, memory, bytes, &window, ONECCL_WINDOW_DEFAULT));

    float *gradients = (float *)memory;
    for (int layer = 0; layer < LAYERS; layer++) {
        float *gradient = gradients + layer * WEIGHTS;
        for (int i = 0; i < WEIGHTS; i++) gradient[i] = 2 * rank + layer;
        must(onecclGroupStart());
        must(onecclAllReduce(gradient, gradient, WEIGHTS, onecclFloat32, onecclAvg, comm, NULL));
        must(oxcclGroupEndAsync(&requests[layer]));
    }
    for (int layer = 0; layer < LAYERS; layer++) must(oxcclRequestWait(requests[layer]));

    for (int i = 0; i < LAYERS * WEIGHTS; i++) wrong += gradients[i] != size - 1 + i / WEIGHTS;
    printf("rank %d: %d layers averaged, %d wrong values\n", rank, LAYERS, wrong);
    must(onecclCommDestroy(comm));
    must(onecclMemFree(memory));
    return wrong != 0;
}
