// A case shows that the driver works, or that one of its traps springs.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "gpu.hpp"

constexpr const char *WORKS = "exit 0", *FAULTS = "signal 11", *DEFAULTS = "";

constexpr const char *COMPOSITE = "ZE_TEST_DRIVER_TILES=2 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE";

struct Case {
    const char *name, *settings;
    // One of the above, or part of the message with which it aborts.
    const char *outcome;
    void (*body)(Gpu &);
};
inline std::vector<Case> cases;

#define CASE(name, settings, outcome)                                                                        \
    void name(Gpu &gpu);                                                                                     \
    const bool name##_is_listed = (cases.push_back({#name, settings, outcome, name}), true);                 \
    void name([[maybe_unused]] Gpu &gpu)

inline int seven = 7, result;

// Each case has a second process, which exports memory when it is asked to on this socket.
inline int exporter_socket;
void be_exporter(int socket);

inline bool is_loader_recent() { return dlsym(RTLD_DEFAULT, "zeCommandListImmediateAppendCommandListsExp"); }

// Calls an entry that only a recent loader has.
template <class... T> void later(const char *name, T... arguments) {
    OK(reinterpret_cast<ze_result_t (*)(T...)>(dlsym(RTLD_DEFAULT, name))(arguments...));
}

// The counter of the kernel `relay`, in host memory.
using Turn = std::atomic<uint64_t>;

inline Turn *new_turn(Gpu &gpu) { return new (gpu.memory(ZE_MEMORY_TYPE_HOST)) Turn(0); }

inline void await(const Turn &turn, uint64_t value) {
    while (turn != value)
        usleep(100);
}

// Returns a list whose kernel is spinning, and will be until `turn` is 2.
inline ze_command_list_handle_t spinning_list(Gpu &gpu, Turn *turn) {
    auto list = gpu.list(IN_ORDER);
    gpu.relay(list, turn, 0, 2, 2);
    await(*turn, 1);
    return list;
}
