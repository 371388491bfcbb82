/* oneCCL's C API, as oxccl implements it. Link with -lccl. <oxccl.h> declares what oxccl adds.
 *
 * Any function may be called from any thread. A failure is logged, and kept for onecclGetLastError.
 * A handle that is NULL, destroyed or made up gives onecclInvalidArgument. */
#ifndef ONECCL_C_API_H
#define ONECCL_C_API_H

#include "ccl/v2/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Versions, errors and the log */

/* The ONECCL_VERSION_CODE that the library implements. */
onecclResult_t onecclGetVersion(int *version);
onecclResult_t onecclExtractVersionComponents(int versionCode, int *major, int *minor, int *patch);

/* A static string. */
const char *onecclGetErrorString(onecclResult_t result);

/* Why `comm` has failed. If it has not, or is NULL: the cause of this thread's last error, or "".
 * The string belongs to this thread, and changes with its next error or onecclGetLastError. */
const char *onecclGetLastError(onecclComm_t comm);

/* Both read the log level from the environment again. */
void onecclDebugInit(void);
void onecclResetDebugInit(void);

/* Communicators */

/* Chooses the device that this thread's next communicators report, and that its onecclMemAlloc uses in a
 * program that has loaded SYCL. A call runs on the device of its stream. */
onecclResult_t onecclSetDevice(uint32_t index);

/* One process makes an id and gives it to all ranks. It is a secret: whoever holds it can join.
 * Its `data` is a C string of under 128 bytes. */
onecclResult_t onecclGetUniqueId(onecclUniqueId *uniqueId);

/* Joins as `rank`, and waits for the other ranks. */
onecclResult_t onecclCommInitRank(onecclComm_t *comm, size_t nranks, onecclUniqueId commId, int rank);
onecclResult_t onecclCommInitRankConfig(onecclComm_t *comm, size_t nranks, onecclUniqueId commId, int rank,
                                        const onecclConfig_t *config);

/* Puts all `ndev` ranks of a new communicator in the array `comm`. A NULL `devlist` is 0, 1, 2... */
onecclResult_t onecclCommInitAll(onecclComm_t *comm, int ndev, const int *devlist);

/* A collective. Ranks of one colour form a communicator, ordered by key and then by their old rank.
 * ONECCL_SPLIT_NOCOLOR gets NULL. */
onecclResult_t onecclCommSplit(onecclComm_t comm, int color, int key, onecclComm_t *newcomm,
                               onecclConfig_t *config);

onecclResult_t onecclCommCount(onecclComm_t comm, int *size);
onecclResult_t onecclCommUserRank(onecclComm_t comm, int *rank);
onecclResult_t onecclCommDevice(onecclComm_t comm, int *device);

/* Returns the error that has ended the communicator, or onecclSuccess. It never waits. */
onecclResult_t onecclCommGetAsyncError(onecclComm_t comm);

/* Waits for every call that has started on it. */
onecclResult_t onecclCommFinalize(onecclComm_t comm);

/* Frees it, with its windows, registrations and ops. It needs no peer, except that it waits for calls
 * that are still in a stream. onecclCommAbort fails those instead. If one has failed and the program has
 * not had the error, it frees the communicator and returns that error. */
onecclResult_t onecclCommDestroy(onecclComm_t comm);

/* Fails the pending and later calls of every rank, and destroys it. Other threads may be in calls,
 * which return onecclError. */
onecclResult_t onecclCommAbort(onecclComm_t comm);

/* Moving data
 *
 * Counts are in elements. A block is what one rank sends to one other, and a buffer of several holds
 * them in rank order. A call is in place if this rank's own block has one address in both buffers.
 * A buffer that a rank has no use for may be NULL.
 *
 * If `stream` is NULL, buffers are in host memory, and outside a group a call returns when they are this
 * rank's own again. Otherwise it points to a sycl::queue, or is a stream from <oxccl.h>, and buffers may
 * be on its device too. The call then returns without waiting, runs after the work that the queue has, and
 * finishes before the work that follows. Only a communicator's first collective on a GPU waits for the other
 * ranks. If a call fails later, the queue stops until the communicator is aborted, shrunk or destroyed, and
 * onecclCommGetAsyncError has the error. A process that does none of these within 10 s is ended. */

/* Every rank gets the reduction of all inputs. */
onecclResult_t onecclAllReduce(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                               onecclRedOp_t redop, onecclComm_t comm, void *stream);

/* The root gets the reduction of all inputs. */
onecclResult_t onecclReduce(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                            onecclRedOp_t redop, int root, onecclComm_t comm, void *stream);

/* Rank i gets the reduction of every rank's block i. */
onecclResult_t onecclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                                   onecclDataType_t datatype, onecclRedOp_t redop, onecclComm_t comm,
                                   void *stream);

