// Memory that processes share: IPC handles, and the application's own mappings.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "cases.hpp"

namespace {

constexpr size_t PAGE = 4096;
constexpr uint32_t ROUNDS = 500;

struct Letter {
    ze_ipc_mem_handle_t handle;
    iovec data{&handle, sizeof handle};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    msghdr message{nullptr, 0, &data, 1, control, sizeof control};

    void *descriptor() { return CMSG_DATA(CMSG_FIRSTHDR(&message)); }
};

} // namespace

// Exports zeros in the type of memory that it is told. When told again, it relays on them as rank 0 of 2.
void be_exporter(int socket) {
    Letter letter;
    ze_memory_type_t type;
    if (read(socket, &type, sizeof type) <= 0)
        return;
    Gpu gpu;
    uint64_t zero = 0;
    int *memory = gpu.memory(type);
    gpu.copy_now(memory + 2, &zero, sizeof zero);
    OK(zeMemGetIpcHandle(gpu.context, memory, &letter.handle));
    *CMSG_FIRSTHDR(&letter.message) = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(letter.descriptor(), letter.handle.data, sizeof(int));
    CHECK(sendmsg(socket, &letter.message, 0) > 0);
    while (read(socket, &result, 1) == 1)
        gpu.relay(gpu.list(), memory + 2, 0, 2, ROUNDS);
}

