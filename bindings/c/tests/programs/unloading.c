/* dlclose with live communicators, whose threads still run the library's code. */
#include <dlfcn.h>

#include "check.h"

int main(void) {
    __typeof__(onecclCommInitAll) *init_all;
    onecclComm_t comms[2];
    CHECK(!dlopen("libccl.so.2", RTLD_NOW | RTLD_NOLOAD));
    void *library = dlopen("libccl.so.2", RTLD_NOW);
    CHECK(library);
    *(void **)&init_all = dlsym(library, "onecclCommInitAll");
    OK(init_all(comms, 2, NULL));
    CHECK(!dlclose(library));
    CHECK(dlopen("libccl.so.2", RTLD_NOW | RTLD_NOLOAD));
}
