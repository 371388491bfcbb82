#include "memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

namespace driver {

constexpr size_t PAGE = 4096, MAX_ALIGNMENT = 64 << 10;
constexpr char GARBAGE = '\xa5';

// The first page of the file that holds device memory.
struct Label {
    static constexpr uint64_t MAGIC = 0x7a65'7465'7374'6d65;
    uint64_t magic, id, bytes, device;
};

// It starts with a descriptor, as Intel's does, which the application must send to the other process.
struct IpcHandle {
    uint64_t file, unused[2], id;

    static IpcHandle of(const ze_ipc_mem_handle_t &handle) {
        IpcHandle parsed;
        memcpy(&parsed, handle.data, sizeof parsed);
        return parsed;
    }
};

static auto &allocations = forever<std::map<const char *, std::shared_ptr<Allocation>>>();
// Freed addresses and their lengths, the latest last. They stay reserved, and are the first to be used again.
static auto &vacancies = forever<std::vector<std::pair<char *, size_t>>>();

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static char *map(void *at, size_t bytes, int protection, int file = -1) {
    int flags = (at ? MAP_FIXED : 0) | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED);
    void *address = mmap(at, bytes, protection, flags, file, file < 0 ? 0 : PAGE);
    REQUIRE(address != MAP_FAILED, "mmap failed: %m");
    return static_cast<char *>(address);
}

// Addresses that fault, with at least a page more of them on each side.
static char *reserve(size_t length) {
    for (auto vacancy = vacancies.end(); vacancy != vacancies.begin();)
        if (auto [address, vacant] = *--vacancy; vacant == length) {
            vacancies.erase(vacancy);
            return address;
        }
    char *start = map(nullptr, length + 2 * MAX_ALIGNMENT, PROT_NONE);
    return start + MAX_ALIGNMENT - uintptr_t(start) % MAX_ALIGNMENT;
}

static void release(char *address, size_t length) {
    vacancies.emplace_back(map(address, length, PROT_NONE), length);
}

void Allocation::check_end() const {
    if (origin != PINNED)
        REQUIRE(
            std::all_of(contents + bytes, contents + whole_pages(bytes), [](char c) { return c == GARBAGE; }),
            "something wrote past the end of the %zu bytes at %p", bytes, address);
}

std::shared_ptr<Allocation> allocation_at(const void *address) {
    auto byte = static_cast<const char *>(address);
    auto after = allocations.upper_bound(byte);
    if (after == allocations.begin())
        return nullptr;
    auto &found = std::prev(after)->second;
    return byte < found->address + found->bytes ? found : nullptr;
}

bool can_reach(const Device &device, unsigned owner) {
    return device.index == owner || settings().peer_access;
}

Resolved resolve(const Context &context, const Device &device, const void *address, size_t bytes) {
    auto start = static_cast<char *>(const_cast<void *>(address));
    auto found = allocation_at(start);
    if (!found) {
        REQUIRE(start, "an address is null");
        for (auto [vacant, length] : vacancies)
            REQUIRE(start < vacant || start >= vacant + length, "%p has been freed", start);
        return {nullptr, start};
    }
    size_t offset = start - found->address;
    REQUIRE(bytes <= found->bytes - offset, "%zu bytes at %p run past the end of their allocation", bytes,
            start);
    REQUIRE(!found->context || found->context.get() == &context, "%p belongs to another context", start);
    REQUIRE(!found->device || can_reach(device, found->device->index),
            "%p is on another device, which this one cannot reach", start);
    return {found, found->contents + offset};
}

// Gives addresses to an allocation whose type, size and file are set.
static ze_result_t place(const std::shared_ptr<Allocation> &made, void **address) {
    // Unlike those of other processes, so that an IPC handle cannot match the wrong file.
    static uint64_t last_id = uint64_t(getpid()) << 32;
    size_t length = whole_pages(made->bytes);
    made->id = ++last_id;
    *address = made->address = reserve(length);
    char *home = made->address;
    if (made->type == ZE_MEMORY_TYPE_DEVICE)
        home = map(nullptr, length + 2 * PAGE, PROT_NONE) + PAGE;
    made->contents = map(home, length, PROT_READ | PROT_WRITE, made->file);
    allocations[made->address] = made;
    return SUCCESS;
}

