/* Forks into two ranks that sum a number. It uses only what oneCCL's own header has. */
#include <oneapi/ccl.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    onecclUniqueId id;
    onecclComm_t comm;
    int status = 0;

    const onecclResult_t result = onecclGetUniqueId(&id);
    if (result != onecclSuccess) {
        printf("result %d: %s\n", (int)result, onecclGetLastError(NULL));
        return 2;
    }

    const pid_t child = fork();
    const int rank = child == 0;
    int sum = rank ? 40 : 2;
    if (child < 0 || onecclCommInitRank(&comm, 2, id, rank) ||
        onecclAllReduce(&sum, &sum, 1, onecclInt32, onecclSum, comm, NULL) || onecclCommDestroy(comm))
        return 1;
    if (child && waitpid(child, &status, 0) != child) return 1;
    printf("rank %d has %d\n", rank, sum);
    return status != 0;
}
