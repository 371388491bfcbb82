/* The types and constants of oneCCL's C API. Every size and value here is part of the ABI. */
#ifndef ONECCL_C_TYPES_H
#define ONECCL_C_TYPES_H

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* The ABI has an anonymous union, and enumerators beyond int. C99 has neither. */
#ifdef __GNUC__
#define ONECCL_EXTENSION_ __extension__
#else
#define ONECCL_EXTENSION_
#endif

/* The oneCCL release whose API this is. */
#define ONECCL_MAJOR 2022
#define ONECCL_MINOR 2
#define ONECCL_PATCH 0
#define ONECCL_SUFFIX 0
#define ONECCL_VERSION(major, minor, patch) (10000 * (major) + 100 * (minor) + (patch))
#define ONECCL_VERSION_CODE ONECCL_VERSION(ONECCL_MAJOR, ONECCL_MINOR, ONECCL_PATCH)

typedef enum {
    onecclSuccess = 0,
    onecclError = 1,           /* a rank died or left, a wait timed out, or a rank aborted */
    onecclSystemError = 2,     /* the operating system refused something */
    onecclInternalError = 3,   /* a bug in the library */
    onecclInvalidArgument = 4, /* an argument or a setting was refused, and nothing was sent */
    onecclInvalidUsage = 5,    /* ranks disagree, or the call cannot be made here */
    onecclInProgress = 6,
    onecclFailureGPU = 7,
    onecclFailureCPU = 8,
    onecclAllocFailureCPU = 9,
    onecclAllocFailureGPU = 10,
    onecclPluginException = 11,
    onecclNotImplemented = 12
} onecclResult_t;

/* Elements and reductions */

typedef enum {
    onecclInt8 = 0,
    onecclUint8 = 1,
    onecclInt32 = 2,
    onecclUint32 = 3,
    onecclInt64 = 4,
    onecclUint64 = 5,
    onecclFloat16 = 6,
    onecclFloat32 = 7,
    onecclFloat64 = 8,
    onecclBfloat16 = 9,
    onecclChar = onecclInt8,
    onecclInt = onecclInt32,
    onecclHalf = onecclFloat16,
    onecclFloat = onecclFloat32,
    onecclDouble = onecclFloat64
} onecclDataType_t;

typedef enum {
    onecclSum = 0,
    onecclProd = 1,
    onecclMax = 2,
    onecclMin = 3,
    onecclAvg = 4,
    onecclNumOps = 5,
    onecclMaxRedOp = INT_MAX /* makes room for the ops of onecclRedOpCreatePreMulSum */
} onecclRedOp_t;

typedef enum { onecclNumOps_dummy = 5 } onecclRedOp_dummy_t;

typedef enum {
    onecclScalarDevice = 0,       /* read each time a call uses the op */
    onecclScalarHostImmediate = 1 /* read once, when the op is created */
} onecclScalarResidence_t;

/* Communicators */

typedef struct onecclComm *onecclComm_t;
#define ONECCL_COMM_NULL NULL
#define ONECCL_SPLIT_NOCOLOR (-1)

/* `data` holds a C string of under 128 bytes. What follows its NUL is ignored. */
#define ONECCL_UNIQUE_ID_BYTES 4096
ONECCL_EXTENSION_ typedef struct {
    ONECCL_EXTENSION_ union {
        char data[ONECCL_UNIQUE_ID_BYTES];
        ONECCL_EXTENSION_ struct {
            char legacy[512], nccl[512], any[2048];
        };
    };
} onecclUniqueId;

ONECCL_EXTENSION_ typedef enum {
    onecclPluginAny = 0,
    onecclLegacy = 0xbaaaaaad,
    onecclLegacyCPU = 0xbaaaaaae,
    onecclNull = 0xdeadbeef,
    onecclUserBackend = 0xf8f8f8f8
} onecclPluginType_t;

/* Accepted for compatibility. No field has any effect. */
typedef struct onecclConfig {
    size_t size;
    unsigned int magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, multiThreaded;
    onecclPluginType_t plugin;
} onecclConfig_t;

#define ONECCL_CONFIG_UNDEF_INT INT_MIN
#define ONECCL_CONFIG_UNDEF_PTR NULL
#define ONECCL_UNDEF_FLOAT (-1.0f)
#define ONECCL_CONFIG_INITIALIZER                                                                        \
    {sizeof(onecclConfig_t), 0xcafebeef, ONECCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, \
     INT_MIN, INT_MIN, onecclPluginAny}

/* Windows and device communicators */

typedef void *onecclWindow_t;
typedef enum { ONECCL_WINDOW_DEFAULT = 0, ONECCL_WINDOW_COLL_SYMMETRIC = 1 } onecclWindowFlags_t;

#define ONECCL_DEV_COMM_WORDS 8
typedef struct {
    void *opaque[ONECCL_DEV_COMM_WORDS];
} onecclDevComm_t;

typedef struct {
    int lsa_barrier_count;
} onecclDevCommRequirements_t;

#endif
