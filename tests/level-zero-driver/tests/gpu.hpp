// Short forms of Level Zero's calls, on the last device.
#pragma once

#include <level_zero/ze_api.h>

#include <vector>

#include "check.hpp"
#include "plan.h"

constexpr uint32_t COMPUTE = 0, COPY = 1, IN_ORDER = 2, LIST_IN_ORDER = 8;

struct Gpu {
    ze_driver_handle_t driver;
    ze_device_handle_t devices[2], device;
    ze_context_handle_t context;
    ze_event_pool_handle_t pool;
    ze_module_handle_t module;
    // For the lists and the event pools that are made next.
    uint32_t engine = 0;
    ze_command_queue_priority_t priority = ZE_COMMAND_QUEUE_PRIORITY_NORMAL;
    const void *pool_extension = nullptr;

    Gpu() {
        uint32_t count = 1;
        OK(zeInit(ZE_INIT_FLAG_GPU_ONLY));
        OK(zeDriverGet(&count, &driver));
        count = 2;
        OK(zeDeviceGet(driver, &count, devices));
        device = devices[count - 1];
        new_context();
    }

    void new_context() {
        ze_context_desc_t desc{ZE_STRUCTURE_TYPE_CONTEXT_DESC};
        OK(zeContextCreate(driver, &desc, &context));
    }

    int *memory(ze_memory_type_t type = ZE_MEMORY_TYPE_DEVICE, size_t bytes = 64) {
        ze_device_mem_alloc_desc_t on_device{ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
        ze_host_mem_alloc_desc_t on_host{ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
        void *made;
        OK(type == ZE_MEMORY_TYPE_DEVICE ? zeMemAllocDevice(context, &on_device, bytes, 0, device, &made)
           : type == ZE_MEMORY_TYPE_HOST
               ? zeMemAllocHost(context, &on_host, bytes, 0, &made)
               : zeMemAllocShared(context, &on_device, &on_host, bytes, 0, device, &made));
        return static_cast<int *>(made);
    }

    ze_memory_allocation_properties_t properties(void *address) {
        ze_memory_allocation_properties_t found{ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES};
        OK(zeMemGetAllocProperties(context, address, &found, nullptr));
        return found;
    }

    ze_command_list_handle_t list(uint32_t flags = 0, uint32_t group = COMPUTE,
                                  ze_command_queue_mode_t mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS) {
        ze_command_queue_desc_t desc{
            ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, nullptr, group, engine, flags, mode, priority};
        ze_command_list_handle_t made;
        OK(zeCommandListCreateImmediate(context, device, &desc, &made));
        return made;
    }

    // A list that waits for `gate`, or for ever.
    ze_command_list_handle_t blocked_list(ze_event_handle_t gate = nullptr) {
        auto made = list();
        gate = gate ? gate : event();
        OK(zeCommandListAppendWaitOnEvents(made, 1, &gate));
        return made;
    }

    ze_event_handle_t event(ze_event_scope_flags_t scope = ZE_EVENT_SCOPE_FLAG_HOST,
                            ze_event_pool_flags_t flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE) {
        ze_event_pool_desc_t pool_desc{ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, pool_extension, flags, 1};
        OK(zeEventPoolCreate(context, &pool_desc, 0, nullptr, &pool));
        return event_in_pool(scope);
    }

    ze_event_handle_t event_in_pool(ze_event_scope_flags_t scope) {
        ze_event_desc_t desc{ZE_STRUCTURE_TYPE_EVENT_DESC, nullptr, 0, scope};
        ze_event_handle_t made;
        OK(zeEventCreate(pool, &desc, &made));
        return made;
    }

    // An event that follows all that is in the list.
    ze_event_handle_t end_of(ze_command_list_handle_t list) {
        auto done = event();
        OK(zeCommandListAppendBarrier(list, done, 0, nullptr));
        return done;
    }

    void finish(ze_command_list_handle_t list) { OK(zeEventHostSynchronize(end_of(list), UINT64_MAX)); }

    // It has not finished after hundreds of times as long as a command takes.
    bool is_stuck(ze_command_list_handle_t list) {
        return zeEventHostSynchronize(end_of(list), 50'000'000) == ZE_RESULT_NOT_READY;
    }

    static void copy(ze_command_list_handle_t list, void *to, const void *from, size_t bytes = sizeof(int),
                     ze_event_handle_t done = nullptr) {
        OK(zeCommandListAppendMemoryCopy(list, to, from, bytes, done, 0, nullptr));
    }

    void copy_now(void *to, const void *from, size_t bytes = sizeof(int)) {
        copy(list(0, COPY, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS), to, from, bytes);
    }

    ze_result_t load(const char *path) {
        std::vector<uint8_t> bytes(1 << 16);
        FILE *file = fopen(path, "rb");
        CHECK(file);
        ze_module_desc_t desc{ZE_STRUCTURE_TYPE_MODULE_DESC, nullptr, ZE_MODULE_FORMAT_IL_SPIRV,
                              fread(bytes.data(), 1, bytes.size(), file), bytes.data()};
        fclose(file);
        return zeModuleCreate(context, device, &desc, &module, nullptr);
    }

    ze_kernel_handle_t kernel(const char *name = "add") {
        ze_kernel_desc_t desc{ZE_STRUCTURE_TYPE_KERNEL_DESC, nullptr, 0, name};
        ze_kernel_handle_t made;
        OK(load("kernels.spv"));
        OK(zeKernelCreate(module, &desc, &made));
        OK(zeKernelSetGroupSize(made, 1, 1, 1));
        return made;
    }

    template <class T> static void set(ze_kernel_handle_t kernel, uint32_t index, const T &value) {
        OK(zeKernelSetArgumentValue(kernel, index, sizeof value, &value));
    }

    static void launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel, uint32_t count = 1) {
        ze_group_count_t groups{count, 1, 1};
        OK(zeCommandListAppendLaunchKernel(list, kernel, &groups, nullptr, 0, nullptr));
    }

    ze_kernel_handle_t add(ze_command_list_handle_t list, void *sums, void *terms, uint32_t count = 1) {
        auto made = kernel();
        set(made, 0, sums);
        set(made, 1, terms);
        set(made, 2, 100);
        launch(list, made, count);
        return made;
    }

    // Launches the kernel `relay`, as one work-group.
    void relay(ze_command_list_handle_t list, void *turn, uint32_t rank, uint32_t ranks, uint32_t rounds) {
        auto made = kernel("relay");
        OK(zeKernelSetGroupSize(made, 64, 1, 1));
        set(made, 0, turn);
        set(made, 1, nullptr);
        set(made, 2, plan_of(rank, ranks, rounds));
        launch(list, made);
    }

    ze_command_list_handle_t regular_list(ze_command_list_flags_t flags = 0) {
        ze_command_list_desc_t desc{ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC, nullptr, COMPUTE, flags};
        ze_command_list_handle_t made;
        OK(zeCommandListCreate(context, device, &desc, &made));
        return made;
    }

    ze_result_t free_blocking(void *address) {
        ze_memory_free_ext_desc_t desc{ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC, nullptr,
                                       ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE};
        return zeMemFreeExt(context, &desc, address);
    }

    template <class... T> ze_result_t extension(const char *name, T... arguments) {
        void *entry;
        OK(zeDriverGetExtensionFunctionAddress(driver, name, &entry));
        return reinterpret_cast<ze_result_t (*)(T...)>(entry)(arguments...);
    }
};
