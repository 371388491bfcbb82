// The driver, its devices and their contexts.
#include "memory.hpp"

namespace driver {

struct Driver : Object {
    static constexpr auto NAME = "driver";
};

static ze_driver_handle_t the_driver;
static auto &devices = forever<std::vector<ze_device_handle_t>>();

static ze_result_t zeInit(ze_init_flags_t flags) {
    ENTER();
    if (flags != 0 && !(flags & ZE_INIT_FLAG_GPU_ONLY))
        return ZE_RESULT_ERROR_UNINITIALIZED;
    if (the_driver)
        return SUCCESS;
    for (unsigned index = 0; index < settings().devices; index++) {
        auto device = std::make_shared<Device>();
        device->index = index;
        publish(device, &device->handle);
        devices.push_back(device->handle);
    }
    return publish(std::make_shared<Driver>(), &the_driver);
}

static ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *drivers) {
    ENTER();
    if (!the_driver)
        return ZE_RESULT_ERROR_UNINITIALIZED;
    std::copy_n(&the_driver, listed(count, drivers, 1), drivers);
    return SUCCESS;
}

static ze_result_t zeDriverGetApiVersion(ze_driver_handle_t driver, ze_api_version_t *version) {
    ENTER();
    get<Driver>(driver);
    *version = settings().version;
    return SUCCESS;
}

static ze_result_t zeDriverGetProperties(ze_driver_handle_t driver, ze_driver_properties_t *out) {
    ENTER();
    get<Driver>(driver);
    CHECK_TYPE(out, DRIVER_PROPERTIES);
    cleared(out).driverVersion = 1;
    return SUCCESS;
}

static ze_result_t zeDriverGetIpcProperties(ze_driver_handle_t driver, ze_driver_ipc_properties_t *out) {
    ENTER();
    get<Driver>(driver);
    CHECK_TYPE(out, DRIVER_IPC_PROPERTIES);
    out->flags = settings().ipc ? ZE_IPC_PROPERTY_FLAG_MEMORY : 0;
    return SUCCESS;
}

static ze_result_t zeDriverGetExtensionProperties(ze_driver_handle_t driver, uint32_t *count,
                                                  ze_driver_extension_properties_t *) {
    ENTER();
    get<Driver>(driver);
    *count = 0;
    return SUCCESS;
}

