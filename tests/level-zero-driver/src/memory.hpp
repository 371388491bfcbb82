// Allocations. The address of device memory is mapped to nothing, and only the engines know where its bytes
// are.
#pragma once

#include "driver.hpp"

namespace driver {

constexpr size_t PAGE = 4096;

inline size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

struct Allocation : Object {
    Allocation();

    // Each is released by another function.
    enum Origin { ALLOCATED, OPENED, PINNED } origin = ALLOCATED;
    ze_memory_type_t type = ZE_MEMORY_TYPE_UNKNOWN;
    std::shared_ptr<Device> device;
    // The pages are the application's.
    bool is_adopted = false;
    // No other card has a mapping of it.
    std::optional<unsigned> only_card;
    // As in the page table.
    uint64_t residency = 0;
    uint64_t id, earlier_commands;
    char *address = nullptr, *contents = nullptr;
    size_t bytes = 0;
    // Of memory that can be exported: the file that holds it, and the descriptor in its IPC handles.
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
// Pinned memory is in no context, and so is unknown here, as it is to Intel's driver.
std::shared_ptr<Allocation> allocation_in(ze_context_handle_t context, const void *address);
Allocation *find_allocation(const std::function<bool(const Allocation &)> &matches);
bool can_reach(const Device &device, unsigned card);

std::shared_ptr<Allocation> describe(ze_context_handle_t context, ze_memory_type_t type,
                                     ze_device_handle_t device, size_t bytes);
// Gives addresses to an allocation, maps `file` or new pages for it, and records it.
void *place(const std::shared_ptr<Allocation> &made, int file);
void record(const std::shared_ptr<Allocation> &made);
// Lets the kernels of a card find it through the page table.
void make_resident(Allocation &allocation, unsigned card);
ze_result_t take_back(const Context *context, void *address, Allocation::Origin origin);

} // namespace driver
