// What runs at the same time and what does not: rings, priorities, tiles and a blocking free.
#include <algorithm>
#include <future>

#include "cases.hpp"

namespace {

// Whether a wait in one list stops a later list, which `change` makes different.
template <class Change> bool is_stopped_by_a_wait(Gpu &gpu, Change change) {
    auto gate = gpu.event();
    gpu.blocked_list(gate);
    change();
    auto list = gpu.list();
    bool is_stuck = gpu.is_stuck(list);
    OK(zeEventHostSignal(gate));
    gpu.finish(list);
    return is_stuck;
}

// This hangs if a wait in one list stops a later list, which `change` makes different.
template <class Change> void passes_a_wait(Gpu &gpu, Change change) {
    gpu.blocked_list();
    change();
    gpu.finish(gpu.list());
}

constexpr auto LOW = ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW, HIGH = ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH,
               NORMAL = ZE_COMMAND_QUEUE_PRIORITY_NORMAL;

CASE(a_wait_stops_the_whole_ring, DEFAULTS, WORKS) { CHECK(is_stopped_by_a_wait(gpu, [] {})); }
CASE(a_wait_stops_high_priority, DEFAULTS, WORKS) {
    CHECK(is_stopped_by_a_wait(gpu, [&] { gpu.priority = HIGH; }));
}
CASE(a_wait_starves_low_priority, DEFAULTS, WORKS) {
    CHECK(is_stopped_by_a_wait(gpu, [&] { gpu.priority = LOW; }));
}
CASE(low_priority_has_its_own_ring, DEFAULTS, WORKS) {
    gpu.priority = LOW;
    passes_a_wait(gpu, [&] { gpu.priority = NORMAL; });
}
CASE(each_engine_has_its_own_ring, "ZE_TEST_DRIVER_ENGINES=2", WORKS) {
    passes_a_wait(gpu, [&] { gpu.engine = 1; });
}
CASE(each_list_can_have_its_own_ring, "ZE_TEST_DRIVER_WITHOUT=shared-rings", WORKS) {
    passes_a_wait(gpu, [] {});
}

CASE(a_spinning_kernel_stops_its_ring_alone, DEFAULTS, WORKS) {
    Turn *turn = new_turn(gpu);
    spinning_list(gpu, turn);
    auto list = gpu.list();
    CHECK(gpu.is_stuck(list));
    int *memory = gpu.memory();
    gpu.copy_now(memory, &seven);
    OK(zeMemFree(gpu.context, memory));
    *turn = 2;
    gpu.finish(list);
    CHECK(*turn == 3);
}

CASE(kernels_of_two_devices_and_two_engines_run_at_once, "ZE_TEST_DRIVER_DEVICES=2 ZE_TEST_DRIVER_ENGINES=2",
     WORKS) {
    Turn *turn = new_turn(gpu);
    for (uint32_t rank = 0; rank < 4; rank++) {
        gpu.device = gpu.devices[rank / 2];
        gpu.engine = rank % 2;
        gpu.relay(gpu.list(IN_ORDER), turn, rank, 4, 400);
    }
    await(*turn, 1600);
}

CASE(many_groups_run_beside_spinning_kernels, "ZE_TEST_DRIVER_ENGINES=5", WORKS) {
    for (gpu.engine = 0; gpu.engine < 4; gpu.engine++)
        spinning_list(gpu, new_turn(gpu));
    int *values = gpu.memory(ZE_MEMORY_TYPE_HOST, 4096 * sizeof(int));
    std::fill_n(values, 4096, 1);
    auto list = gpu.list();
    gpu.add(list, values, values, 4096);
    gpu.finish(list);
    CHECK(std::count(values, values + 4096, 102) == 4096);
}

CASE(exiting_while_a_kernel_spins, DEFAULTS, WORKS) {
    static Turn *turn = new_turn(gpu);
    // This runs after the OpenCL runtime's handlers. A second kernel starts then, and still spins at the end.
    atexit([] { *turn = 2, await(*turn, 4); });
    gpu.relay(spinning_list(gpu, turn), turn, 1, 2, 2);
}

CASE(losing_a_device_while_a_kernel_spins, "ZE_TEST_DRIVER_LOSE_AFTER=1", WORKS) {
    Turn *turn = new_turn(gpu);
    auto done = gpu.end_of(spinning_list(gpu, turn));
    gpu.copy(gpu.list(0, COPY), &result, &seven);
    CHECK(zeEventHostSynchronize(done, UINT64_MAX) == ZE_RESULT_ERROR_DEVICE_LOST);
    OK(zeMemFree(gpu.context, turn));
    usleep(20'000);
}

template <class T> bool is_blocked(const std::future<T> &call) {
    return call.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;
}

CASE(a_blocking_free_waits_for_the_engines_and_holds_the_ipc_lock, DEFAULTS, WORKS) {
    int *unused = gpu.memory(), *exported = gpu.memory();
    Turn *turn = new_turn(gpu);
    spinning_list(gpu, turn);
    auto freeing = std::async(std::launch::async, [&] { return gpu.free_blocking(unused); });
    CHECK(is_blocked(freeing));
    ze_ipc_mem_handle_t handle;
    std::future<ze_result_t> exporting;
    // Under load, the free may not have begun yet.
    do
        exporting =
            std::async(std::launch::async, [&] { return zeMemGetIpcHandle(gpu.context, exported, &handle); });
    while (!is_blocked(exporting));
    gpu.memory();
    *turn = 2;
    OK(freeing.get());
    OK(exporting.get());
    CHECK(*turn == 3);
}

CASE(a_blocking_free_ignores_earlier_commands, DEFAULTS, WORKS) {
    gpu.blocked_list();
    OK(gpu.free_blocking(gpu.memory()));
}

CASE(a_blocking_free_ignores_other_cards, "ZE_TEST_DRIVER_DEVICES=2", WORKS) {
    int *memory = gpu.memory();
    gpu.device = gpu.devices[0];
    gpu.blocked_list();
    OK(gpu.free_blocking(memory));
}

std::vector<ze_device_handle_t> tiles_of(ze_device_handle_t device) {
    uint32_t count = 0;
    OK(zeDeviceGetSubDevices(device, &count, nullptr));
    std::vector<ze_device_handle_t> tiles(count);
    OK(zeDeviceGetSubDevices(device, &count, tiles.data()));
    return tiles;
}

CASE(tiles_are_devices_that_reach_each_other, "ZE_TEST_DRIVER_TILES=2 ZE_TEST_DRIVER_WITHOUT=peer-access",
     WORKS) {
    ze_bool_t can = false;
    OK(zeDeviceCanAccessPeer(gpu.devices[0], gpu.devices[1], &can));
    CHECK(can && gpu.device != gpu.devices[0] && tiles_of(gpu.device).empty());
    passes_a_wait(gpu, [&] { gpu.device = gpu.devices[0]; });
}

CASE(a_composite_device_has_tiles, COMPOSITE, WORKS) {
    auto tiles = tiles_of(gpu.device);
    ze_device_properties_t properties{ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
    CHECK(gpu.device == gpu.devices[0] && tiles.size() == 2);
    OK(zeDeviceGetProperties(tiles[1], &properties));
    CHECK(properties.flags & ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE && properties.subdeviceId == 1);
    if (ze_device_handle_t root; is_loader_recent()) {
        later("zeDeviceGetRootDevice", tiles[1], &root);
        CHECK(root == gpu.device);
    }
}

CASE(a_composite_device_ignores_low_priority, COMPOSITE, WORKS) {
    gpu.priority = LOW;
    CHECK(is_stopped_by_a_wait(gpu, [&] { gpu.priority = NORMAL; }));
}

} // namespace
