/* What oxccl adds to oneCCL's C API. The rules in <oneapi/ccl.h> hold here too. */
#ifndef OXCCL_H
#define OXCCL_H

#include "oneapi/ccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The version of these headers. install/version.sh copies it here from Cargo.toml. */
#define OXCCL_MAJOR 0
#define OXCCL_MINOR 1
#define OXCCL_PATCH 0
#define OXCCL_VERSION_STRING "0.1.0"

/* More element types. */
#define oxcclInt16 ((onecclDataType_t)14)
#define oxcclUint16 ((onecclDataType_t)15)

/* Bitwise ops, for integers. */
#define oxcclAnd ((onecclRedOp_t)0x100)
#define oxcclOr ((onecclRedOp_t)0x101)
#define oxcclXor ((onecclRedOp_t)0x102)

/* Sums and averages that say what a long call on floats sends between hosts, whatever OXCCL_COMPRESSION is. */
#define oxcclSumUncompressed ((onecclRedOp_t)0x110)
#define oxcclSumAsBf16 ((onecclRedOp_t)0x111)
#define oxcclSumAsInt8 ((onecclRedOp_t)0x112)
#define oxcclAvgUncompressed ((onecclRedOp_t)0x120)
#define oxcclAvgAsBf16 ((onecclRedOp_t)0x121)
#define oxcclAvgAsInt8 ((onecclRedOp_t)0x122)

/* oxccl's own version, as a static string such as "1.2.3". */
const char *oxcclGetVersionString(void);

/* Joins the job that a launcher has started. With no launcher, it is rank 0 of 1. */
onecclResult_t oxcclCommInitFromEnv(onecclComm_t *comm);

/* Like onecclCommAbort, but the handle stays valid, and must still be destroyed. */
onecclResult_t oxcclCommInterrupt(onecclComm_t comm);

/* No rank finishes before all have started. */
onecclResult_t oxcclBarrier(onecclComm_t comm, void *stream);

/* The root gets all inputs, of `count` elements each. */
onecclResult_t oxcclGather(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                           int root, onecclComm_t comm, void *stream);

/* Uneven blocks. An array has a count for each rank, and is not read after the function returns. */

/* Only the root's array is read, and it gives the root's own count too. */
onecclResult_t oxcclGatherV(const void *sendbuff, size_t sendcount, void *recvbuff, const size_t *recv_counts,
                            onecclDataType_t datatype, int root, onecclComm_t comm, void *stream);
onecclResult_t oxcclScatterV(const void *sendbuff, const size_t *send_counts, void *recvbuff,
                             size_t recvcount, onecclDataType_t datatype, int root, onecclComm_t comm,
                             void *stream);

/* Every rank gives the same counts. */
onecclResult_t oxcclAllGatherV(const void *sendbuff, void *recvbuff, const size_t *counts,
                               onecclDataType_t datatype, onecclComm_t comm, void *stream);
onecclResult_t oxcclReduceScatterV(const void *sendbuff, void *recvbuff, const size_t *counts,
                                   onecclDataType_t datatype, onecclRedOp_t redop, onecclComm_t comm,
                                   void *stream);

/* Tagged sends and receives
 *
 * They move bytes of host memory, and never pair with onecclSend or onecclRecv. They block, unless a group is open. */

#define OXCCL_ANY_RANK (-1)

/* What a tagged receive has taken. `rank` is -1 if it has failed. */
typedef struct {
    int rank;
    size_t bytes;
} oxcclStatus_t;

/* A long message waits until `peer` receives something tagged from this rank, or from any. */
onecclResult_t oxcclSendTagged(const void *sendbuff, size_t bytes, int peer, uint64_t tag, onecclComm_t comm);

/* Receives the earliest message with `tag` from `peer`, which may be OXCCL_ANY_RANK. The message may be shorter than
 * `bytes`. Only this call fails if it is longer, if no rank that could send it is left, or if it times out.
 *
 * `status` may be NULL. In a group it is written by onecclGroupEnd, or by oxcclRequestWait. */
onecclResult_t oxcclRecvTagged(void *recvbuff, size_t bytes, int peer, uint64_t tag, onecclComm_t comm,
                               oxcclStatus_t *status);

/* One-sided calls of the host
 *
 * They take no stream, and run at once, even in a group. `buff` is host memory, or memory of the window's GPU. */

/* A flag of onecclCommWindowRegister, which all ranks give or none. The first such window sets up the signals. */
#define OXCCL_WINDOW_ONE_SIDED 0x100

/* How many separate signals there are for each pair of ranks. */
#define OXCCL_SIGNALS 32

/* Writes or reads `bytes` at `offset` in the part of `peer`, which must keep its window and its memory until then.
 * When they return, `buff` is the caller's again. */
onecclResult_t oxcclPut(const void *buff, size_t bytes, int peer, onecclWindow_t window, size_t offset,
                        onecclComm_t comm);
onecclResult_t oxcclGet(void *buff, size_t bytes, int peer, onecclWindow_t window, size_t offset, onecclComm_t comm);

/* Gives `peer` the signal `index`, after this rank's puts to it. */
onecclResult_t oxcclSignal(int peer, int index, onecclComm_t comm);

/* Waits for `count` more of those signals from `peer`. */
onecclResult_t oxcclWaitSignal(int peer, int index, int count, onecclComm_t comm);

/* Waits until all of this rank's puts have been written. */
onecclResult_t oxcclFlushPuts(onecclComm_t comm);

/* Like onecclDevCommCreate, for kernels that use <oxccl/device.hpp> on the GPU of `stream`. With
 * NULL it takes the communicator's SYCL device. onecclDevCommDestroy frees the result. */
