// Level Zero's headers, and what later versions add to the 1.4 of Debian's.
#pragma once

#include <level_zero/ze_ddi.h>

#include <cstddef>

namespace driver {

constexpr ze_command_queue_flags_t QUEUE_IN_ORDER = 1 << 1;
constexpr ze_command_list_flags_t LIST_IN_ORDER = 1 << 3;
constexpr ze_host_mem_alloc_flags_t USE_HOST_POINTER = 1 << 30;

constexpr auto DEVICE_IP_VERSION = ze_structure_type_t(0x1000f);
struct DeviceIpVersion : ze_base_properties_t {
    uint32_t version;
};

constexpr auto COUNTER_BASED_POOL = ze_structure_type_t(0x20014);
struct CounterBasedPool : ze_base_desc_t {
    static constexpr uint32_t IMMEDIATE = 1, NON_IMMEDIATE = 2;
    uint32_t flags;
};

constexpr auto EXTERNAL_MAPPING = ze_structure_type_t(0x20037);
struct ExternalMapping : ze_base_desc_t {
    void *address;
    uint64_t bytes;
};

constexpr ze_api_version_t api(int minor) { return ze_api_version_t(ZE_MAKE_VERSION(1, minor)); }

// Tables only ever grow, so a later entry is found by its distance from one that the header has.
template <class Known, class Later> void set_after(Known &known, size_t distance, Later *entry) {
    reinterpret_cast<Later **>(&known)[distance] = entry;
}

} // namespace driver

// Defines what the loader calls to have a table filled. It has room for the entries of `room`, and
// `version` is the driver's as well.
#define TABLE(Name, Table)                                                                                   \
    static void fill_##Name(ze_api_version_t version, ze_api_version_t room, Table &table);                  \
    extern "C" [[gnu::visibility("default")]] ze_result_t zeGet##Name##ProcAddrTable(                        \
        ze_api_version_t version, Table *table) {                                                            \
        fill_##Name(std::min(version, settings().version), version, *table);                                 \
        return ZE_RESULT_SUCCESS;                                                                            \
    }                                                                                                        \
    static void fill_##Name([[maybe_unused]] ze_api_version_t version,                                       \
                            [[maybe_unused]] ze_api_version_t room, Table &table)
