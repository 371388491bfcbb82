/* Sums device memory over all ranks, between two commands in one immediate Level Zero list.
 *
 *   cc all_reduce.c -I PREFIX/include -L PREFIX/lib -Wl,-rpath,PREFIX/lib -lccl -lze_loader -o all_reduce
 *   oxccl run -n 2 -- ./all_reduce
 */
#include <level_zero/ze_api.h>
#include <oxccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20, BYTES = COUNT * sizeof(int) };

/* Both APIs return 0 for success. */
#define CHECK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(1)))

/* Ranks take the driver's devices in turn. */
static ze_device_handle_t device_for(ze_driver_handle_t driver, int rank) {
    uint32_t count = 0;
    CHECK(zeDeviceGet(driver, &count, NULL) || count == 0);
    ze_device_handle_t devices[count];
    CHECK(zeDeviceGet(driver, &count, devices));
    return devices[rank % count];
}

int main(void) {
    onecclComm_t comm;
    int rank, size;
    CHECK(oxcclCommInitFromEnv(&comm));
    CHECK(onecclCommUserRank(comm, &rank));
    CHECK(onecclCommCount(comm, &size));

    ze_driver_handle_t driver;
    ze_context_handle_t context;
    CHECK(zeInit(ZE_INIT_FLAG_GPU_ONLY));
    CHECK(zeDriverGet(&(uint32_t){1}, &driver));
    CHECK(zeContextCreate(driver, &(ze_context_desc_t){.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC}, &context));
    ze_device_handle_t device = device_for(driver, rank);

    const ze_command_queue_desc_t asynchronous = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                                  .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
    const ze_event_pool_desc_t of_one = {
        .stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE, .count = 1};
    const ze_event_desc_t for_host = {.stype = ZE_STRUCTURE_TYPE_EVENT_DESC, .signal = ZE_EVENT_SCOPE_FLAG_HOST};
    const ze_device_mem_alloc_desc_t on_device = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    const ze_host_mem_alloc_desc_t on_host = {.stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    ze_command_list_handle_t list;
    ze_event_pool_handle_t pool;
    ze_event_handle_t done;
    void *data, *result, *stream;
    CHECK(zeCommandListCreateImmediate(context, device, &asynchronous, &list));
    CHECK(zeEventPoolCreate(context, &of_one, 1, &device, &pool));
    CHECK(zeEventCreate(pool, &for_host, &done));
    CHECK(zeMemAllocDevice(context, &on_device, BYTES, sizeof(int), device, &data));
    CHECK(zeMemAllocHost(context, &on_host, BYTES, sizeof(int), &result));
    CHECK(oxcclStreamFromLevelZeroList(&stream, context, device, list));

    /* None of these waits for the device. The list keeps no order of its own, but the call is a barrier in it. */
    const int value = rank + 1;
    CHECK(zeCommandListAppendMemoryFill(list, data, &value, sizeof value, BYTES, NULL, 0, NULL));
    CHECK(onecclAllReduce(data, data, COUNT, onecclInt32, onecclSum, comm, stream));
    CHECK(zeCommandListAppendMemoryCopy(list, result, data, BYTES, done, 0, NULL));
    CHECK(zeEventHostSynchronize(done, UINT64_MAX));

    /* After a failed call the list would not have gone on, and the library would have ended the process. */
    const int *sums = result;
    int right = 0;
    while (right < COUNT && sums[right] == size * (size + 1) / 2) right++;
    printf("rank %d: 1 + ... + %d = %d\n", rank, size, sums[0]);

    /* The library's objects go before the context. */
    CHECK(oxcclStreamDestroy(stream));
    CHECK(onecclCommDestroy(comm));
    CHECK(zeMemFree(context, result));
    CHECK(zeMemFree(context, data));
    CHECK(zeEventDestroy(done));
    CHECK(zeEventPoolDestroy(pool));
    CHECK(zeCommandListDestroy(list));
    CHECK(zeContextDestroy(context));
    return right != COUNT;
}
