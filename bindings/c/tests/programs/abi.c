/* The sizes and values of oneCCL 2022.2, which programs built for it have compiled in. */
#include "check.h"

#define COUNT_UP(...)                                               \
    do {                                                            \
        const int values[] = {__VA_ARGS__};                         \
        EACH(i, sizeof values / sizeof(int)) CHECK(values[i] == i); \
    } while (0)

static void constants(void) {
    COUNT_UP(onecclSuccess, onecclError, onecclSystemError, onecclInternalError, onecclInvalidArgument,
             onecclInvalidUsage, onecclInProgress, onecclFailureGPU, onecclFailureCPU, onecclAllocFailureCPU,
             onecclAllocFailureGPU, onecclPluginException, onecclNotImplemented);
    COUNT_UP(onecclInt8, onecclUint8, onecclInt32, onecclUint32, onecclInt64, onecclUint64, onecclFloat16,
             onecclFloat32, onecclFloat64, onecclBfloat16);
    COUNT_UP(onecclSum, onecclProd, onecclMax, onecclMin, onecclAvg, onecclNumOps);
    COUNT_UP(onecclScalarDevice, onecclScalarHostImmediate);
    COUNT_UP(ONECCL_WINDOW_DEFAULT, ONECCL_WINDOW_COLL_SYMMETRIC);
    CHECK(onecclChar == 0 && onecclInt == 2 && onecclHalf == 6 && onecclFloat == 7 && onecclDouble == 8);
    CHECK(onecclMaxRedOp == 0x7fffffff && ONECCL_SPLIT_NOCOLOR == -1 && onecclLegacyCPU == 0xbaaaaaae);
}

static void layouts(void) {
    CHECK(sizeof(onecclUniqueId) == 4096 && __alignof__(onecclUniqueId) == 1);
    CHECK(offsetof(onecclUniqueId, nccl) == 512 && offsetof(onecclUniqueId, any) == 1024);
    CHECK(sizeof(onecclResult_t) == 4 && sizeof(onecclDataType_t) == 4 && sizeof(onecclRedOp_t) == 4);
    CHECK(sizeof(onecclDevComm_t) == 64 && sizeof(onecclDevCommRequirements_t) == 4);
    CHECK(offsetof(onecclConfig_t, blocking) == 16 && offsetof(onecclConfig_t, netName) == 32);
    CHECK(offsetof(onecclConfig_t, plugin) == 48);
    onecclConfig_t config = ONECCL_CONFIG_INITIALIZER;
    CHECK(config.size == 56 && config.magic == 0xcafebeef && config.version == 20220200);
    CHECK(config.blocking == INT_MIN && config.multiThreaded == INT_MIN && !config.netName && !config.plugin);
}

static void versions_and_strings(void) {
    int code, major, minor, patch;
    OK(onecclGetVersion(&code));
    CHECK(code == ONECCL_VERSION_CODE);
    OK(onecclExtractVersionComponents(ONECCL_VERSION(2021, 17, 3), &major, &minor, &patch));
    CHECK(major == 2021 && minor == 17 && patch == 3);
    /* The last is for every unknown code. */
    EACH(a, onecclNotImplemented + 2)
    EACH(b, a) CHECK(strcmp(onecclGetErrorString((onecclResult_t)a), onecclGetErrorString((onecclResult_t)b)));
    CHECK(!strcmp(onecclGetLastError(NULL), ""));
}

static void callers_that_are_careless(void) {
    onecclUniqueId id;
    onecclConfig_t config;
    onecclComm_t comm;
    OK(onecclGetUniqueId(&id));
    size_t length = strlen(id.data);
    CHECK(length < 128);
    memset(id.data + length + 1, 0xee, sizeof id - length - 1);
    memset(&config, 0xee, sizeof config);
    OK(onecclCommInitRankConfig(&comm, 1, id, 0, &config));
    CHECK(is_rank(comm, 0, 1));
}

int main(void) {
    constants();
    layouts();
    versions_and_strings();
    callers_that_are_careless();
}