/* Every rank gets all inputs. */
onecclResult_t onecclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                               onecclDataType_t datatype, onecclComm_t comm, void *stream);

/* Every rank gets the root's input. */
onecclResult_t onecclBroadcast(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                               int root, onecclComm_t comm, void *stream);

/* Rank i gets the root's block i, of `count` elements. */
onecclResult_t onecclScatter(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                             int root, onecclComm_t comm, void *stream);

/* Rank i gets every rank's block i. The V form takes a count for each rank, and blocks with no gaps. */
onecclResult_t onecclAllToAll(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                              onecclComm_t comm, void *stream);
onecclResult_t onecclAllToAllV(const void *sendbuff, const size_t *send_counts, void *recvbuff,
                               const size_t *recv_counts, onecclDataType_t datatype, onecclComm_t comm,
                               void *stream);

/* Sends pair with receives in order, and agree with them on count and type. A send may wait for its
 * receive: put calls in a group where that could deadlock. */
onecclResult_t onecclSend(const void *sendbuff, size_t count, onecclDataType_t datatype, int peer,
                          onecclComm_t comm, void *stream);
onecclResult_t onecclRecv(void *recvbuff, size_t count, onecclDataType_t datatype, int peer,
                          onecclComm_t comm, void *stream);

/* Between these, this thread's collectives, sends, receives, inits, splits and window registrations
 * are deferred. The outermost end starts them together, waits, and returns the first error. Their
 * buffers and result pointers must stay valid until then. It does not wait for calls with a stream,
 * whose buffers must stay valid until the stream has passed them.
 *
 * A handle that is made in a group exists only after its end. Arrays of counts and immediate scalars are
 * copied at the call. Other functions act at once, but destroying a communicator does not cancel the calls
 * that a group or a request holds. */
onecclResult_t onecclGroupStart(void);
onecclResult_t onecclGroupEnd(void);

/* An op, for `comm` and `datatype` only, that sums each rank's input times that rank's scalar. */
onecclResult_t onecclRedOpCreatePreMulSum(onecclRedOp_t *redop, void *scalar, onecclDataType_t datatype,
                                          onecclScalarResidence_t residence, onecclComm_t comm);
onecclResult_t onecclRedOpDestroy(onecclRedOp_t redop, onecclComm_t comm);

/* Memory and windows */

/* Memory that peers can map. After onecclSetDevice, in a program that has loaded SYCL, it is on that device
 * and has any contents. Otherwise it is zeroed, page-aligned host memory. Freeing NULL does nothing.
 * Freed host memory goes back to the system once this rank has no window in it. */
onecclResult_t onecclMemAlloc(void **ptr, size_t size);
onecclResult_t onecclMemFree(void *ptr);

/* Local, and with no effect on how data moves. */
onecclResult_t onecclCommRegister(onecclComm_t comm, void *buff, size_t size, void **handle);
onecclResult_t onecclCommDeregister(onecclComm_t comm, void *handle);

/* A collective. Peers then read inputs in the window with no copy, if it is from onecclMemAlloc.
 * Ranks may give different sizes, or none. Deregistering needs no peer, but free device memory only after
 * every rank has deregistered. Kernels can use the window of a Level Zero GPU's memory. */
onecclResult_t onecclCommWindowRegister(onecclComm_t comm, void *buff, size_t size, onecclWindow_t *window,
                                        onecclWindowFlags_t flags);

/* A rank keeps the addresses of its peers' parts until the first registration after all have deregistered, or
 * until it destroys the communicator. A later window of a GPU's memory may have the same handle. */
onecclResult_t onecclCommWindowDeregister(onecclComm_t comm, onecclWindow_t window);

/* The address here of byte `offset` in a rank's part of the window, or NULL if it cannot be mapped.
 * It is valid while both ranks keep the window. Access through it is the caller's to synchronise. */
onecclResult_t onecclGetPeerDevicePointer(onecclWindow_t window, size_t offset, int peer, void **out_ptr);
onecclResult_t onecclGetLsaDevicePointer(onecclWindow_t window, size_t offset, int lsa_peer, void **out_ptr);
onecclResult_t onecclGetLocalDevicePointer(onecclWindow_t window, size_t offset, void **out_ptr);

/* A collective, for kernels that use <oneapi/ccl/v2/device_api.hpp> on the communicator's SYCL device. All ranks give
 * the same requirements. It returns onecclNotImplemented on all if the GPUs of a host cannot map each other's memory.
 * Destroying needs no peer, and this rank's kernels that use it must have ended. */
onecclResult_t onecclDevCommCreate(onecclComm_t comm, const onecclDevCommRequirements_t *reqs,
                                   onecclDevComm_t *dev_comm);
onecclResult_t onecclDevCommDestroy(onecclComm_t comm, const onecclDevComm_t *dev_comm);

#ifdef __cplusplus
}
#endif

#endif