static ze_result_t zeDriverGetExtensionFunctionAddress(ze_driver_handle_t driver, const char *name,
                                                       void **function) {
    ENTER();
    get<Driver>(driver);
    *function = settings().pinning ? pinning_function(name) : nullptr;
    return *function ? SUCCESS : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

static ze_result_t zeDeviceGet(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *out) {
    ENTER();
    get<Driver>(driver);
    std::copy_n(devices.begin(), listed(count, out, devices.size()), out);
    return SUCCESS;
}

// For sub-devices and caches.
template <class T> static ze_result_t zeDeviceGetNone(ze_device_handle_t device, uint32_t *count, T *) {
    ENTER();
    get<Device>(device);
    *count = 0;
    return SUCCESS;
}

static ze_result_t zeDeviceGetProperties(ze_device_handle_t device, ze_device_properties_t *out) {
    ENTER();
    unsigned index = get<Device>(device)->index;
    if (out->stype != ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2)
        CHECK_TYPE(out, DEVICE_PROPERTIES);
    cleared(out).type = ZE_DEVICE_TYPE_GPU;
    out->coreClockRate = 1000;
    out->maxMemAllocSize = MAX_ALLOCATION;
    out->maxHardwareContexts = 1024;
    out->numThreadsPerEU = out->physicalEUSimdWidth = out->numEUsPerSubslice = 8;
    out->numSubslicesPerSlice = out->numSlices = out->timerResolution = 1;
    out->timestampValidBits = out->kernelTimestampValidBits = 32;
    out->uuid.id[0] = index + 1;
    strcpy(out->name, "Level Zero test device");
    return SUCCESS;
}

static ze_result_t zeDeviceGetComputeProperties(ze_device_handle_t device,
                                                ze_device_compute_properties_t *out) {
    ENTER();
    get<Device>(device);
    CHECK_TYPE(out, DEVICE_COMPUTE_PROPERTIES);
    cleared(out).maxTotalGroupSize = MAX_GROUP_SIZE;
    out->maxGroupSizeX = out->maxGroupSizeY = out->maxGroupSizeZ = MAX_GROUP_SIZE;
    out->maxGroupCountX = out->maxGroupCountY = out->maxGroupCountZ = MAX_GROUP_COUNT;
    out->maxSharedLocalMemory = 32 << 10;
    out->numSubGroupSizes = 1;
    out->subGroupSizes[0] = 16;
    return SUCCESS;
}

static ze_result_t zeDeviceGetModuleProperties(ze_device_handle_t device,
                                               ze_device_module_properties_t *out) {
    ENTER();
    get<Device>(device);
    CHECK_TYPE(out, DEVICE_MODULE_PROPERTIES);
    ze_device_fp_flags_t exact = ZE_DEVICE_FP_FLAG_INF_NAN | ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST |
                                 ZE_DEVICE_FP_FLAG_FMA | ZE_DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT |
                                 (settings().denormals ? ZE_DEVICE_FP_FLAG_DENORM : 0);
    cleared(out).spirvVersionSupported = ZE_MAKE_VERSION(1, 2);
    out->flags = ZE_DEVICE_MODULE_FLAG_FP16 | (settings().f64 ? ZE_DEVICE_MODULE_FLAG_FP64 : 0);
    out->fp16flags = out->fp32flags = exact;
    out->fp64flags = settings().f64 ? exact : 0;
    out->maxArgumentsSize = 2048;
    return SUCCESS;
}

static ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t device, uint32_t *count,
                                                          ze_command_queue_group_properties_t *out) {
    ENTER();
    get<Device>(device);
    for (uint32_t group = listed(count, out, settings().copy_engine ? 2 : 1); group-- > 0;) {
        CHECK_TYPE(&out[group], COMMAND_QUEUE_GROUP_PROPERTIES);
        out[group].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY |
                           (group == COMPUTE ? ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE : 0);
        out[group].maxMemoryFillPatternSize = MAX_PATTERN;
        out[group].numQueues = settings().engines;
    }
    return SUCCESS;
}

static ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t device, uint32_t *count,
                                               ze_device_memory_properties_t *out) {
    ENTER();
    get<Device>(device);
    if (listed(count, out, 1)) {
        CHECK_TYPE(out, DEVICE_MEMORY_PROPERTIES);
        cleared(out).totalSize = 4 * MAX_ALLOCATION;
    }
    return SUCCESS;
}

static ze_result_t zeDeviceGetMemoryAccessProperties(ze_device_handle_t device,
                                                     ze_device_memory_access_properties_t *out) {
    ENTER();
    get<Device>(device);
    CHECK_TYPE(out, DEVICE_MEMORY_ACCESS_PROPERTIES);
    cleared(out).hostAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    out->deviceAllocCapabilities = out->sharedSingleDeviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    return SUCCESS;
}

static ze_result_t zeDeviceGetExternalMemoryProperties(ze_device_handle_t device,
                                                       ze_device_external_memory_properties_t *out) {
    ENTER();
    get<Device>(device);
    CHECK_TYPE(out, DEVICE_EXTERNAL_MEMORY_PROPERTIES);
    cleared(out).memoryAllocationImportTypes = settings().ipc ? ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF : 0;
    out->memoryAllocationExportTypes = out->memoryAllocationImportTypes;
    return SUCCESS;
}

// SYCL's runtime asks, and gives no `stype`.
static ze_result_t zeDeviceGetImageProperties(ze_device_handle_t device, ze_device_image_properties_t *out) {
    ENTER();
    get<Device>(device);
    cleared(out);
    return SUCCESS;
}

