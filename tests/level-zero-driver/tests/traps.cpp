// Ordinary work, and mistakes with memory, kernels and handles.
#include <thread>

#include "cases.hpp"

namespace {

CASE(kernels_reach_each_kind_of_memory, DEFAULTS, WORKS) {
    for (auto type : {ZE_MEMORY_TYPE_DEVICE, ZE_MEMORY_TYPE_SHARED, ZE_MEMORY_TYPE_HOST}) {
        int *values = gpu.memory(type), input[] = {1, 2, 30, 40}, output[2];
        auto list = gpu.list(IN_ORDER);
        CHECK(gpu.properties(values + 3).type == type);
        gpu.copy(list, values + 1, input, sizeof input);
        gpu.add(list, values + 1, values + 3, 2);
        gpu.copy(list, output, values + 1, sizeof output);
        gpu.finish(list);
        CHECK(output[0] == 131 && output[1] == 142);
    }
}

CASE(a_global_offset_moves_the_items, DEFAULTS, WORKS) {
    int *values = gpu.memory(ZE_MEMORY_TYPE_HOST);
    values[0] = values[1] = 1;
    auto list = gpu.list(IN_ORDER);
    auto kernel = gpu.add(list, values, values);
    OK(zeKernelSetGlobalOffsetExp(kernel, 1, 0, 0));
    gpu.launch(list, kernel);
    gpu.finish(list);
    CHECK(values[0] == 102 && values[1] == 102);
}

constexpr uint32_t HOST = 1, DEVICE = 2, SHARED = 4, ANY = 7;

void follow(Gpu &gpu, int *address, ze_kernel_indirect_access_flags_t access) {
    auto addresses = reinterpret_cast<int **>(gpu.memory(ZE_MEMORY_TYPE_HOST));
    int *own = gpu.memory(ZE_MEMORY_TYPE_HOST);
    addresses[0] = address, addresses[1] = nullptr, *own = 0;
    gpu.copy_now(address, &seven);
    auto kernel = gpu.kernel("follow");
    auto list = gpu.list();
    OK(zeKernelSetIndirectAccess(kernel, access));
    gpu.set(kernel, 0, addresses);
    gpu.set(kernel, 1, own);
    gpu.launch(list, kernel);
    gpu.finish(list);
    gpu.copy_now(&result, address);
    CHECK(result == 8 && *own == 1);
}

CASE(kernels_follow_addresses, DEFAULTS, WORKS) {
    follow(gpu, gpu.memory(ZE_MEMORY_TYPE_DEVICE, 1 << 20) + 100'001, DEVICE);
    follow(gpu, gpu.memory(ZE_MEMORY_TYPE_HOST) + 1, HOST);
    follow(gpu, gpu.memory(ZE_MEMORY_TYPE_SHARED) + 1, SHARED);
}

CASE(following_without_indirect_access, DEFAULTS, FAULTS) { follow(gpu, gpu.memory(), HOST | SHARED); }
CASE(following_to_the_host_without_it, DEFAULTS, FAULTS) {
    follow(gpu, gpu.memory(ZE_MEMORY_TYPE_HOST), DEVICE | SHARED);
}
CASE(following_an_ordinary_address, DEFAULTS, FAULTS) { follow(gpu, new int, ANY); }

void follow_to_a_peer(Gpu &gpu, bool is_resident) {
    int *memory = gpu.memory();
    gpu.device = gpu.devices[0];
    if (is_resident)
        OK(zeContextMakeMemoryResident(gpu.context, gpu.device, memory, sizeof *memory));
    follow(gpu, memory, ANY);
}

CASE(following_to_a_resident_peer, "ZE_TEST_DRIVER_DEVICES=2", WORKS) { follow_to_a_peer(gpu, true); }
CASE(following_to_another_peer, "ZE_TEST_DRIVER_DEVICES=2", FAULTS) { follow_to_a_peer(gpu, false); }

CASE(addresses_come_back_with_new_ids, DEFAULTS, WORKS) {
    int *first = gpu.memory();
    uint64_t id = gpu.properties(first).id;
    OK(zeMemFree(gpu.context, first));
    CHECK(gpu.properties(first).type == ZE_MEMORY_TYPE_UNKNOWN);
    CHECK(gpu.memory() == first && gpu.properties(first).id != id);
}

CASE(a_missing_wait_reads_stale_data, "ZE_TEST_DRIVER_DAWDLE_US=60000000", WORKS) {
    auto done = gpu.event();
    gpu.copy(gpu.list(), &result, &seven, sizeof seven, done);
    CHECK(zeEventHostSynchronize(done, 20'000'000) == ZE_RESULT_NOT_READY && result == 0);
}

// In how many of 100 rounds a copy overtook the one before it.
int overtakings(Gpu &gpu, uint32_t flags, bool has_barrier) {
    int count = 0;
    for (int round = 0; round < 100; round++) {
        int middle = 0;
        auto gate = gpu.event();
        auto list = gpu.list(flags);
        OK(zeCommandListAppendWaitOnEvents(list, 1, &gate));
        gpu.copy(list, &middle, &seven);
        if (has_barrier)
            OK(zeCommandListAppendBarrier(list, nullptr, 0, nullptr));
        gpu.copy(list, &result, &middle);
        OK(zeEventHostSignal(gate));
        gpu.finish(list);
        count += result != 7;
    }
    return count;
}

CASE(commands_overtake_each_other, DEFAULTS, WORKS) { CHECK(overtakings(gpu, 0, false) > 0); }
CASE(but_not_a_barrier, DEFAULTS, WORKS) { CHECK(overtakings(gpu, 0, true) == 0); }
CASE(nor_in_an_in_order_list, DEFAULTS, WORKS) { CHECK(overtakings(gpu, IN_ORDER, false) == 0); }

CASE(a_reset_is_not_overtaken, DEFAULTS, WORKS) {
    auto event = gpu.event();
    auto list = gpu.list();
    for (int round = 0; round < 50; round++) {
        OK(zeCommandListAppendEventReset(list, event));
        OK(zeCommandListAppendSignalEvent(list, event));
        gpu.finish(list);
        OK(zeEventQueryStatus(event));
    }
}

void execute(Gpu &gpu, bool is_closed) {
    ze_command_queue_desc_t queue_desc{ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC};
    ze_fence_desc_t fence_desc{ZE_STRUCTURE_TYPE_FENCE_DESC};
    ze_command_queue_handle_t queue;
    auto list = gpu.regular_list();
    ze_fence_handle_t fence;
    OK(zeCommandQueueCreate(gpu.context, gpu.device, &queue_desc, &queue));
    OK(zeFenceCreate(queue, &fence_desc, &fence));
    gpu.copy(list, &result, &seven);
    if (is_closed)
        OK(zeCommandListClose(list));
    OK(zeCommandQueueExecuteCommandLists(queue, 1, &list, fence));
    OK(zeFenceHostSynchronize(fence, UINT64_MAX));
    CHECK(result == 7);
    OK(zeCommandListDestroy(list));
}

CASE(a_queue_executes_lists, DEFAULTS, WORKS) { execute(gpu, true); }
CASE(executing_an_open_list, DEFAULTS, "is not closed") { execute(gpu, false); }

// Only a recent loader has these.
CASE(later_entries_are_in_their_places, DEFAULTS, WORKS) {
    if (!is_loader_recent())
        return;
    auto list = gpu.list();
    ze_ipc_mem_handle_t handle;
    uint64_t file = 0;
    ze_bool_t is_immediate = false;
    ze_device_handle_t device = nullptr;
    gpu.copy(list, &result, &seven);
    later("zeCommandListHostSynchronize", list, UINT64_MAX);
    later("zeCommandListIsImmediate", list, &is_immediate);
    later("zeCommandListGetDeviceHandle", list, &device);
    OK(zeMemGetIpcHandle(gpu.context, gpu.memory(), &handle));
    later("zeMemGetFileDescriptorFromIpcHandleExp", gpu.context, handle, &file);
    later("zeMemPutIpcHandle", gpu.context, handle);
    CHECK(result == 7 && is_immediate && device == gpu.device && file > 2 && close(file) != 0);
}

CASE(f64_builds, DEFAULTS, WORKS) { OK(gpu.load("f64.spv")); }

CASE(features_can_be_switched_off, "ZE_TEST_DRIVER_WITHOUT=f64,ipc,pinning", WORKS) {
    ze_ipc_mem_handle_t handle;
    void *pin;
    OK(gpu.load("kernels.spv"));
    CHECK(gpu.load("f64.spv") == ZE_RESULT_ERROR_MODULE_BUILD_FAILURE);
    CHECK(zeMemGetIpcHandle(gpu.context, gpu.memory(), &handle) == ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
    CHECK(zeDriverGetExtensionFunctionAddress(gpu.driver, "zexDriverImportExternalPointer", &pin) != 0);
}

CASE(a_missing_copy_engine, "ZE_TEST_DRIVER_WITHOUT=copy-engine", "no queue group 1") { gpu.list(0, COPY); }
CASE(an_old_driver, "ZE_TEST_DRIVER_WITHOUT=in-order", "no in-order lists") { gpu.list(IN_ORDER); }

CASE(a_device_can_be_lost, "ZE_TEST_DRIVER_LOSE_AFTER=1", WORKS) {
    auto never = gpu.event();
    gpu.copy(gpu.list(), &result, &seven);
    CHECK(zeEventHostSynchronize(never, UINT64_MAX) == ZE_RESULT_ERROR_DEVICE_LOST);
}

CASE(reading_device_memory, DEFAULTS, FAULTS) { result = *gpu.memory(); }

CASE(reading_freed_memory, DEFAULTS, FAULTS) {
    int *memory = gpu.memory(ZE_MEMORY_TYPE_HOST);
    OK(zeMemFree(gpu.context, memory));
    result = *memory;
}

CASE(copying_freed_memory, DEFAULTS, "has been freed") {
    int *memory = gpu.memory();
    OK(zeMemFree(gpu.context, memory));
    gpu.copy_now(&result, memory);
}

CASE(copying_too_much, DEFAULTS, "run past the end") {
    gpu.copy(gpu.list(), gpu.memory() + 1, gpu.memory(), 64);
}
CASE(overlapping_ranges, DEFAULTS, "overlap") { gpu.copy_now(&result, &result); }
CASE(an_ordinary_pointer, DEFAULTS, "a device cannot reach") { gpu.add(gpu.list(), gpu.memory(), &seven); }
CASE(an_unset_argument, DEFAULTS, "is not set") { gpu.launch(gpu.list(), gpu.kernel()); }
CASE(a_short_argument, DEFAULTS, "has 4 bytes, not 2") {
    zeKernelSetArgumentValue(gpu.kernel(), 2, 2, &seven);
}
CASE(too_many_bytes_of_arguments, DEFAULTS, "have 2056 bytes") {
    char values[2048] = {};
    auto kernel = gpu.kernel("oversized");
    gpu.set(kernel, 0, gpu.memory());
    gpu.set(kernel, 1, values);
    gpu.launch(gpu.list(), kernel);
}
CASE(too_large_a_group, DEFAULTS, "a group cannot be") { zeKernelSetGroupSize(gpu.kernel(), 1024, 1, 1); }
CASE(too_many_groups, DEFAULTS, "65536 groups") { gpu.add(gpu.list(), gpu.memory(), gpu.memory(), 65536); }
CASE(a_kernel_on_a_copy_engine, DEFAULTS, "cannot run a kernel") {
    gpu.launch(gpu.list(0, COPY), gpu.kernel());
}

CASE(a_misaligned_pointer, DEFAULTS, "is not aligned") {
    gpu.add(gpu.list(), gpu.memory(), reinterpret_cast<char *>(gpu.memory()) + 1);
}

CASE(a_kernel_that_overruns, DEFAULTS, "wrote past the end") {
    auto list = gpu.list();
    gpu.add(list, gpu.memory() + 15, gpu.memory(), 2);
    gpu.finish(list);
}

void use_the_other_device(Gpu &gpu) {
    int *memory = gpu.memory();
    gpu.device = gpu.devices[0];
    gpu.add(gpu.blocked_list(), memory, memory);
}

CASE(a_peers_memory, "ZE_TEST_DRIVER_DEVICES=2", WORKS) { use_the_other_device(gpu); }
CASE(no_peer_access, "ZE_TEST_DRIVER_DEVICES=2 ZE_TEST_DRIVER_WITHOUT=peer-access", "on another device") {
    use_the_other_device(gpu);
}

CASE(memory_of_another_context, DEFAULTS, "belongs to another context") {
    int *memory = gpu.memory();
    gpu.new_context();
    gpu.copy_now(&result, memory);
}

CASE(an_event_of_another_context, DEFAULTS, "belongs to another context") {
    auto event = gpu.event();
    gpu.new_context();
    gpu.blocked_list(event);
}

CASE(freeing_memory_in_use, DEFAULTS, "still using the memory") {
    int *memory = gpu.memory();
    gpu.copy(gpu.blocked_list(), memory, &seven);
    zeMemFree(gpu.context, memory);
}

ze_event_handle_t awaited_event(Gpu &gpu) {
    auto event = gpu.event();
    gpu.blocked_list(event);
    return event;
}

CASE(destroying_an_awaited_event, DEFAULTS, "still using this event") { zeEventDestroy(awaited_event(gpu)); }
CASE(resetting_an_awaited_event, DEFAULTS, "the reset races") { zeEventHostReset(awaited_event(gpu)); }
CASE(destroying_a_busy_list, DEFAULTS, "still using this command") {
    zeCommandListDestroy(gpu.blocked_list());
}
CASE(destroying_a_busy_context, DEFAULTS, "still using this context") {
    gpu.blocked_list(), zeContextDestroy(gpu.context);
}
CASE(destroying_a_pool_first, DEFAULTS, "still has events") { gpu.event(), zeEventPoolDestroy(gpu.pool); }
CASE(destroying_a_module_first, DEFAULTS, "still has kernels") { gpu.kernel(), zeModuleDestroy(gpu.module); }
CASE(two_events_in_one_place, DEFAULTS, "has another event") { gpu.event(), gpu.event_in_pool(0); }
CASE(a_hidden_event, DEFAULTS, "not visible to the host") { zeEventQueryStatus(gpu.event(0, 0)); }

CASE(destroying_a_busy_kernel, DEFAULTS, "still using this kernel") {
    zeKernelDestroy(gpu.add(gpu.blocked_list(), gpu.memory(), gpu.memory()));
}

CASE(a_stale_handle, DEFAULTS, "is not a live event") {
    auto event = gpu.event();
    OK(zeEventDestroy(event));
    zeEventQueryStatus(event);
}

CASE(writes_that_are_not_flushed, DEFAULTS, "does not have the host's scope") {
    auto done = gpu.event(ZE_EVENT_SCOPE_FLAG_DEVICE);
    gpu.copy(gpu.list(), &result, &seven, sizeof seven, done);
    zeEventHostSynchronize(done, UINT64_MAX);
}

CASE(a_wrong_stype, DEFAULTS, "stype is not") {
    ze_device_properties_t properties{};
    zeDeviceGetProperties(gpu.device, &properties);
}

CASE(two_threads_in_one_list, DEFAULTS, "two threads") {
    auto never = gpu.event();
    auto list = gpu.list(0, COMPUTE, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
    auto append = [&] { zeCommandListAppendWaitOnEvents(list, 1, &never); };
    std::thread other(append);
    append();
}

} // namespace
