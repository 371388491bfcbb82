/* As XGBoost loads it: with dlopen, and a dlclose while the library's threads still run. */
#include <dlfcn.h>

#include "check.h"

#define FIND(name)          \
    __typeof__(name) *name; \
    CHECK((*(void **)&name = dlsym(library, #name)))

int main(void) {
    CHECK(!dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD));
    void *library = dlopen("libnccl.so.2", RTLD_LAZY);
    CHECK(library);
    FIND(ncclGetUniqueId);
    FIND(ncclCommInitRankConfig);

    ncclUniqueId id;
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    CHECK(ncclGetUniqueId(&id) == ncclSuccess);
    CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
    CHECK(!dlclose(library) && dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD));
}