static ze_result_t zeDeviceGetP2PProperties(ze_device_handle_t device, ze_device_handle_t peer,
                                            ze_device_p2p_properties_t *out) {
    ENTER();
    CHECK_TYPE(out, DEVICE_P2P_PROPERTIES);
    bool can = can_reach(*get<Device>(device), get<Device>(peer)->index);
    out->flags = can ? ZE_DEVICE_P2P_PROPERTY_FLAG_ACCESS : 0;
    return SUCCESS;
}

static ze_result_t zeDeviceCanAccessPeer(ze_device_handle_t device, ze_device_handle_t peer, ze_bool_t *can) {
    ENTER();
    *can = can_reach(*get<Device>(device), get<Device>(peer)->index);
    return SUCCESS;
}

template <class T, class Handle> static ze_result_t zeGetStatus(Handle handle) {
    ENTER();
    get<T>(handle);
    return is_lost ? ZE_RESULT_ERROR_DEVICE_LOST : SUCCESS;
}

static ze_result_t zeContextCreateEx(ze_driver_handle_t driver, const ze_context_desc_t *desc, uint32_t count,
                                     ze_device_handle_t *members, ze_context_handle_t *context) {
    ENTER();
    get<Driver>(driver);
    CHECK_TYPE(desc, CONTEXT_DESC);
    std::for_each_n(members, count, get<Device>);
    auto made = std::make_shared<Context>();
    publish(made, context);
    made->handle = *context;
    return SUCCESS;
}

static ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *desc,
                                   ze_context_handle_t *context) {
    return driver::zeContextCreateEx(driver, desc, 0, nullptr, context);
}

static ze_result_t zeContextDestroy(ze_context_handle_t context) {
    ENTER_ALONE(context);
    return destroy<Context>(context);
}

// Memory is always resident, so making it so and evicting it only check the range.
static ze_result_t zeContextMakeMemoryResident(ze_context_handle_t context, ze_device_handle_t device,
                                               void *address, size_t bytes) {
    ENTER();
    REQUIRE(resolve(*get<Context>(context), *get<Device>(device), address, bytes).allocation,
            "%p is not in an allocation", address);
    return SUCCESS;
}

TABLE(Global, ze_global_dditable_t) { table.pfnInit = driver::zeInit; }

TABLE(Driver, ze_driver_dditable_t) {
    table.pfnGet = zeDriverGet;
    table.pfnGetApiVersion = zeDriverGetApiVersion;
    table.pfnGetProperties = zeDriverGetProperties;
    table.pfnGetIpcProperties = zeDriverGetIpcProperties;
    table.pfnGetExtensionProperties = zeDriverGetExtensionProperties;
    table.pfnGetExtensionFunctionAddress = zeDriverGetExtensionFunctionAddress;
}

TABLE(Device, ze_device_dditable_t) {
    table.pfnGet = zeDeviceGet;
    table.pfnGetSubDevices = zeDeviceGetNone;
    table.pfnGetProperties = zeDeviceGetProperties;
    table.pfnGetComputeProperties = zeDeviceGetComputeProperties;
    table.pfnGetModuleProperties = zeDeviceGetModuleProperties;
    table.pfnGetCommandQueueGroupProperties = zeDeviceGetCommandQueueGroupProperties;
    table.pfnGetMemoryProperties = zeDeviceGetMemoryProperties;
    table.pfnGetMemoryAccessProperties = zeDeviceGetMemoryAccessProperties;
    table.pfnGetCacheProperties = zeDeviceGetNone;
    table.pfnGetImageProperties = zeDeviceGetImageProperties;
    table.pfnGetExternalMemoryProperties = zeDeviceGetExternalMemoryProperties;
    table.pfnGetP2PProperties = zeDeviceGetP2PProperties;
    table.pfnCanAccessPeer = zeDeviceCanAccessPeer;
    table.pfnGetStatus = zeGetStatus<Device>;
}

TABLE(Context, ze_context_dditable_t) {
    table.pfnCreate = zeContextCreate;
    table.pfnCreateEx = zeContextCreateEx;
    table.pfnDestroy = zeContextDestroy;
    table.pfnGetStatus = zeGetStatus<Context>;
    table.pfnMakeMemoryResident = table.pfnEvictMemory = zeContextMakeMemoryResident;
}

} // namespace driver
