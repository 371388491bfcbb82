// Lets kernels follow addresses that they find in memory, though the application's addresses are not those of
// the bytes. Each load of a pointer, and each conversion of an integer to one, looks the page up. An access
// then faults if that is not resident.
#pragma once

#include "memory.hpp"
#include "spirv.hpp"

namespace driver {

// A page has one bit for each card that it is resident on, which depends on the type of its memory.
uint64_t residency(unsigned card, ze_kernel_indirect_access_flags_t types);
// Enters an allocation's pages with `bits`, or with none removes them.
void enter_pages(const Allocation &allocation, uint64_t bits);
const uint64_t *page_table();

// The kernel that `add_page_lookups` adds. It takes the page table, and the bits that other kernels may use.
constexpr auto SET_PAGE_TABLE = "ze_test_set_page_table";
// Returns false, and changes nothing, if the module does neither.
bool add_page_lookups(std::vector<uint32_t> &words);

} // namespace driver
