// Events and their pools.
#include "events.hpp"

namespace driver {

static ze_result_t zeEventPoolCreate(ze_context_handle_t context, const ze_event_pool_desc_t *desc,
                                     uint32_t count, ze_device_handle_t *members,
                                     ze_event_pool_handle_t *out) {
    ENTER();
    CHECK_TYPE(desc, EVENT_POOL_DESC);
    REQUIRE(desc->count > 0, "the pool is empty");
    std::for_each_n(members, count, get<Device>);
    auto pool = make_in<EventPool>(context);
    pool->is_host_visible = desc->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
    if (auto counter = chained<CounterBasedPool>(desc->pNext, COUNTER_BASED_POOL)) {
        REQUIRE(settings().version >= api(9), "this version has no counter-based events");
        pool->counter_flags = counter->flags ? counter->flags : CounterBasedPool::IMMEDIATE;
    }
    pool->is_taken.resize(desc->count);
    return publish(pool, out);
}

static ze_result_t zeEventPoolDestroy(ze_event_pool_handle_t handle) {
    ENTER_ALONE(handle);
    auto &is_taken = get<EventPool>(handle)->is_taken;
    REQUIRE(std::count(is_taken.begin(), is_taken.end(), true) == 0, "the pool still has events");
    return destroy<EventPool>(handle);
}

static ze_result_t zeEventCreate(ze_event_pool_handle_t handle, const ze_event_desc_t *desc,
                                 ze_event_handle_t *out) {
    ENTER_ALONE(handle);
    CHECK_TYPE(desc, EVENT_DESC);
    auto pool = get<EventPool>(handle);
    REQUIRE(desc->index < pool->is_taken.size(), "index %u is past the end of the pool", desc->index);
    REQUIRE(!pool->is_taken[desc->index], "index %u of the pool has another event", desc->index);
    pool->is_taken[desc->index] = true;
    auto event = std::make_shared<Event>();
    event->context = pool->context;
    event->pool = pool;
    event->index = desc->index;
    event->flag->flushes_to_host = (desc->signal | desc->wait) & ZE_EVENT_SCOPE_FLAG_HOST;
    // So a wait that is appended before the signal does not wait.
    event->flag->is_signalled = event->is_counter_based();
    return publish(event, out);
}

static ze_result_t zeEventDestroy(ze_event_handle_t handle) {
    ENTER_ALONE(handle);
    auto event = get<Event>(handle);
    event->pool->is_taken[event->index] = false;
    return destroy<Event>(handle);
}

static std::shared_ptr<Event> visible_event(ze_event_handle_t handle) {
    auto event = get<Event>(handle);
    REQUIRE(event->pool->is_host_visible, "the event's pool is not visible to the host");
    return event;
}

static ze_result_t zeEventHostSignal(ze_event_handle_t handle) {
    ENTER();
    auto event = visible_event(handle);
    if (event->is_counter_based())
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    event->flag->is_signalled = true;
    event->flag->hides_writes = false;
    changed.notify_all();
    return SUCCESS;
}

static ze_result_t zeEventHostSynchronize(ze_event_handle_t handle, uint64_t timeout) {
    ENTER();
    auto flag = visible_event(handle)->flag;
    ze_result_t result = call.wait(timeout, [&] { return flag->is_signalled; });
    REQUIRE(result != SUCCESS || !flag->hides_writes,
            "the event follows writes to the host's memory, but does not have the host's scope");
    return result;
}

// As with Intel's driver, polling an event never shows that the device is lost.
static ze_result_t zeEventQueryStatus(ze_event_handle_t handle) {
    ze_result_t result = driver::zeEventHostSynchronize(handle, 0);
    return result == ZE_RESULT_ERROR_DEVICE_LOST ? ZE_RESULT_NOT_READY : result;
}

static ze_result_t zeEventHostReset(ze_event_handle_t handle) {
    ENTER();
    auto event = get<Event>(handle);
    if (event->is_counter_based())
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    REQUIRE(event->users == 0, "the reset races with a command that is still using this event");
    event->flag->is_signalled = false;
    return SUCCESS;
}

TABLE(EventPool, ze_event_pool_dditable_t) {
    table.pfnCreate = zeEventPoolCreate;
    table.pfnDestroy = zeEventPoolDestroy;
}

TABLE(Event, ze_event_dditable_t) {
    table.pfnCreate = zeEventCreate;
    table.pfnDestroy = zeEventDestroy;
    table.pfnHostSignal = zeEventHostSignal;
    table.pfnHostSynchronize = zeEventHostSynchronize;
    table.pfnQueryStatus = zeEventQueryStatus;
    table.pfnHostReset = zeEventHostReset;
}

} // namespace driver