namespace {

int *open_exported(Gpu &gpu, ze_memory_type_t type = ZE_MEMORY_TYPE_DEVICE, bool takes_descriptor = true) {
    Letter letter;
    void *memory;
    CHECK(write(exporter_socket, &type, sizeof type) > 0 && recvmsg(exporter_socket, &letter.message, 0) > 0);
    if (takes_descriptor)
        memcpy(letter.handle.data, letter.descriptor(), sizeof(int));
    else
        close(*static_cast<int *>(letter.descriptor()));
    OK(zeMemOpenIpcHandle(gpu.context, gpu.device, letter.handle, 0, &memory));
    return static_cast<int *>(memory);
}

int *relay_with_the_exporter(Gpu &gpu, ze_memory_type_t type) {
    int *memory = open_exported(gpu, type);
    auto list = gpu.list();
    gpu.relay(list, memory + 2, 1, 2, ROUNDS);
    CHECK(write(exporter_socket, "", 1) == 1);
    gpu.finish(list);
    return memory;
}

CASE(kernels_of_two_processes_share_device_memory, DEFAULTS, WORKS) {
    int *memory = relay_with_the_exporter(gpu, ZE_MEMORY_TYPE_DEVICE);
    gpu.copy_now(&result, memory + 2);
    CHECK(result == 2 * ROUNDS);
    OK(zeMemCloseIpcHandle(gpu.context, memory));
}

CASE(kernels_of_two_processes_share_a_host_allocation, "ZE_TEST_DRIVER_WITHOUT=peer-access", WORKS) {
    int *memory = relay_with_the_exporter(gpu, ZE_MEMORY_TYPE_HOST);
    CHECK(memory[2] == 2 * ROUNDS && gpu.properties(memory).type == ZE_MEMORY_TYPE_HOST);
    OK(zeMemCloseIpcHandle(gpu.context, memory));
}

CASE(a_handle_without_its_descriptor, DEFAULTS, "is not exported memory") {
    open_exported(gpu, ZE_MEMORY_TYPE_DEVICE, false);
}
CASE(reading_opened_memory, DEFAULTS, FAULTS) { result = *open_exported(gpu); }
CASE(freeing_opened_memory, DEFAULTS, "another function") { zeMemFree(gpu.context, open_exported(gpu)); }

ze_ipc_mem_handle_t handle_of(Gpu &gpu, void *memory) {
    ze_ipc_mem_handle_t handle;
    OK(zeMemGetIpcHandle(gpu.context, memory, &handle));
    return handle;
}

CASE(exporting_an_interior_pointer, DEFAULTS, "is not the start") { handle_of(gpu, gpu.memory() + 1); }

CASE(closing_the_drivers_descriptor, DEFAULTS, "is not exported memory") {
    int *memory = gpu.memory();
    close(handle_of(gpu, memory).data[0]);
    zeMemFree(gpu.context, memory);
}

constexpr size_t SPREAD = 128 << 10;

CASE(one_handle_covers_one_tile, COMPOSITE, "run past the end") {
    void *opened;
    auto handle = handle_of(gpu, gpu.memory(ZE_MEMORY_TYPE_DEVICE, SPREAD));
    OK(zeMemOpenIpcHandle(gpu.context, gpu.device, handle, 0, &opened));
    gpu.copy_now(gpu.memory(ZE_MEMORY_TYPE_HOST, SPREAD), opened, SPREAD);
}

CASE(all_handles_cover_all_tiles, COMPOSITE, WORKS) {
    char *memory = reinterpret_cast<char *>(gpu.memory(ZE_MEMORY_TYPE_DEVICE, SPREAD)), *opened;
    ze_ipc_mem_handle_t handles[4];
    uint32_t count = 4;
    OK(gpu.extension("zexMemGetIpcHandles", gpu.context, memory, &count, handles));
    OK(gpu.extension("zexMemOpenIpcHandles", gpu.context, gpu.device, count, handles, 0u, &opened));
    gpu.copy_now(opened + SPREAD - sizeof seven, &seven);
    gpu.copy_now(&result, memory + SPREAD - sizeof seven);
    CHECK(count == 2 && result == 7);
}

int new_file() {
    int file = memfd_create("shared", 0);
    CHECK(ftruncate(file, PAGE) == 0);
    return file;
}

Turn *mapping_of(int file = new_file()) {
    return static_cast<Turn *>(mmap(nullptr, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

void *allocate_host(Gpu &gpu, const void *extension, uint32_t flags = 0, void *address = nullptr) {
    ze_host_mem_alloc_desc_t desc{ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, extension, flags};
    OK(zeMemAllocHost(gpu.context, &desc, PAGE, 0, &address));
    return address;
}

Turn *use_host_pointer(Gpu &gpu, Turn *address) {
    return static_cast<Turn *>(allocate_host(gpu, nullptr, 1 << 30, address));
}

Turn *map_externally(Gpu &gpu, Turn *address) {
    struct {
        ze_base_desc_t base;
        void *address;
        uint64_t bytes;
    } desc{{ze_structure_type_t(0x20037)}, address, PAGE};
    CHECK(allocate_host(gpu, &desc) == address);
    return address;
}

void relay_with_the_host(Gpu &gpu, Turn *turn) {
    auto list = spinning_list(gpu, turn);
    *turn = 2;
    gpu.finish(list);
    CHECK(*turn == 3);
    OK(zeMemFree(gpu.context, turn));
}

CASE(every_device_reaches_a_host_pointer, "ZE_TEST_DRIVER_DEVICES=2 ZE_TEST_DRIVER_WITHOUT=peer-access",
     WORKS) {
    Turn *turn = mapping_of();
    CHECK(use_host_pointer(gpu, turn) == turn);
    relay_with_the_host(gpu, turn);
}

CASE(a_driver_may_ignore_a_host_pointer, "ZE_TEST_DRIVER_WITHOUT=host-pointers", WORKS) {
    Turn *turn = mapping_of();
    CHECK(use_host_pointer(gpu, turn) != turn);
}

CASE(the_first_device_reaches_an_external_mapping, DEFAULTS, WORKS) {
    relay_with_the_host(gpu, map_externally(gpu, mapping_of()));
}

CASE(an_external_mapping_on_another_device, "ZE_TEST_DRIVER_DEVICES=2", "only the first device") {
    relay_with_the_host(gpu, map_externally(gpu, mapping_of()));
}

Turn *imported_pointer(Gpu &gpu) {
    Turn *turn = mapping_of();
    OK(gpu.extension("zexDriverImportExternalPointer", gpu.driver, turn, PAGE));
    return turn;
}

CASE(copies_reach_an_imported_pointer, DEFAULTS, WORKS) {
    Turn *turn = imported_pointer(gpu);
    gpu.copy_now(turn, &seven);
    CHECK(*turn == 7);
    OK(gpu.extension("zexDriverReleaseImportedPointer", gpu.driver, turn));
}

CASE(a_kernel_on_an_imported_pointer, DEFAULTS, "only copies can use") {
    spinning_list(gpu, imported_pointer(gpu));
}

CASE(an_unaligned_host_pointer, DEFAULTS, "are not whole pages") { use_host_pointer(gpu, mapping_of() + 1); }
CASE(a_host_pointer_twice, DEFAULTS, "overlaps") {
    use_host_pointer(gpu, use_host_pointer(gpu, mapping_of()));
}
CASE(exporting_a_host_pointer, DEFAULTS, "that this driver has allocated") {
    handle_of(gpu, use_host_pointer(gpu, mapping_of()));
}

CASE(unmapping_before_freeing, DEFAULTS, "is not mapped") {
    Turn *turn = use_host_pointer(gpu, mapping_of());
    munmap(turn, PAGE);
    zeMemFree(gpu.context, turn);
}

void *import_descriptor(Gpu &gpu, int file) {
    ze_external_memory_import_fd_t desc{ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD, nullptr,
                                        ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF, file};
    return allocate_host(gpu, &desc);
}

CASE(importing_an_ordinary_file, DEFAULTS, "is not exported memory") { import_descriptor(gpu, new_file()); }

CASE(an_import_takes_its_descriptor, DEFAULTS, WORKS) {
    Turn *turn = new_turn(gpu);
    int file = dup(handle_of(gpu, turn).data[0]);
    *static_cast<Turn *>(import_descriptor(gpu, file)) = 7;
    CHECK(*turn == 7 && fcntl(file, F_GETFD) < 0);
}

// On one CPU, each hand-over needs a switch of threads. Most must come from a sleep, not from a time slice.
CASE(spinning_kernels_of_four_processes_share_one_cpu, DEFAULTS, WORKS) {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    int file = new_file(), status;
    // The driver has no threads yet, so it can be forked.
    for (uint32_t rank = 0; rank < 4; rank++)
        if (fork() == 0) {
            alarm(60);
            auto list = gpu.list(IN_ORDER);
            gpu.relay(list, use_host_pointer(gpu, mapping_of(file)), rank, 4, ROUNDS);
            gpu.finish(list);
            rusage usage;
            CHECK(getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_nvcsw > ROUNDS / 2);
            exit(0);
        }
    for (int rank = 0; rank < 4; rank++)
        CHECK(wait(&status) > 0 && status == 0);
    CHECK(*mapping_of(file) == 4 * ROUNDS);
}

} // namespace
