// NCCL's side of its interface to network plugins, in the versions that ours exports.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef void (*logger)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

#define IDENTITY                                                                                             \
    char *name, *pciPath;                                                                                    \
    uint64_t guid;                                                                                           \
    int ptrSupport
#define CAPACITY                                                                                             \
    int speed, port;                                                                                         \
    float latency;                                                                                           \
    int maxComms, maxRecvs
#define PROPERTIES_V9                                                                                        \
    IDENTITY;                                                                                                \
    int regIsGlobal, forceFlush;                                                                             \
    CAPACITY;                                                                                                \
    int netDeviceType, netDeviceVersion;                                                                     \
    struct { int ndevs, devs[4]; } vProps;                                                                   \
    size_t maxP2pBytes, maxCollBytes
#define ENDINGS                                                                                              \
    int (*iflush)(void *comm, int n, void **data, int *sizes, void **regions, void **request);               \
    int (*test)(void *request, int *done, int *sizes);                                                       \
    int (*closeSend)(void *comm), (*closeRecv)(void *comm), (*closeListen)(void *listener)

typedef struct { IDENTITY; CAPACITY; } ncclNetProperties_v6_t;
typedef struct { PROPERTIES_V9; } ncclNetProperties_v9_t;
typedef struct { PROPERTIES_V9; int maxMultiRequestSize; } ncclNetProperties_v11_t;

typedef struct {
    const char *name;
    int (*init)(logger), (*devices)(int *count), (*getProperties)(int device, ncclNetProperties_v6_t *);
    int (*listen)(int device, void *handle, void **listener);
    int (*connect)(int device, void *handle, void **comm);
    int (*accept)(void *listener, void **comm);
    int (*regMr)(void *comm, void *data, int size, int type, void **region);
    int (*regMrDmaBuf)(void *comm, void *data, size_t size, int type, uint64_t offset, int fd, void **region);
    int (*deregMr)(void *comm, void *region);
    int (*isend)(void *comm, void *data, int size, int tag, void *region, void **request);
    int (*irecv)(void *comm, int n, void **data, int *sizes, int *tags, void **regions, void **request);
    ENDINGS;
} ncclNet_v6_t;

typedef struct {
    const char *name;
    int (*init)(logger), (*devices)(int *count), (*getProperties)(int device, ncclNetProperties_v9_t *);
    int (*listen)(int device, void *handle, void **listener);
    int (*connect)(int device, void *handle, void **comm, void *offload);
    int (*accept)(void *listener, void **comm, void *offload);
    int (*regMr)(void *comm, void *data, size_t size, int type, void **region);
    int (*regMrDmaBuf)(void *comm, void *data, size_t size, int type, uint64_t offset, int fd, void **region);
    int (*deregMr)(void *comm, void *region);
    int (*isend)(void *comm, void *data, size_t size, int tag, void *region, void **request);
    int (*irecv)(void *comm, int n, void **data, size_t *sizes, int *tags, void **regions, void **request);
    ENDINGS;
    void *getDeviceMr, *irecvConsumed, *makeVDevice;
} ncclNet_v9_t;

typedef struct {
    const char *name;
    int (*init)(void **context, uint64_t id, void *config, logger, void *profiler);
    int (*devices)(int *count), (*getProperties)(int device, ncclNetProperties_v11_t *);
    int (*listen)(void *context, int device, void *handle, void **listener);
    int (*connect)(void *context, int device, void *handle, void **comm, void *offload);
    int (*accept)(void *listener, void **comm, void *offload);
    int (*regMr)(void *comm, void *data, size_t size, int type, void **region);
    int (*regMrDmaBuf)(void *comm, void *data, size_t size, int type, uint64_t offset, int fd, void **region);
    int (*deregMr)(void *comm, void *region);
    int (*isend)(void *comm, void *data, size_t size, int tag, void *region, void *profile, void **request);
    int (*irecv)(void *comm, int n, void **data, size_t *sizes, int *tags, void **regions, void **profiles,
                 void **request);
    ENDINGS;
    void *getDeviceMr, *irecvConsumed, *makeVDevice;
    int (*finalize)(void *context);
    void *setNetAttr;
} ncclNet_v11_t;
