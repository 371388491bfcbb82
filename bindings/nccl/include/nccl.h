/* NCCL's API, on oxccl. Programs that were built with NVIDIA's header work too.
 *
 * A function that fails logs why, and leaves the same text for ncclGetLastError. A null or stale handle,
 * or a null pointer for a result, gives ncclInvalidArgument.
 *
 * The library also has these from later releases, which need NVIDIA's header: the collectives' Config forms
 * (without launchCompletionEvent), ncclWinGetUserPtr, ncclGetPeerDevicePointer, ncclGetLsaDevicePointer,
 * ncclPutSignal, ncclSignal and ncclWaitSignal. For the last three, a communicator's first window takes a
 * second window, and between hosts an internal communicator, a thread and 512 KiB on each rank. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>

/* Programs count on this header to bring CUDA's. Those for the host need no toolkit. */
#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#define OXCCL_HAS_CUDA_HEADERS_
#endif
#if defined(__cplusplus) && __has_include(<cuda_fp16.h>) && __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif
#if defined(__cplusplus) && __has_include(<cuda_fp8.h>)
#include <cuda_fp8.h>
#endif
#endif
#ifndef OXCCL_HAS_CUDA_HEADERS_
typedef struct CUstream_st *cudaStream_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The release of NCCL whose API this is. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 28
#define NCCL_PATCH 9
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22809
/* Up to 2.8, the minor number had one digit. */
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
#define NCCL_COMM_NULL NULL

/* Text, ended by a NUL. It holds a secret, and only its holders can join. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2, /* Or out of memory. */
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5, /* Or not supported, or ranks disagree about a call. */
    ncclRemoteError = 6,  /* A rank has died, left, aborted or outlasted OXCCL_TIMEOUT. */
    ncclInProgress = 7,
    ncclNumResults = 8
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclChar = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclInt = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclHalf = 6,
    ncclFloat32 = 7,
    ncclFloat = 7,
    ncclFloat64 = 8,
    ncclDouble = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12
} ncclDataType_t;

typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = INT_MAX /* Makes room for those of ncclRedOpCreatePreMulSum. */
} ncclRedOp_t;

typedef enum {
    ncclScalarDevice = 0,       /* Read when the stream reaches each call. */
    ncclScalarHostImmediate = 1 /* Read when the op is made. */
} ncclScalarResidence_t;

/* Only `blocking` has an effect. The config of any release of NCCL is accepted. */
typedef struct ncclConfig_v22800 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char *netName;
    int splitShare;
    int trafficClass;
    const char *commName;
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
    int nChannelsPerNetPeer;
    int nvlinkCentricSched;
} ncclConfig_t;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_CTA_POLICY_DEFAULT 0x00
#define NCCL_CTA_POLICY_EFFICIENCY 0x01
#define NCCL_CTA_POLICY_ZERO 0x02
#define NCCL_CONFIG_INITIALIZER                                                                     \
    {sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, \
     INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN}

/* Errors and versions */

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);

/* What has ended `comm`, which may be NULL, and else this thread's last error. */
const char *ncclGetLastError(ncclComm_t comm);

/* Reads NCCL_DEBUG and OXCCL_LOG again. */
void ncclResetDebugInit(void);

/* Creating communicators
 *
 * A rank takes the device of its thread's CUDA context. If there is none, it works on host memory until a
 * call shows it a context, device memory or a stream. Ranks may share a device. */

/* The process must live until all ranks have joined, if they are on several hosts. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId);

/* Waits for the other ranks, or leaves that to the end of the open group. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank);

/* With `blocking` 0 it returns ncclInProgress, and a handle to poll or abort. Other calls on that wait. */
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config);

/* The same, with the first of `nId` ids. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int nId, ncclUniqueId *commIds,
                                      ncclConfig_t *config);

/* All ranks, in this process. `devlist` has a device for each, or is NULL for 0, 1 and so on. They
 * work on the host until the process has initialised CUDA. */
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int ndev, const int *devlist);

/* A collective. Ranks of one colour are ordered by `key`, and those with none get NULL. */
#define NCCL_SPLIT_NOCOLOR -1
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config);

/* The ranks that are not in the list call it, with the same list and flags, and keep their order. */
#define NCCL_SHRINK_DEFAULT 0x00 /* `comm` has not failed, has no send under way, and stays usable. */
#define NCCL_SHRINK_ABORT 0x01   /* `comm` is revoked first, and may have failed. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount,
                            ncclComm_t *newcomm, ncclConfig_t *config, int shrinkFlags);

/* Querying communicators */

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank);

/* A rank with no device gives what ncclCommInitAll had for it, or 0. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device);

/* The error that has ended `comm`, ncclInProgress while it starts or finishes, or ncclSuccess. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError);

/* Destroying communicators */

/* Waits for this rank's calls. If `comm` is not blocking, it may return ncclInProgress instead. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Waits for this rank's calls, but for no other rank to destroy. If a call in a stream has failed and the program
 * has not had the error, it frees the communicator and returns that error. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Fails this rank's pending calls, lets their streams go on, and destroys. Any thread may call it. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Fails the calls of every rank. What is left to do with `comm` is to shrink and to destroy it. */
#define NCCL_REVOKE_DEFAULT 0x00
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

/* Moving data
 *
 * On a device a call returns at once, and its buffers are in use until its stream has passed it. On the
 * host `stream` is NULL, and the call blocks, as does any with a NULL stream and only pageable host memory.
 * Ranks give the same count, type, op and root. A call is in place if this rank's own block has one address
 * in both buffers. A collective of no elements does nothing.
 *
 * A communicator's first collective on a device waits for the other ranks. A graph can capture any call. A
 * call that fails stops its stream until the communicator is aborted, revoked or destroyed. A process that
 * neither does that nor calls ncclCommGetAsyncError within 10 s is ended. */

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream);

/* These have a block of `count` elements for each rank, in one buffer or in both. */
ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                         int root, ncclComm_t comm, cudaStream_t stream);

/* A send may wait for its receive. Put those that must run side by side in a group. */
ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* A sum of each rank's input times that rank's scalar. It can be destroyed once its last call has returned. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* Groups
 *
 * A thread's calls are deferred until its outermost group ends, and then start together. So a
 * send that reads the buffer of an earlier receive of its group is refused. */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime;
} ncclSimInfo_t;

#define NCCL_UNDEF_FLOAT -1.0f
#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* Not supported: it ends the group, forgets its calls, and returns ncclInvalidUsage. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo);

/* Memory */

/* On the device of this thread's context, or else the first. Until the process has initialised CUDA, it is
 * host memory that peers can map. */
ncclResult_t ncclMemAlloc(void **ptr, size_t size);
ncclResult_t ncclMemFree(void *ptr);

/* These have no effect: peers map only windows. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buff, size_t size, void **handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle);

/* A collective, after which the ranks of a host use these buffers in place, in long collectives. Free the
 * memory only after every rank has deregistered. */
#define NCCL_WIN_DEFAULT 0x00
#define NCCL_WIN_COLL_SYMMETRIC 0x01
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int winFlags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);

#ifdef __cplusplus
}
#endif

#endif
