#include "host_memory.hpp"

#include <sys/mman.h>

namespace driver {

ze_result_t adopt(const std::shared_ptr<Allocation> &made, void *address) {
    REQUIRE(address && made->bytes > 0 && (uintptr_t(address) | made->bytes) % PAGE == 0,
            "%zu bytes at %p are not whole pages", made->bytes, address);
    made->is_adopted = true;
    made->address = made->contents = static_cast<char *>(address);
    check_still_mapped(*made);
    record(made);
    return SUCCESS;
}

void check_still_mapped(const Allocation &allocation) {
    size_t offset = uintptr_t(allocation.address) % PAGE;
    REQUIRE(msync(allocation.address - offset, offset + allocation.bytes, MS_ASYNC) == 0,
            "the application's memory at %p is not mapped", allocation.address);
}

static ze_result_t zexDriverImportExternalPointer(ze_driver_handle_t, void *address, size_t bytes) {
    ENTER();
    auto made = std::make_shared<Allocation>();
    made->origin = Allocation::PINNED;
    made->is_adopted = true;
    made->address = made->contents = static_cast<char *>(address);
    made->bytes = bytes;
    record(made);
    return SUCCESS;
}

static ze_result_t zexDriverReleaseImportedPointer(ze_driver_handle_t, void *address) {
    ENTER();
    return take_back(nullptr, address, Allocation::PINNED);
}

void *pinning_function(const std::string &name) {
    if (!settings().pinning)
        return nullptr;
    if (name == "zexDriverImportExternalPointer")
        return reinterpret_cast<void *>(zexDriverImportExternalPointer);
    if (name == "zexDriverReleaseImportedPointer")
        return reinterpret_cast<void *>(zexDriverReleaseImportedPointer);
    return nullptr;
}

} // namespace driver
