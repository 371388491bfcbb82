#include "memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "engine.hpp"
#include "host_memory.hpp"
#include "ipc.hpp"
#include "page_table.hpp"

namespace driver {

constexpr size_t MAX_ALIGNMENT = 64 << 10;
constexpr char GARBAGE = '\xa5';

static auto &allocations = forever<std::map<const char *, std::shared_ptr<Allocation>>>();
// Freed addresses and their lengths, the latest last. They stay reserved, and are the first to be used again.
static auto &vacancies = forever<std::vector<std::pair<char *, size_t>>>();

static char *map(void *at, size_t bytes, int protection, int file = -1) {
    int flags = (at ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS | MAP_NORESERVE : 0) |
                (protection == PROT_NONE ? MAP_PRIVATE : MAP_SHARED);
    void *address = mmap(at, bytes, protection, flags, file, 0);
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

Allocation::Allocation() : earlier_commands(commands_submitted()) {
    // Unlike those of other processes, so that an IPC handle cannot match the wrong file.
    static uint32_t count = 0;
    id = uint64_t(getpid()) << 32 | ++count;
}

void Allocation::check_end() const {
    static auto &garbage = forever<std::string>().assign(PAGE, GARBAGE);
    REQUIRE(is_adopted || memcmp(contents + bytes, garbage.data(), whole_pages(bytes) - bytes) == 0,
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

Allocation *find_allocation(const std::function<bool(const Allocation &)> &matches) {
    for (auto &[address, allocation] : allocations)
        if (matches(*allocation))
            return allocation.get();
    return nullptr;
}

bool can_reach(const Device &device, unsigned card) { return device.card == card || settings().peer_access; }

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
    REQUIRE(!found->device || can_reach(device, found->device->card),
            "%p is on another device, which this one cannot reach", start);
    REQUIRE(found->only_card.value_or(device.card) == device.card,
            "%p is an external mapping, which only the first device of its context has", start);
    return {found, found->contents + offset};
}

void record(const std::shared_ptr<Allocation> &made) {
    auto next = allocations.lower_bound(made->address);
    REQUIRE(!allocation_at(made->address) &&
                (next == allocations.end() || next->first >= made->address + made->bytes),
            "%p overlaps memory that the driver already has", made->address);
    allocations[made->address] = made;
    for (unsigned card = 0; card < settings().devices && made->origin != Allocation::PINNED; card++)
        if (card == (made->device ? made->device->card : made->only_card.value_or(card)))
            make_resident(*made, card);
}

void make_resident(Allocation &allocation, unsigned card) {
    auto type = allocation.type == ZE_MEMORY_TYPE_DEVICE ? ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
                : allocation.type == ZE_MEMORY_TYPE_HOST ? ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST
                                                         : ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED;
    if (uint64_t bit = residency(card, type); !(allocation.residency & bit))
        enter_pages(allocation, allocation.residency |= bit);
}

void *place(const std::shared_ptr<Allocation> &made, int file) {
    size_t length = whole_pages(made->bytes);
    made->address = reserve(length);
    char *home = map(nullptr, length + 2 * PAGE, PROT_NONE) + PAGE;
    made->contents = map(home, length, PROT_READ | PROT_WRITE, file);
    // A second mapping of the same pages, for the host.
    if (made->type != ZE_MEMORY_TYPE_DEVICE)
        REQUIRE(mremap(home, 0, length, MREMAP_MAYMOVE | MREMAP_FIXED, made->address) != MAP_FAILED,
                "mremap failed: %m");
    record(made);
    return made->address;
}

std::shared_ptr<Allocation> describe(ze_context_handle_t context, ze_memory_type_t type,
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
    if (made->type != ZE_MEMORY_TYPE_SHARED && settings().ipc)
        create_file(*made);
    *address = place(made, made->file);
    memset(made->contents, GARBAGE, whole_pages(made->bytes));
    return SUCCESS;
}

static ze_result_t allocate_or_import(const std::shared_ptr<Allocation> &made, const void *extensions,
                                      size_t alignment, void **address) {
    auto from =
        chained<ze_external_memory_import_fd_t>(extensions, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD);
    if (!from)
        return allocate(made, alignment, address);
    ze_result_t result = import_file(made, from->fd, address);
    // Since March 2026, Intel's driver takes the descriptor here, though not in zeMemOpenIpcHandle.
    if (result == SUCCESS && settings().closing_imports)
        close(from->fd);
    return result;
}

ze_result_t take_back(const Context *context, void *address, Allocation::Origin origin) {
    auto found = allocation_at(address);
    REQUIRE(found && found->address == address, "%p is not the start of a live allocation", address);
    REQUIRE(found->origin == origin, "%p is released by another function", address);
    REQUIRE(found->context.get() == context, "%p belongs to another context", address);
    REQUIRE(found->users == 0, "the device is still using the memory at %p", address);
    allocations.erase(found->address);
    found->is_destroyed = true;
    if (found->residency && !is_lost)
        enter_pages(*found, 0);
    if (found->is_adopted) {
        check_still_mapped(*found);
        return SUCCESS;
    }
    found->check_end();
    close_files(*found);
    // A kernel may still be running on it.
    if (is_lost)
        return SUCCESS;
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
    return allocate_or_import(made, desc->pNext, alignment, address);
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
    auto made = describe(context, ZE_MEMORY_TYPE_HOST, nullptr, bytes);
    if (auto mapping = chained<ExternalMapping>(desc->pNext, EXTERNAL_MAPPING)) {
        if (!settings().external_mapping)
            return ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION;
        made->bytes = mapping->bytes;
        made->only_card = made->context->first_card;
        return adopt(made, *address = mapping->address);
    }
    // A driver that does not know this flag ignores it, and returns other memory.
    if (desc->flags & USE_HOST_POINTER && settings().host_pointers)
        return adopt(made, *address);
    return allocate_or_import(made, desc->pNext, alignment, address);
}

static ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER();
    IpcLock lock(call);
    return take_back(get<Context>(context).get(), address, Allocation::ALLOCATED);
}

// A kernel with indirect access, as all of SYCL's are, uses every allocation that exists when it is launched.
// So this waits for any later command.
static ze_result_t zeMemFreeExt(ze_context_handle_t context, const ze_memory_free_ext_desc_t *desc,
                                void *address) {
    ENTER();
    CHECK_TYPE(desc, MEMORY_FREE_EXT_DESC);
    if (desc->freePolicy == ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_DEFER_FREE)
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    IpcLock lock(call);
    auto found = allocation_at(address);
    if (found && desc->freePolicy == ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE) {
        wait_for_engines(call, found->device.get(), found->earlier_commands);
        call.wait(UINT64_MAX, [&] { return found->users == 0; });
    }
    return take_back(get<Context>(context).get(), address, Allocation::ALLOCATED);
}

std::shared_ptr<Allocation> allocation_in(ze_context_handle_t handle, const void *address) {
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
        IpcLock lock(call);
        to->fd = export_file(*found);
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

TABLE(Mem, ze_mem_dditable_t) {
    table.pfnAllocShared = zeMemAllocShared;
    table.pfnAllocDevice = zeMemAllocDevice;
    table.pfnAllocHost = zeMemAllocHost;
    table.pfnFree = zeMemFree;
    table.pfnGetAllocProperties = zeMemGetAllocProperties;
    table.pfnGetAddressRange = zeMemGetAddressRange;
    table.pfnFreeExt = zeMemFreeExt;
    add_ipc_entries(version, table);
}

} // namespace driver
