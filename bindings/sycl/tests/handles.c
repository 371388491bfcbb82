/* Streams that are handles, on Level Zero's test driver. */
#include <level_zero/ze_api.h>
#include <oxccl.h>

#include "../../c/tests/programs/check.h"

#define ZE(call) CHECK((call) == ZE_RESULT_SUCCESS)

enum { STREAMS = 4096 };

/* The limit in docs/c-api.md, at its value and one past it. */
static void fill_with_streams(ze_context_handle_t context, ze_device_handle_t device,
                              ze_command_queue_handle_t queue) {
    static void *streams[STREAMS];
    void *extra = &queue;
    set_limit(RLIMIT_NOFILE, 1024);
    EACH(i, STREAMS) OK(oxcclStreamFromLevelZeroQueue(&streams[i], context, device, queue, 0));
    FAILS(oxcclStreamFromLevelZeroQueue(&extra, context, device, queue, 0), onecclInvalidUsage, "4096 live streams");
    CHECK(!extra);
    OK(oxcclStreamDestroy(streams[5]));
    OK(oxcclStreamFromLevelZeroQueue(&streams[5], context, device, queue, 0));
    EACH(i, STREAMS) OK(oxcclStreamDestroy(streams[i]));
}

static void work(onecclComm_t comm, int rank) {
    ze_context_desc_t context_desc = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    ze_command_queue_desc_t queue_desc = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC};
    ze_driver_handle_t driver;
    ze_device_handle_t device;
    ze_context_handle_t context;
    ze_command_queue_handle_t queue;
    uint32_t count = 1;
    ZE(zeInit(0));
    ZE(zeDriverGet(&count, &driver));
    ZE(zeDeviceGet(driver, &count, &device));
    ZE(zeContextCreate(driver, &context_desc, &context));
    ZE(zeCommandQueueCreate(context, device, &queue_desc, &queue));

    void *first = &count, *second;
    REFUSED(oxcclStreamFromOpenCL(&first, NULL), "queue is null");
    CHECK(first == NULL);
    REFUSED(oxcclStreamFromLevelZeroList(&first, context, device, NULL), "list is null");
    REFUSED(oxcclStreamFromLevelZeroQueue(&first, NULL, device, queue, 0), "context is null");
    REFUSED(oxcclStreamFromLevelZeroQueue(NULL, context, device, queue, 0), "stream is a null pointer");
    OK(oxcclStreamFromLevelZeroQueue(&first, context, device, queue, 0));
    OK(oxcclStreamFromLevelZeroQueue(&second, context, device, queue, 0));

    /* If the two handles did not share a place in their queue, each rank's send would follow its receive. */
    int received = -1;
    OK(onecclGroupStart());
    OK(onecclRecv(&received, 1, onecclInt32, !rank, comm, first));
    OK(onecclSend(&rank, 1, onecclInt32, !rank, comm, second));
    OK(oxcclStreamDestroy(first));
    OK(onecclGroupEnd());
    ZE(zeCommandQueueSynchronize(queue, UINT64_MAX));
    CHECK(received == !rank);

    REFUSED(oxcclBarrier(comm, first), "is not a live stream");
    REFUSED(oxcclStreamDestroy(first), "is not a live stream");
    REFUSED(oxcclStreamDestroy(NULL), "the stream is null");
    OK(onecclCommDestroy(comm));
    OK(oxcclStreamDestroy(second));
    fill_with_streams(context, device, queue);
}

int main(void) { on_ranks(2, work); }