static std::shared_ptr<Allocation> describe(ze_context_handle_t context, ze_memory_type_t type,
                                            ze_device_handle_t device, size_t bytes) {
    auto made = make_in<Allocation>(context);
    made->type = type;
    made->bytes = bytes;
    if (device || type == ZE_MEMORY_TYPE_DEVICE)
        made->device = get<Device>(device);
    return made;
}

static ze_result_t allocate(const std::shared_ptr<Allocation> &made, size_t alignment, void **address) {
    REQUIRE(made->bytes > 0, "the size is 0");
    REQUIRE((alignment & (alignment - 1)) == 0, "the alignment %zu is not a power of two", alignment);
    if (made->bytes > MAX_ALLOCATION)
        return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    if (alignment > MAX_ALIGNMENT)
        return ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT;
    if (made->type == ZE_MEMORY_TYPE_DEVICE && settings().ipc) {
        made->file = memfd_create("ze-test-driver", MFD_CLOEXEC);
        REQUIRE(ftruncate(made->file, PAGE + whole_pages(made->bytes)) == 0, "no file for device memory: %m");
    }
    place(made, address);
    memset(made->contents, GARBAGE, whole_pages(made->bytes));
    if (made->file >= 0) {
        Label label{Label::MAGIC, made->id, made->bytes, made->device->index};
        REQUIRE(pwrite(made->file, &label, sizeof label, 0) == sizeof label,
                "cannot label device memory: %m");
    }
    return SUCCESS;
}

static Label label_of(int file) {
    Label label{};
    REQUIRE(pread(file, &label, sizeof label, 0) == sizeof label && label.magic == Label::MAGIC,
            "descriptor %d of this process is not exported device memory", file);
    return label;
}

// The descriptor stays the caller's.
static ze_result_t import_file(const std::shared_ptr<Allocation> &made, int file, void **address) {
    if (!settings().ipc)
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    Label label = label_of(file);
    if (!can_reach(*made->device, label.device))
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    made->bytes = label.bytes;
    made->file = file;
    place(made, address);
    made->file = -1;
    if (const char *path = settings().import_log) {
        int log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
        const char *whose = label.id >> 32 == uint64_t(getpid()) ? "this" : "another";
        REQUIRE(dprintf(log, "from %s process\n", whose) > 0, "cannot write to %s: %m", path);
        close(log);
    }
    return SUCCESS;
}

static void export_file(Allocation &allocation) {
    REQUIRE(allocation.file >= 0, "%p is not this process's own device memory", allocation.address);
    if (allocation.exports++ == 0)
        allocation.exported = fcntl(allocation.file, F_DUPFD_CLOEXEC, 0);
}

static void close_export(Allocation &allocation) {
    REQUIRE(label_of(allocation.exported).id == allocation.id, "the driver's descriptor has been closed");
    close(std::exchange(allocation.exported, -1));
}

static ze_result_t take_back(const Context *context, void *address, Allocation::Origin origin) {
    auto found = allocation_at(address);
    REQUIRE(found && found->address == address, "%p is not the start of a live allocation", address);
    REQUIRE(found->origin == origin, "%p is released by another function", address);
    REQUIRE(found->context.get() == context, "%p belongs to another context", address);
    REQUIRE(found->users == 0, "the device is still using the memory at %p", address);
    allocations.erase(found->address);
    found->is_destroyed = true;
    if (origin == Allocation::PINNED)
        return SUCCESS;
    found->check_end();
    if (found->exports > 0)
        close_export(*found);
    if (found->file >= 0)
        close(found->file);
    if (found->contents != found->address)
        munmap(found->contents - PAGE, whole_pages(found->bytes) + 2 * PAGE);
    release(found->address, whole_pages(found->bytes));
    return SUCCESS;
}

static ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc,
                                    size_t bytes, size_t alignment, ze_device_handle_t device,
                                    void **address) {
    ENTER();
    CHECK_TYPE(desc, DEVICE_MEM_ALLOC_DESC);
    auto made = describe(context, ZE_MEMORY_TYPE_DEVICE, device, bytes);
    auto from =
        chained<ze_external_memory_import_fd_t>(desc->pNext, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD);
    return from ? import_file(made, from->fd, address) : allocate(made, alignment, address);
}

static ze_result_t zeMemAllocShared(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *on_device,
                                    const ze_host_mem_alloc_desc_t *on_host, size_t bytes, size_t alignment,
                                    ze_device_handle_t device, void **address) {
    ENTER();
    CHECK_TYPE(on_device, DEVICE_MEM_ALLOC_DESC);
    CHECK_TYPE(on_host, HOST_MEM_ALLOC_DESC);
    return allocate(describe(context, ZE_MEMORY_TYPE_SHARED, device, bytes), alignment, address);
}

static ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *desc,
                                  size_t bytes, size_t alignment, void **address) {
    ENTER();
    CHECK_TYPE(desc, HOST_MEM_ALLOC_DESC);
    return allocate(describe(context, ZE_MEMORY_TYPE_HOST, nullptr, bytes), alignment, address);
}

static ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER();
    return take_back(get<Context>(context).get(), address, Allocation::ALLOCATED);
}

// Pinned memory is in no context, and so is unknown here, as it is to Intel's driver.
static std::shared_ptr<Allocation> allocation_in(ze_context_handle_t handle, const void *address) {
    auto context = get<Context>(handle);
    auto found = allocation_at(address);
    return found && found->context == context ? found : nullptr;
}

static ze_result_t zeMemGetAllocProperties(ze_context_handle_t context, const void *address,
                                           ze_memory_allocation_properties_t *out,
                                           ze_device_handle_t *device) {
    ENTER();
    CHECK_TYPE(out, MEMORY_ALLOCATION_PROPERTIES);
    auto found = allocation_in(context, address);
    if (device)
        *device = found && found->device ? found->device->handle : nullptr;
    cleared(out);
    if (!found)
        return SUCCESS;
    out->type = found->type;
    out->id = found->id;
    out->pageSize = PAGE;
    if (auto to = chained<ze_external_memory_export_fd_t>(out->pNext,
                                                          ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD)) {
        if (found->file < 0)
            return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
        export_file(*found);
        to->fd = found->exported;
    }
    return SUCCESS;
}

static ze_result_t zeMemGetAddressRange(ze_context_handle_t context, const void *address, void **start,
                                        size_t *bytes) {
    ENTER();
    auto found = allocation_in(context, address);
    if (!found)
        return ZE_RESULT_ERROR_UNKNOWN;
    if (start)
        *start = found->address;
    if (bytes)
        *bytes = found->bytes;
    return SUCCESS;
}

static ze_result_t write_handle(const Allocation &allocation, ze_ipc_mem_handle_t *handle) {
    IpcHandle made{uint64_t(allocation.exported), {}, allocation.id};
    *handle = {};
    memcpy(handle->data, &made, sizeof made);
    return SUCCESS;
}

static ze_result_t zeMemGetIpcHandle(ze_context_handle_t context, const void *address,
                                     ze_ipc_mem_handle_t *handle) {
    ENTER();
    if (!settings().ipc)
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    auto found = allocation_in(context, address);
    REQUIRE(found && found->address == address, "%p is not the start of a live allocation", address);
    export_file(*found);
    return write_handle(*found, handle);
}

static Allocation *exported_as(ze_context_handle_t context, uint64_t file) {
    get<Context>(context);
    for (auto &[address, allocation] : allocations)
        if (allocation->exports > 0 && uint64_t(allocation->exported) == file)
            return allocation.get();
    return nullptr;
}

