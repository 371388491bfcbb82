// The driver, its devices and their contexts.
#include "engine.hpp"
#include "host_memory.hpp"
#include "ipc.hpp"

namespace driver {

struct Driver : Object {
    static constexpr auto NAME = "driver";
};

static ze_driver_handle_t the_driver;
static auto &devices = forever<std::vector<ze_device_handle_t>>();

static std::shared_ptr<Device> new_device(unsigned card) {
    auto device = std::make_shared<Device>();
    device->card = card;
    publish(device, &device->handle);
    return device;
}

// Lists a card or its tiles, as Intel's driver does for each value of ZE_FLAT_DEVICE_HIERARCHY.
static void add_card(unsigned card) {
    const char *text = getenv("ZE_FLAT_DEVICE_HIERARCHY");
    std::string hierarchy = text ? text : "";
    auto whole = new_device(card);
    bool lists_tiles = settings().tiles > 1 && hierarchy != "COMPOSITE";
    for (unsigned index = 0; settings().tiles > 1 && index < settings().tiles; index++) {
        auto tile = new_device(card);
        tile->tile = index;
        tile->root = hierarchy == "COMPOSITE" || hierarchy == "COMBINED" ? whole.get() : nullptr;
        whole->tiles.push_back(tile->handle);
        if (lists_tiles)
            devices.push_back(tile->handle);
    }
    if (!lists_tiles)
        devices.push_back(whole->handle);
}

static ze_result_t zeInit(ze_init_flags_t flags) {
    ENTER();
    if (flags != 0 && !(flags & ZE_INIT_FLAG_GPU_ONLY))
        return ZE_RESULT_ERROR_UNINITIALIZED;
    if (the_driver)
        return SUCCESS;
    for (unsigned card = 0; card < settings().devices; card++)
        add_card(card);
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
    // SYCL's legacy adapter uses in-order lists from 1.6.32149 on.
    cleared(out).driverVersion = settings().version >= api(9) ? 0x0106'0000 + 35096 : 0x0103'0000 + 24595;
    if (auto free = chained<ze_driver_memory_free_ext_properties_t>(
            out->pNext, ZE_STRUCTURE_TYPE_DRIVER_MEMORY_FREE_EXT_PROPERTIES))
        free->freePolicies = ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE;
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
                                                  ze_driver_extension_properties_t *out) {
    ENTER();
    get<Driver>(driver);
    constexpr uint32_t VERSION = ZE_MAKE_VERSION(1, 0);
    std::vector<ze_driver_extension_properties_t> all = {{ZE_MEMORY_FREE_POLICIES_EXT_NAME, VERSION},
                                                         {ZE_GLOBAL_OFFSET_EXP_NAME, VERSION},
                                                         {ZE_PCI_PROPERTIES_EXT_NAME, VERSION}};
    if (settings().version >= api(9))
        all.insert(all.end(), {{"ZE_extension_device_ip_version", VERSION},
                               {"ZE_experimental_event_pool_counter_based", VERSION},
                               {"ZE_experimental_immediate_command_list_append", VERSION}});
    if (settings().external_mapping)
        all.push_back({"ZE_extension_external_memmap_sysmem", VERSION});
    std::copy_n(all.begin(), listed(count, out, all.size()), out);
    return SUCCESS;
}

static ze_result_t zeDriverGetExtensionFunctionAddress(ze_driver_handle_t driver, const char *name,
                                                       void **function) {
    ENTER();
    get<Driver>(driver);
    *function = pinning_function(name);
    if (!*function)
        *function = ipc_function(name);
    return *function ? SUCCESS : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

static ze_result_t zeDeviceGet(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *out) {
    ENTER();
    get<Driver>(driver);
    std::copy_n(devices.begin(), listed(count, out, devices.size()), out);
    return SUCCESS;
}

static ze_result_t zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *count,
                                         ze_device_handle_t *out) {
    ENTER();
    auto &tiles = get<Device>(device)->tiles;
    std::copy_n(tiles.begin(), listed(count, out, tiles.size()), out);
    return SUCCESS;
}

static ze_result_t zeDeviceGetRootDevice(ze_device_handle_t device, ze_device_handle_t *out) {
    ENTER();
    const Device *root = get<Device>(device)->root;
    *out = root ? root->handle : nullptr;
    return SUCCESS;
}

static ze_result_t zeDeviceGetCacheProperties(ze_device_handle_t device, uint32_t *count,
                                              ze_device_cache_properties_t *) {
    ENTER();
    get<Device>(device);
    *count = 0;
    return SUCCESS;
}

static ze_result_t zeDevicePciGetPropertiesExt(ze_device_handle_t device, ze_pci_ext_properties_t *out) {
    ENTER();
    CHECK_TYPE(out, PCI_EXT_PROPERTIES);
    cleared(out).address.bus = get<Device>(device)->card + 1;
    return SUCCESS;
}

static ze_result_t zeDeviceGetProperties(ze_device_handle_t handle, ze_device_properties_t *out) {
    ENTER();
    constexpr uint32_t INTEL = 0x8086, BATTLEMAGE = 0x0500'4000, PONTE_VECCHIO = 0x030f'0007;
    auto device = get<Device>(handle);
    if (out->stype != ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2)
        CHECK_TYPE(out, DEVICE_PROPERTIES);
    cleared(out).type = ZE_DEVICE_TYPE_GPU;
    out->coreClockRate = 1000;
    out->maxMemAllocSize = MAX_ALLOCATION;
    out->maxHardwareContexts = 1024;
    out->numThreadsPerEU = out->physicalEUSimdWidth = out->numEUsPerSubslice = 8;
    out->numSubslicesPerSlice = out->numSlices = out->timerResolution = 1;
    out->timestampValidBits = out->kernelTimestampValidBits = 32;
    out->vendorId = INTEL;
    out->uuid.id[0] = device->card + 1;
    out->uuid.id[ZE_MAX_DEVICE_UUID_SIZE - 1] = device->tile ? *device->tile + 1 : 0;
    if (device->root) {
        out->flags = ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE;
        out->subdeviceId = *device->tile;
    }
    // SYCL chooses its adapter, and between command queues and immediate lists, by this.
    if (auto ip = chained<DeviceIpVersion>(out->pNext, DEVICE_IP_VERSION); ip && settings().version >= api(9))
        ip->version = settings().tiles > 1 ? PONTE_VECCHIO : BATTLEMAGE;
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
    out->maxArgumentsSize = MAX_ARGUMENTS;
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
    bool can = can_reach(*get<Device>(device), get<Device>(peer)->card);
    out->flags = can ? ZE_DEVICE_P2P_PROPERTY_FLAG_ACCESS : 0;
    return SUCCESS;
}

static ze_result_t zeDeviceCanAccessPeer(ze_device_handle_t device, ze_device_handle_t peer, ze_bool_t *can) {
    ENTER();
    *can = can_reach(*get<Device>(device), get<Device>(peer)->card);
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
    auto made = std::make_shared<Context>();
    for (uint32_t index = 0; index < count; index++) {
        unsigned card = get<Device>(members[index])->card;
        made->first_card = index == 0 ? card : std::min(made->first_card, card);
    }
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

static ze_result_t zeContextMakeMemoryResident(ze_context_handle_t context, ze_device_handle_t handle,
                                               void *address, size_t bytes) {
    ENTER();
    auto device = get<Device>(handle);
    auto found = resolve(*get<Context>(context), *device, address, bytes).allocation;
    REQUIRE(found && found->origin != Allocation::PINNED, "%p is not in an allocation", address);
    make_resident(*found, device->card);
    return SUCCESS;
}

static ze_result_t zeDeviceSynchronize(ze_device_handle_t device) {
    ENTER();
    wait_for_engines(call, get<Device>(device).get());
    return is_lost ? ZE_RESULT_ERROR_DEVICE_LOST : SUCCESS;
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

// SYCL reads these for each command of a queue that profiles.
static ze_result_t zeDeviceGetGlobalTimestamps(ze_device_handle_t device, uint64_t *on_host, uint64_t *on_device) {
    ENTER();
    get<Device>(device);
    *on_host = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
    *on_device = uint32_t(*on_host);
    return SUCCESS;
}

TABLE(Device, ze_device_dditable_t) {
    table.pfnGetGlobalTimestamps = zeDeviceGetGlobalTimestamps;
    table.pfnGet = zeDeviceGet;
    table.pfnGetSubDevices = zeDeviceGetSubDevices;
    table.pfnGetProperties = zeDeviceGetProperties;
    table.pfnGetComputeProperties = zeDeviceGetComputeProperties;
    table.pfnGetModuleProperties = zeDeviceGetModuleProperties;
    table.pfnGetCommandQueueGroupProperties = zeDeviceGetCommandQueueGroupProperties;
    table.pfnGetMemoryProperties = zeDeviceGetMemoryProperties;
    table.pfnGetMemoryAccessProperties = zeDeviceGetMemoryAccessProperties;
    table.pfnGetCacheProperties = zeDeviceGetCacheProperties;
    table.pfnGetImageProperties = zeDeviceGetImageProperties;
    table.pfnGetExternalMemoryProperties = zeDeviceGetExternalMemoryProperties;
    table.pfnGetP2PProperties = zeDeviceGetP2PProperties;
    table.pfnCanAccessPeer = zeDeviceCanAccessPeer;
    table.pfnGetStatus = zeGetStatus<Device>;
    table.pfnPciGetPropertiesExt = zeDevicePciGetPropertiesExt;
    if (version >= api(7))
        set_after(table.pfnPciGetPropertiesExt, 1, zeDeviceGetRootDevice);
    if (version >= api(9) && room >= api(14))
        set_after(table.pfnPciGetPropertiesExt, 5, zeDeviceSynchronize);
}

TABLE(Context, ze_context_dditable_t) {
    table.pfnCreate = zeContextCreate;
    table.pfnCreateEx = zeContextCreateEx;
    table.pfnDestroy = zeContextDestroy;
    table.pfnGetStatus = zeGetStatus<Context>;
    // Nothing is ever evicted.
    table.pfnMakeMemoryResident = table.pfnEvictMemory = zeContextMakeMemoryResident;
}

} // namespace driver
