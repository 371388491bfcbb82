/* What generate.sh translates: Level Zero 1.4, which every loader has, and a few later additions. */
#include <level_zero/ze_api.h>

/* From later versions. */
ze_result_t zeMemPutIpcHandle(ze_context_handle_t, ze_ipc_mem_handle_t);
ze_result_t zeMemGetFileDescriptorFromIpcHandleExp(ze_context_handle_t, ze_ipc_mem_handle_t, uint64_t *);
ze_result_t zeCommandQueueGetOrdinal(ze_command_queue_handle_t, uint32_t *);
ze_result_t zeCommandQueueGetMode(ze_command_queue_handle_t, ze_command_queue_mode_t *);
ze_result_t zeCommandListImmediateGetMode(ze_command_list_handle_t, ze_command_queue_mode_t *);
ze_result_t zeCommandListIsGraphCaptureEnabledExt(ze_command_list_handle_t);
ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t, uint64_t);
ze_result_t zeDeviceSynchronize(ze_device_handle_t);

#define ZE_COMMAND_QUEUE_FLAG_IN_ORDER (1 << 1)
#define ZE_MEMORY_TYPE_HOST_IMPORTED 4
#define ZE_RESULT_QUERY_TRUE 0x78000022

/* Intel's. */
#define ZEX_HOST_MEM_ALLOC_FLAG_USE_HOST_PTR (1 << 30)

#define ENTRY(name) __typeof__(name) *name;
struct Api {
    ENTRY(zeInit)
    ENTRY(zeDriverGet)
    ENTRY(zeDriverGetApiVersion)
    ENTRY(zeDeviceCanAccessPeer)
    ENTRY(zeDeviceGet)
    ENTRY(zeDeviceGetCommandQueueGroupProperties)
    ENTRY(zeDeviceGetComputeProperties)
    ENTRY(zeDeviceGetModuleProperties)
    ENTRY(zeDeviceGetProperties)
    ENTRY(zeDeviceGetStatus)
    ENTRY(zeDeviceGetSubDevices)
    ENTRY(zeDevicePciGetPropertiesExt)
    ENTRY(zeDeviceSynchronize)
    ENTRY(zeContextCreate)
    ENTRY(zeContextDestroy)
    ENTRY(zeContextMakeMemoryResident)
    ENTRY(zeCommandQueueCreate)
    ENTRY(zeCommandQueueDestroy)
    ENTRY(zeCommandQueueExecuteCommandLists)
    ENTRY(zeCommandQueueGetMode)
    ENTRY(zeCommandQueueGetOrdinal)
    ENTRY(zeCommandQueueSynchronize)
    ENTRY(zeCommandListAppendBarrier)
    ENTRY(zeCommandListAppendLaunchKernel)
    ENTRY(zeCommandListAppendMemoryCopy)
    ENTRY(zeCommandListClose)
    ENTRY(zeCommandListCreate)
    ENTRY(zeCommandListCreateImmediate)
    ENTRY(zeCommandListDestroy)
    ENTRY(zeCommandListHostSynchronize)
    ENTRY(zeCommandListImmediateGetMode)
    ENTRY(zeCommandListIsGraphCaptureEnabledExt)
    ENTRY(zeCommandListReset)
    ENTRY(zeEventCreate)
    ENTRY(zeEventDestroy)
    ENTRY(zeEventHostReset)
    ENTRY(zeEventHostSynchronize)
    ENTRY(zeEventPoolCreate)
    ENTRY(zeEventPoolDestroy)
    ENTRY(zeMemAllocDevice)
    ENTRY(zeMemAllocHost)
    ENTRY(zeMemAllocShared)
    ENTRY(zeMemCloseIpcHandle)
    ENTRY(zeMemFree)
    ENTRY(zeMemFreeExt)
    ENTRY(zeMemGetAddressRange)
    ENTRY(zeMemGetAllocProperties)
    ENTRY(zeMemGetFileDescriptorFromIpcHandleExp)
    ENTRY(zeMemGetIpcHandle)
    ENTRY(zeMemOpenIpcHandle)
    ENTRY(zeMemPutIpcHandle)
    ENTRY(zeModuleBuildLogDestroy)
    ENTRY(zeModuleBuildLogGetString)
    ENTRY(zeModuleCreate)
    ENTRY(zeModuleDestroy)
    ENTRY(zeKernelCreate)
    ENTRY(zeKernelDestroy)
    ENTRY(zeKernelGetProperties)
    ENTRY(zeKernelSetArgumentValue)
    ENTRY(zeKernelSetGroupSize)
    ENTRY(zeKernelSetIndirectAccess)
};
