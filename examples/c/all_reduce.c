/* Sums a number over all ranks.
 *
 *   cc all_reduce.c -I PREFIX/include -L PREFIX/lib -Wl,-rpath,PREFIX/lib -lccl -o all_reduce
 *   oxccl run -n 4 -- ./all_reduce
 */
#include <oxccl.h>
#include <stdio.h>

int main(void) {
    onecclComm_t comm;
    int rank, size;
    /* The library logs the cause of any failure. */
    if (oxcclCommInitFromEnv(&comm) || onecclCommUserRank(comm, &rank) || onecclCommCount(comm, &size))
        return 1;

    int sum = rank + 1;
    if (onecclAllReduce(&sum, &sum, 1, onecclInt32, onecclSum, comm, NULL)) return 1;
    printf("rank %d: 1 + ... + %d = %d\n", rank, size, sum);

    return onecclCommDestroy(comm) || sum != size * (size + 1) / 2;
}
