#include "ipc.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace driver {

// The last page of the file that holds an allocation. Like a dma-buf, the file starts with the memory.
struct Label {
    static constexpr uint64_t MAGIC = 0x7a65'7465'7374'6d65;
    uint64_t magic, id, bytes, type, card, parts;
};

// It starts with a descriptor, as Intel's does, which the application must send to the other process.
struct IpcHandle {
    uint64_t file, unused[2], id, part;

    static IpcHandle of(const ze_ipc_mem_handle_t &handle) {
        IpcHandle parsed;
        memcpy(&parsed, handle.data, sizeof parsed);
        return parsed;
    }
};

static bool is_ipc_locked = false;

IpcLock::IpcLock(Call &call) {
    changed.wait(call.lock, [] { return !is_ipc_locked; });
    is_ipc_locked = true;
}

IpcLock::~IpcLock() {
    is_ipc_locked = false;
    changed.notify_all();
}

// A device that spans tiles spreads memory over them if each gets this much. Each part has its own handle.
constexpr size_t TILE_GRANULE = 64 << 10;

static uint32_t parts_of(const Allocation &allocation) {
    size_t tiles = allocation.type == ZE_MEMORY_TYPE_DEVICE ? allocation.device->tiles.size() : 0;
    return tiles > 0 && allocation.bytes >= tiles * TILE_GRANULE ? tiles : 1;
}

void create_file(Allocation &allocation) {
    Label label{Label::MAGIC,
                allocation.id,
                allocation.bytes,
                allocation.type,
                allocation.device ? allocation.device->card : 0,
                parts_of(allocation)};
    allocation.file = memfd_create("ze-test-driver", MFD_CLOEXEC);
    REQUIRE(ftruncate(allocation.file, PAGE + whole_pages(allocation.bytes)) == 0 &&
                pwrite(allocation.file, &label, sizeof label, whole_pages(allocation.bytes)) == sizeof label,
            "no file for the memory: %m");
}

static Label label_of(int file) {
    Label label{};
    off_t last_page = lseek(file, 0, SEEK_END) - PAGE;
    REQUIRE(pread(file, &label, sizeof label, last_page) == sizeof label && label.magic == Label::MAGIC,
            "descriptor %d of this process is not exported memory", file);
    return label;
}

static ze_result_t import_parts(const std::shared_ptr<Allocation> &made, int file, uint32_t parts,
                                void **address) {
    Label label = label_of(file);
    REQUIRE(made->type == label.type, "the descriptor is that of another type of memory");
    if (made->type == ZE_MEMORY_TYPE_DEVICE && !can_reach(*made->device, label.card))
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    made->bytes = parts == label.parts ? label.bytes : label.bytes / label.parts / PAGE * PAGE * parts;
    *address = place(made, file);
    if (const char *path = settings().import_log) {
        int log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
        const char *whose = label.id >> 32 == uint64_t(getpid()) ? "this" : "another";
        REQUIRE(dprintf(log, "from %s process\n", whose) > 0, "cannot write to %s: %m", path);
        close(log);
    }
    return SUCCESS;
}

ze_result_t import_file(const std::shared_ptr<Allocation> &made, int file, void **address) {
    return settings().ipc ? import_parts(made, file, 1, address) : ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
}

int export_file(Allocation &allocation) {
    REQUIRE(allocation.file >= 0, "%p is not device or host memory that this driver has allocated",
            allocation.address);
    if (allocation.exports++ == 0)
        allocation.exported = fcntl(allocation.file, F_DUPFD_CLOEXEC, 0);
    return allocation.exported;
}

static void close_export(Allocation &allocation) {
    REQUIRE(label_of(allocation.exported).id == allocation.id, "the driver's descriptor has been closed");
    close(std::exchange(allocation.exported, -1));
}

void close_files(Allocation &allocation) {
    if (allocation.exports > 0)
        close_export(allocation);
    if (allocation.file >= 0)
        close(allocation.file);
}

static ze_result_t write_handle(const Allocation &allocation, uint32_t part, ze_ipc_mem_handle_t *handle) {
    IpcHandle made{uint64_t(allocation.exported), {}, allocation.id, part};
    *handle = {};
    memcpy(handle->data, &made, sizeof made);
    return SUCCESS;
}