onecclResult_t oxcclDevCommCreate(onecclComm_t comm, int barrier_count, int signal_count, void *stream,
                                  onecclDevComm_t *dev_comm);

/* Streams of CUDA, OpenCL and Level Zero
 *
 * Each makes a handle that any call takes as its `stream`, in place of a sycl::queue *. */

/* A cudaStream_t or CUstream of this thread's current device, which must outlive the handle. NULL is the
 * legacy default stream. Where other ranks of the process share its GPU, calls in it may block. */
onecclResult_t oxcclStreamFromCuda(void **stream, void *cuda_stream);

/* A cl_command_queue, in order or not, of which the stream keeps a reference. Buffers may be USM, SVM
 * or host memory. */
onecclResult_t oxcclStreamFromOpenCL(void **stream, void *queue);

/* An asynchronous immediate ze_command_list_handle_t, which no other thread may use during a call or the
 * end of a group, or an asynchronous ze_command_queue_handle_t with the ordinal of its group. Either must be
 * of a compute engine, and outlive the stream. The context must outlive the communicators that have used the
 * stream too. */
onecclResult_t oxcclStreamFromLevelZeroList(void **stream, void *context, void *device, void *list);
onecclResult_t oxcclStreamFromLevelZeroQueue(void **stream, void *context, void *device, void *queue,
                                             uint32_t ordinal);

/* Calls that are already in the stream go on. */
onecclResult_t oxcclStreamDestroy(void *stream);

/* Non-blocking calls */

typedef struct oxcclRequest *oxcclRequest_t;

/* Ends the outermost group, and leaves its calls running in the background, in order with this
 * rank's later ones. Inits, splits and window registrations finish before it returns. The errors of
 * the calls come from oxcclRequestWait. If it refuses its argument or a nested group, the group
 * stays open. If the process has too many requests, it makes the calls, waits for them, and returns
 * onecclInvalidUsage. */
onecclResult_t oxcclGroupEndAsync(oxcclRequest_t *request);

/* Sets `done` to 1 if oxcclRequestWait would return at once, and else to 0. */
onecclResult_t oxcclRequestTest(oxcclRequest_t request, int *done);

/* Withdraws its tagged receives that no message has matched, and counts them. If there are any, oxcclRequestWait
 * returns an error, and the communicator goes on. */
onecclResult_t oxcclRequestCancel(oxcclRequest_t request, size_t *cancelled);

/* Waits for all its calls, frees the request, and returns the first error. Call it once for each. */
onecclResult_t oxcclRequestWait(oxcclRequest_t request);

/* Settings for one communicator
 *
 * `settings` is NULL, or up to 256 strings such as "OXCCL_TIMEOUT=30s" and then NULL. They override the
 * environment, or for a split the parent's settings, and are not read after the function returns. */

/* For OXCCL_IFACE and OXCCL_PORTS, which say where the id's maker listens. */
onecclResult_t oxcclGetUniqueIdWith(onecclUniqueId *uniqueId, const char *const *settings);

/* With a NULL `commId` it joins a launcher's job, and ignores `nranks` and `rank`. */
onecclResult_t oxcclCommInitWith(onecclComm_t *comm, size_t nranks, const onecclUniqueId *commId, int rank,
                                 const char *const *settings);
onecclResult_t oxcclCommSplitWith(onecclComm_t comm, int color, int key, onecclComm_t *newcomm,
                                  const char *const *settings);

/* Non-blocking start-up */

typedef struct oxcclInit *oxcclInit_t;

/* Like oxcclCommInitWith, but a thread of the library waits for the other ranks. */
onecclResult_t oxcclInitStart(oxcclInit_t *init, size_t nranks, const onecclUniqueId *commId, int rank,
                              const char *const *settings);

/* Sets `done` to 1 if oxcclInitWait would return at once, and else to 0. */
onecclResult_t oxcclInitTest(oxcclInit_t init, int *done);

/* Fails the start-up on this rank and on those that it has connected to. Another thread may be waiting. */
onecclResult_t oxcclInitAbort(oxcclInit_t init);

/* Gives the communicator or the error, and frees `init`. Call it once for each, aborted or not. */
onecclResult_t oxcclInitWait(oxcclInit_t init, onecclComm_t *comm);

/* Surviving a lost rank */

/* Ends `comm`, which must still be destroyed, and makes a communicator of the ranks that call this. A rank
 * that may be alive has `patience_ms` to call it, and is then left out. It returns onecclError on such a
 * rank, and on all if they are no strict majority of those that may be alive.
 *
 * Ranks keep their order. `former_ranks` is NULL, or has room for every rank of `comm`, and gets the
 * former number of each new rank. */
onecclResult_t oxcclCommShrink(onecclComm_t comm, uint64_t patience_ms, onecclComm_t *newcomm,
                               int *former_ranks);

/* For wrappers in other languages */

/* OXCCL_TIMEOUT, for a wait of the wrapper's own. UINT64_MAX if it is off. */
onecclResult_t oxcclGetTimeout(uint64_t *milliseconds);

/* Sets `open` to 1 if this thread is between onecclGroupStart and onecclGroupEnd, and else to 0. */
onecclResult_t oxcclGroupIsOpen(int *open);

/* Takes a collective's sequence number for a call that the wrapper has rejected for `reason`, and returns
 * onecclInvalidArgument. */
onecclResult_t oxcclRefuseCollective(onecclComm_t comm, const char *reason);

#ifdef __cplusplus
}
#endif

#endif
