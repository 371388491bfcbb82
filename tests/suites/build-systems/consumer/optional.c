/* Uses the dlopen mode as an optional dependency would: optional LIBRARY... tries each path in turn. */
static const char *path;

#define OXCCL_DLOPEN
#define OXCCL_DLOPEN_LIBRARY path
#include <oxccl.h>
#include <stdio.h>

int main(int count, char **paths) {
    onecclComm_t comm;
    int version = 0;
    for (int i = 1; i < count; i++) {
        path = paths[i];
        const char *error = oxcclDlopenError();
        printf("%s\n", error ? error : "opened");
    }
    onecclDebugInit();
    printf("version: %d", (int)onecclGetVersion(&version));
    printf(" %d\n", version);
    printf("init: %d\n", (int)oxcclCommInitFromEnv(&comm));
    return 0;
}
