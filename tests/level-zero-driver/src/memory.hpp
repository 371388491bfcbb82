// Allocations. The address of device memory is mapped to nothing, and only the engines know where its bytes
// are.
#pragma once

#include "driver.hpp"

namespace driver {

struct Allocation : Object {
    enum Origin { ALLOCATED, OPENED, PINNED } origin = ALLOCATED;
    ze_memory_type_t type = ZE_MEMORY_TYPE_UNKNOWN;
    std::shared_ptr<Device> device;
    uint64_t id = 0;
    char *address = nullptr, *contents = nullptr;
    size_t bytes = 0;
    // Of device memory: the file that holds it, and the descriptor in its IPC handles.
    int file = -1, exported = -1;
    unsigned exports = 0;

    // Reports a write that went past the end.
    void check_end() const;
};

// Where an engine finds the bytes at an address.
struct Resolved {
    // Null for the application's ordinary memory.
    std::shared_ptr<Allocation> allocation;
    char *contents;

    bool is_on_host() const { return !allocation || allocation->type != ZE_MEMORY_TYPE_DEVICE; }
};

// It is a breach if the range leaves its allocation, was freed, or is out of the device's reach.
Resolved resolve(const Context &context, const Device &device, const void *address, size_t bytes);
std::shared_ptr<Allocation> allocation_at(const void *address);
bool can_reach(const Device &device, unsigned owner);
void *pinning_function(const std::string &name);

} // namespace driver