static ze_result_t get_handles(Call &call, ze_context_handle_t context, const void *address, uint32_t *count,
                               ze_ipc_mem_handle_t *handles) {
    if (!settings().ipc)
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    IpcLock lock(call);
    auto found = allocation_in(context, address);
    REQUIRE(found && found->address == address, "%p is not the start of a live allocation", address);
    for (uint32_t part = listed(count, handles, parts_of(*found)); part-- > 0;) {
        export_file(*found);
        write_handle(*found, part, &handles[part]);
    }
    return SUCCESS;
}

static ze_result_t zexMemGetIpcHandles(ze_context_handle_t context, const void *address, uint32_t *count,
                                       ze_ipc_mem_handle_t *handles) {
    ENTER();
    return get_handles(call, context, address, count, handles);
}

static ze_result_t zeMemGetIpcHandle(ze_context_handle_t context, const void *address,
                                     ze_ipc_mem_handle_t *handle) {
    ENTER();
    uint32_t count = 1;
    return get_handles(call, context, address, &count, handle);
}

static Allocation *exported_as(ze_context_handle_t context, uint64_t file) {
    get<Context>(context);
    return find_allocation(
        [&](const Allocation &each) { return each.exports > 0 && uint64_t(each.exported) == file; });
}

static Allocation &exported_by(ze_context_handle_t context, const ze_ipc_mem_handle_t &handle) {
    IpcHandle parsed = IpcHandle::of(handle);
    Allocation *found = exported_as(context, parsed.file);
    REQUIRE(found && found->id == parsed.id, "this is not a live IPC handle of this process");
    return *found;
}

static ze_result_t zeMemPutIpcHandle(ze_context_handle_t context, ze_ipc_mem_handle_t handle) {
    ENTER();
    IpcLock lock(call);
    if (Allocation &allocation = exported_by(context, handle); --allocation.exports == 0)
        close_export(allocation);
    return SUCCESS;
}

static ze_result_t zeMemGetIpcHandleFromFileDescriptorExp(ze_context_handle_t context, uint64_t file,
                                                          ze_ipc_mem_handle_t *handle) {
    ENTER();
    IpcLock lock(call);
    Allocation *found = exported_as(context, file);
    return found ? write_handle(*found, 0, handle) : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

static ze_result_t zeMemGetFileDescriptorFromIpcHandleExp(ze_context_handle_t context,
                                                          ze_ipc_mem_handle_t handle, uint64_t *file) {
    ENTER();
    IpcLock lock(call);
    *file = exported_by(context, handle).exported;
    return SUCCESS;
}

static ze_result_t open_handles(Call &call, ze_context_handle_t context, ze_device_handle_t device,
                                uint32_t count, const ze_ipc_mem_handle_t *handles, void **address) {
    if (!settings().ipc)
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    IpcLock lock(call);
    REQUIRE(count > 0, "there are no handles");
    int file = IpcHandle::of(handles[0]).file;
    Label label = label_of(file);
    for (uint32_t part = 0; part < count; part++) {
        IpcHandle parsed = IpcHandle::of(handles[part]);
        REQUIRE(parsed.id == label.id && label_of(parsed.file).id == label.id,
                "the descriptor in the handle is that of other memory");
        REQUIRE(parsed.part == part, "the handles are out of order");
    }
    auto made = describe(context, ze_memory_type_t(label.type), device, 0);
    made->origin = Allocation::OPENED;
    return import_parts(made, file, count, address);
}

static ze_result_t zexMemOpenIpcHandles(ze_context_handle_t context, ze_device_handle_t device,
                                        uint32_t count, ze_ipc_mem_handle_t *handles, ze_ipc_memory_flags_t,
                                        void **address) {
    ENTER();
    return open_handles(call, context, device, count, handles, address);
}

static ze_result_t zeMemOpenIpcHandle(ze_context_handle_t context, ze_device_handle_t device,
                                      ze_ipc_mem_handle_t handle, ze_ipc_memory_flags_t, void **address) {
    ENTER();
    return open_handles(call, context, device, 1, &handle, address);
}

static ze_result_t zeMemCloseIpcHandle(ze_context_handle_t context, const void *address) {
    ENTER();
    IpcLock lock(call);
    return take_back(get<Context>(context).get(), const_cast<void *>(address), Allocation::OPENED);
}

void *ipc_function(const std::string &name) {
    if (name == "zexMemGetIpcHandles")
        return reinterpret_cast<void *>(zexMemGetIpcHandles);
    if (name == "zexMemOpenIpcHandles")
        return reinterpret_cast<void *>(zexMemOpenIpcHandles);
    return nullptr;
}

void add_ipc_entries(ze_api_version_t version, ze_mem_dditable_t &table) {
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
