// Shows that the driver works, and that each of its traps springs. Each case runs in a process of its own.
#include <dlfcn.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <string>
#include <thread>

#include "gpu.hpp"

namespace {

constexpr const char *WORKS = "exit 0", *FAULTS = "signal 11", *DEFAULTS = "";

struct Case {
    const char *name, *settings;
    // One of the above, or part of the message with which it aborts.
    const char *outcome;
    void (*body)(Gpu &);
};
std::vector<Case> cases;

#define CASE(name, settings, outcome)                                                                        \
    void name(Gpu &gpu);                                                                                     \
    const bool name##_is_listed = (cases.push_back({#name, settings, outcome, name}), true);                 \
    void name([[maybe_unused]] Gpu &gpu)

int seven = 7, result;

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

CASE(kernels_reach_pinned_memory, DEFAULTS, WORKS) {
    alignas(4096) static int page[1024] = {1, 2};
    void *pin;
    OK(zeDriverGetExtensionFunctionAddress(gpu.driver, "zexDriverImportExternalPointer", &pin));
    OK(reinterpret_cast<ze_result_t (*)(void *, void *, size_t)>(pin)(gpu.driver, page, sizeof page));
    auto list = gpu.list();
    gpu.add(list, page, page + 1);
    gpu.finish(list);
    CHECK(page[0] == 103);
}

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

CASE(a_wait_blocks_its_own_list_alone, DEFAULTS, WORKS) {
    auto gate = gpu.event();
    auto list = gpu.blocked_list(gate);
    gpu.copy(list, &result, &seven);
    gpu.finish(gpu.list());
    CHECK(result == 0);
    OK(zeEventHostSignal(gate));
    gpu.finish(list);
    CHECK(result == 7);
}

void execute(Gpu &gpu, bool is_closed) {
    ze_command_queue_desc_t queue_desc{ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC};
    ze_command_list_desc_t list_desc{ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC};
    ze_fence_desc_t fence_desc{ZE_STRUCTURE_TYPE_FENCE_DESC};
    ze_command_queue_handle_t queue;
    ze_command_list_handle_t list;
    ze_fence_handle_t fence;
    OK(zeCommandQueueCreate(gpu.context, gpu.device, &queue_desc, &queue));
    OK(zeCommandListCreate(gpu.context, gpu.device, &list_desc, &list));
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

// The other end is a process that exports device memory, and checks that a 7 arrives in it.
int exporter_socket;

struct Letter {
    ze_ipc_mem_handle_t handle;
    iovec data{&handle, sizeof handle};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    msghdr message{nullptr, 0, &data, 1, control, sizeof control};

    void *descriptor() { return CMSG_DATA(CMSG_FIRSTHDR(&message)); }
};

void be_exporter(int socket) {
    Letter letter;
    if (read(socket, &result, 1) != 1)
        return;
    Gpu gpu;
    int *memory = gpu.memory();
    OK(zeMemGetIpcHandle(gpu.context, memory, &letter.handle));
    *CMSG_FIRSTHDR(&letter.message) = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(letter.descriptor(), letter.handle.data, sizeof(int));
    CHECK(sendmsg(socket, &letter.message, 0) > 0);
    if (read(socket, &result, 1) == 1) {
        gpu.copy_now(&result, memory + 1);
        CHECK(write(socket, &result, sizeof result) > 0);
    }
}

int *open_exported(Gpu &gpu, bool takes_descriptor) {
    Letter letter;
    void *memory;
    CHECK(write(exporter_socket, "", 1) == 1 && recvmsg(exporter_socket, &letter.message, 0) > 0);
    if (takes_descriptor)
        memcpy(letter.handle.data, letter.descriptor(), sizeof(int));
    else
        close(*static_cast<int *>(letter.descriptor()));
    OK(zeMemOpenIpcHandle(gpu.context, gpu.device, letter.handle, 0, &memory));
    return static_cast<int *>(memory);
}

CASE(another_process_sees_writes, DEFAULTS, WORKS) {
    int *memory = open_exported(gpu, true);
    gpu.copy_now(memory + 1, &seven);
    CHECK(write(exporter_socket, "", 1) == 1 && read(exporter_socket, &result, sizeof result) > 0);
    CHECK(result == 7);
    OK(zeMemCloseIpcHandle(gpu.context, memory));
}

CASE(a_handle_without_its_descriptor, DEFAULTS, "is not exported device memory") {
    open_exported(gpu, false);
}
CASE(reading_opened_memory, DEFAULTS, FAULTS) { result = *open_exported(gpu, true); }
CASE(freeing_opened_memory, DEFAULTS, "another function") {
    zeMemFree(gpu.context, open_exported(gpu, true));
}

CASE(exporting_an_interior_pointer, DEFAULTS, "is not the start") {
    ze_ipc_mem_handle_t handle;
    zeMemGetIpcHandle(gpu.context, gpu.memory() + 1, &handle);
}

CASE(closing_the_drivers_descriptor, DEFAULTS, "is not exported device memory") {
    ze_ipc_mem_handle_t handle;
    int *memory = gpu.memory();
    OK(zeMemGetIpcHandle(gpu.context, memory, &handle));
    close(handle.data[0]);
    zeMemFree(gpu.context, memory);
}

// Only a recent loader has these.
CASE(later_entries_are_in_their_places, DEFAULTS, WORKS) {
    auto later = [](const char *name, auto... arguments) {
        auto entry = reinterpret_cast<ze_result_t (*)(decltype(arguments)...)>(dlsym(RTLD_DEFAULT, name));
        OK(entry(arguments...));
    };
    if (!dlsym(RTLD_DEFAULT, "zeCommandListIsImmediate"))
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

[[noreturn]] void run_here(const Case &test) {
    int sockets[2];
    rlimit no_core{};
    CHECK(setrlimit(RLIMIT_CORE, &no_core) == 0 && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    for (char *setting = strtok(strdup(test.settings), " "); setting; setting = strtok(nullptr, " "))
        putenv(setting);
    bool is_exporter = fork() == 0;
    alarm(120);
    close(sockets[!is_exporter]);
    exporter_socket = sockets[0];
    if (is_exporter) {
        be_exporter(sockets[1]);
    } else {
        Gpu gpu;
        test.body(gpu);
    }
    exit(0);
}

bool passes(const Case &test) {
    int errors[2], status;
    CHECK(pipe(errors) == 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(errors[1], STDERR_FILENO);
        run_here(test);
    }
    close(errors[1]);
    std::string said;
    for (char letter; read(errors[0], &letter, 1) == 1;)
        said += letter;
    close(errors[0]);
    CHECK(waitpid(child, &status, 0) == child);
    std::string end = WIFEXITED(status) ? "exit " + std::to_string(WEXITSTATUS(status))
                                        : "signal " + std::to_string(WTERMSIG(status));
    bool is_aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
    if (is_aborted ? said.find(test.outcome) != said.npos : end == test.outcome)
        return true;
    fprintf(stderr, "%s: expected \"%s\", but it ended with %s\n%s", test.name, test.outcome, end.c_str(),
            said.c_str());
    return false;
}

} // namespace

int main() {
    size_t passed = 0;
    for (const Case &test : cases)
        passed += passes(test);
    printf("%zu of %zu cases passed\n", passed, cases.size());
    return passed != cases.size();
}