static Allocation &exported_by(ze_context_handle_t context, const ze_ipc_mem_handle_t &handle) {
    IpcHandle parsed = IpcHandle::of(handle);
    Allocation *found = exported_as(context, parsed.file);
    REQUIRE(found && found->id == parsed.id, "this is not a live IPC handle of this process");
    return *found;
}

static ze_result_t zeMemPutIpcHandle(ze_context_handle_t context, ze_ipc_mem_handle_t handle) {
    ENTER();
    if (Allocation &allocation = exported_by(context, handle); --allocation.exports == 0)
        close_export(allocation);
    return SUCCESS;
}

static ze_result_t zeMemGetIpcHandleFromFileDescriptorExp(ze_context_handle_t context, uint64_t file,
                                                          ze_ipc_mem_handle_t *handle) {
    ENTER();
    Allocation *found = exported_as(context, file);
    return found ? write_handle(*found, handle) : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

static ze_result_t zeMemGetFileDescriptorFromIpcHandleExp(ze_context_handle_t context,
                                                          ze_ipc_mem_handle_t handle, uint64_t *file) {
    ENTER();
    *file = exported_by(context, handle).exported;
    return SUCCESS;
}

static ze_result_t zeMemOpenIpcHandle(ze_context_handle_t context, ze_device_handle_t device,
                                      ze_ipc_mem_handle_t handle, ze_ipc_memory_flags_t, void **address) {
    ENTER();
    IpcHandle parsed = IpcHandle::of(handle);
    REQUIRE(!settings().ipc || label_of(parsed.file).id == parsed.id,
            "the descriptor in the handle is that of other memory");
    auto made = describe(context, ZE_MEMORY_TYPE_DEVICE, device, 0);
    made->origin = Allocation::OPENED;
    return import_file(made, parsed.file, address);
}

static ze_result_t zeMemCloseIpcHandle(ze_context_handle_t context, const void *address) {
    ENTER();
    return take_back(get<Context>(context).get(), const_cast<void *>(address), Allocation::OPENED);
}

static ze_result_t zexDriverImportExternalPointer(ze_driver_handle_t, void *address, size_t bytes) {
    ENTER();
    auto made = std::make_shared<Allocation>();
    made->origin = Allocation::PINNED;
    made->address = made->contents = static_cast<char *>(address);
    made->bytes = bytes;
    auto next = allocations.lower_bound(made->address);
    REQUIRE(!allocation_at(address) && (next == allocations.end() || next->first >= made->address + bytes),
            "%p overlaps memory that the driver already has", address);
    allocations[made->address] = made;
    return SUCCESS;
}

static ze_result_t zexDriverReleaseImportedPointer(ze_driver_handle_t, void *address) {
    ENTER();
    return take_back(nullptr, address, Allocation::PINNED);
}

void *pinning_function(const std::string &name) {
    if (name == "zexDriverImportExternalPointer")
        return reinterpret_cast<void *>(zexDriverImportExternalPointer);
    if (name == "zexDriverReleaseImportedPointer")
        return reinterpret_cast<void *>(zexDriverReleaseImportedPointer);
    return nullptr;
}

TABLE(Mem, ze_mem_dditable_t) {
    table.pfnAllocShared = zeMemAllocShared;
    table.pfnAllocDevice = zeMemAllocDevice;
    table.pfnAllocHost = zeMemAllocHost;
    table.pfnFree = zeMemFree;
    table.pfnGetAllocProperties = zeMemGetAllocProperties;
    table.pfnGetAddressRange = zeMemGetAddressRange;
    table.pfnGetIpcHandle = zeMemGetIpcHandle;
    table.pfnOpenIpcHandle = zeMemOpenIpcHandle;
    table.pfnCloseIpcHandle = zeMemCloseIpcHandle;
    if (version >= api(6))
        set_after(table.pfnFreeExt, 1, zeMemPutIpcHandle);
}

TABLE(MemExp, void *) {
    if (version >= api(6)) {
        set_after(table, 0, zeMemGetIpcHandleFromFileDescriptorExp);
        set_after(table, 1, zeMemGetFileDescriptorFromIpcHandleExp);
    }
}

} // namespace driver
