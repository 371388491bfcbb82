// Counter-based events, and lists that an immediate list replays: what SYCL's v2 adapter is built on.
#include "cases.hpp"

namespace {

ze_event_handle_t counter_based_event(Gpu &gpu) {
    constexpr uint32_t IMMEDIATE = 1;
    struct {
        ze_base_desc_t base{ze_structure_type_t(0x20014)};
        uint32_t flags = IMMEDIATE;
    } desc;
    gpu.pool_extension = &desc;
    auto made = gpu.event();
    gpu.pool_extension = nullptr;
    return made;
}

CASE(a_counter_based_event_starts_complete, DEFAULTS, WORKS) {
    gpu.finish(gpu.blocked_list(counter_based_event(gpu)));
}

CASE(the_host_cannot_set_a_counter_based_event, DEFAULTS, WORKS) {
    auto event = counter_based_event(gpu);
    CHECK(zeEventHostSignal(event) == ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
    CHECK(zeEventHostReset(event) == ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
    CHECK(zeCommandListAppendEventReset(gpu.list(IN_ORDER), event) == ZE_RESULT_ERROR_INVALID_ARGUMENT);
}

CASE(a_counter_based_event_needs_its_kind_of_list, DEFAULTS, WORKS) {
    auto event = counter_based_event(gpu);
    for (auto list : {gpu.list(), gpu.regular_list(LIST_IN_ORDER)})
        CHECK(zeCommandListAppendSignalEvent(list, event) == ZE_RESULT_ERROR_INVALID_ARGUMENT);
}

CASE(a_wait_keeps_the_count_that_it_was_appended_with, "ZE_TEST_DRIVER_ENGINES=3", WORKS) {
    auto event = counter_based_event(gpu), gate = gpu.event(), never = gpu.event();
    auto signal_after = [&](ze_event_handle_t cause) {
        OK(zeCommandListAppendBarrier(gpu.list(IN_ORDER), event, 1, &cause));
        gpu.engine++;
    };
    signal_after(gate);
    auto waiting = gpu.blocked_list(event);
    gpu.engine++;
    signal_after(never);
    CHECK(gpu.is_stuck(waiting));
    OK(zeEventHostSignal(gate));
    gpu.finish(waiting);
    CHECK(zeEventQueryStatus(event) == ZE_RESULT_NOT_READY);
    OK(zeEventDestroy(event));
}

void replay(ze_command_list_handle_t list, ze_command_list_handle_t graph, ze_event_handle_t done) {
    later("zeCommandListImmediateAppendCommandListsExp", list, 1u, &graph, done, 0u, nullptr);
}

CASE(replays_keep_their_arguments_and_mix_with_launches, DEFAULTS, WORKS) {
    if (!is_loader_recent())
        return;
    int *values = gpu.memory(ZE_MEMORY_TYPE_HOST);
    values[0] = 0, values[1] = 1;
    auto list = gpu.list(IN_ORDER), graph = gpu.regular_list(LIST_IN_ORDER);
    auto done = counter_based_event(gpu);
    auto kernel = gpu.add(graph, values, values + 1);
    OK(zeCommandListClose(graph));
    gpu.set(kernel, 2, 1000);
    for (int round = 1; round <= 3; round++) {
        gpu.launch(list, kernel);
        replay(list, graph, done);
        OK(zeEventHostSynchronize(done, UINT64_MAX));
        CHECK(values[0] == round * 1102);
    }
}

CASE(replaying_a_busy_list, DEFAULTS, "still using a command list") {
    ze_command_queue_desc_t desc{ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC};
    ze_command_queue_handle_t queue;
    auto list = gpu.blocked_list(), graph = gpu.regular_list();
    gpu.copy(graph, &result, &seven);
    OK(zeCommandListClose(graph));
    OK(zeCommandQueueCreate(gpu.context, gpu.device, &desc, &queue));
    OK(zeCommandQueueExecuteCommandLists(queue, 1, &graph, nullptr));
    if (is_loader_recent())
        replay(list, graph, nullptr);
    else
        zeCommandQueueExecuteCommandLists(queue, 1, &graph, nullptr);
}

} // namespace
