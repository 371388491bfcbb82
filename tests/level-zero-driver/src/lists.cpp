// Command lists, command queues and fences.
#include "kernels.hpp"

namespace driver {

struct Lane : Object {
    std::shared_ptr<Device> device;
    uint32_t group;
    // Null in a list that is not immediate.
    std::shared_ptr<Engine> engine;
    bool is_synchronous = false;

    ze_result_t wait(Call &call, uint64_t timeout) const {
        return call.wait(timeout, [&] { return engine->is_idle(); });
    }

    ze_result_t after_submitting(Call &call) const {
        return is_synchronous || is_lost ? wait(call, UINT64_MAX) : SUCCESS;
    }
};

struct CommandQueue : Lane {
    static constexpr auto NAME = "command queue";
};

struct CommandList : Lane {
    static constexpr auto NAME = "command list";
    bool is_in_order, is_closed = false;
    std::vector<Command> recorded;
};

struct Fence : Flag {
    static constexpr auto NAME = "fence";
    std::shared_ptr<CommandQueue> queue;
};

template <class T>
static std::shared_ptr<T> make_lane(ze_context_handle_t context, ze_device_handle_t device, uint32_t group) {
    REQUIRE(group == COMPUTE || (group == COPY && settings().copy_engine), "there is no queue group %u",
            group);
    auto lane = make_in<T>(context);
    lane->device = get<Device>(device);
    lane->group = group;
    return lane;
}

template <class T>
static std::shared_ptr<T> make_engine(ze_context_handle_t context, ze_device_handle_t device,
                                      const ze_command_queue_desc_t *desc) {
    CHECK_TYPE(desc, COMMAND_QUEUE_DESC);
    REQUIRE(desc->index < settings().engines, "the group has no queue %u", desc->index);
    auto lane = make_lane<T>(context, device, desc->ordinal);
    lane->engine = std::make_shared<Engine>();
    bool is_low = desc->priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW && desc->ordinal == COMPUTE;
    lane->engine->ring = {lane->device->index, desc->ordinal, desc->index, is_low};
    lane->is_synchronous = desc->mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;
    return lane;
}

static bool in_order(bool is_asked_for) {
    REQUIRE(!is_asked_for || settings().version >= api(7), "this version has no in-order lists");
    return is_asked_for;
}

static ze_result_t zeCommandListCreate(ze_context_handle_t context, ze_device_handle_t device,
                                       const ze_command_list_desc_t *desc, ze_command_list_handle_t *out) {
    ENTER();
    CHECK_TYPE(desc, COMMAND_LIST_DESC);
    auto list = make_lane<CommandList>(context, device, desc->commandQueueGroupOrdinal);
    list->is_in_order = in_order(desc->flags & LIST_IN_ORDER);
    return publish(list, out);
}

static ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                                const ze_command_queue_desc_t *desc,
                                                ze_command_list_handle_t *out) {
    ENTER();
    auto list = make_engine<CommandList>(context, device, desc);
    list->is_in_order = in_order(desc->flags & QUEUE_IN_ORDER);
    return publish(list, out);
}

static ze_result_t zeCommandListDestroy(ze_command_list_handle_t handle) {
    ENTER_ALONE(handle);
    get<CommandList>(handle)->recorded.clear();
    return destroy<CommandList>(handle);
}

static ze_result_t zeCommandListClose(ze_command_list_handle_t handle) {
    ENTER_ALONE(handle);
    auto list = get<CommandList>(handle);
    list->is_closed = !list->engine;
    return SUCCESS;
}

static ze_result_t zeCommandListReset(ze_command_list_handle_t handle) {
    ENTER_ALONE(handle);
    auto list = get<CommandList>(handle);
    REQUIRE(list->users == 0, "the device is still using this command list");
    list->recorded.clear();
    list->is_closed = false;
    return SUCCESS;
}

static ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t handle, uint64_t timeout) {
    ENTER();
    auto list = get<CommandList>(handle);
    REQUIRE(list->engine, "the command list is not immediate");
    return list->wait(call, timeout);
}

static ze_result_t zeCommandListIsImmediate(ze_command_list_handle_t handle, ze_bool_t *is_immediate) {
    ENTER();
    *is_immediate = get<CommandList>(handle)->engine != nullptr;
    return SUCCESS;
}

static ze_result_t zeCommandListGetDeviceHandle(ze_command_list_handle_t handle, ze_device_handle_t *device) {
    ENTER();
    *device = get<CommandList>(handle)->device->handle;
    return SUCCESS;
}

static ze_result_t zeCommandListGetContextHandle(ze_command_list_handle_t handle,
                                                 ze_context_handle_t *context) {
    ENTER();
    *context = get<CommandList>(handle)->context->handle;
    return SUCCESS;
}

template <class T, class Handle> static ze_result_t zeGetMode(Handle handle, ze_command_queue_mode_t *mode) {
    ENTER();
    auto lane = get<T>(handle);
    if (!lane->engine)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    *mode = lane->is_synchronous ? ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS : ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS;
    return SUCCESS;
}

static ze_result_t zeCommandQueueGetOrdinal(ze_command_queue_handle_t handle, uint32_t *ordinal) {
    ENTER();
    *ordinal = get<CommandQueue>(handle)->group;
    return SUCCESS;
}

// A command on its way into a list.
struct Draft : Command {
    std::shared_ptr<CommandList> list;

    Draft(ze_command_list_handle_t handle, ze_event_handle_t done, uint32_t count, ze_event_handle_t *events)
        : list(get<CommandList>(handle)) {
        REQUIRE(!list->is_closed, "the command list is closed");
        REQUIRE(events || count == 0, "the events to wait for are null");
        uses = {list, list->context};
        if (done)
            signal = event(done);
        for (uint32_t index = 0; index < count; index++)
            waits.push_back(event(events[index]));
    }

    std::shared_ptr<Event> event(ze_event_handle_t handle) {
        auto found = get<Event>(handle);
        REQUIRE(found->context == list->context, "the event belongs to another context");
        uses.push_back(found);
        return found;
    }

    Resolved memory(const void *address, size_t bytes) {
        Resolved found = resolve(*list->context, *list->device, address, bytes);
        if (found.allocation)
            uses.push_back(found.allocation);
        return found;
    }

    char *destination(void *address, size_t bytes) {
        Resolved found = memory(address, bytes);
        writes_to_host = found.is_on_host();
        return found.contents;
    }

    ze_result_t append(Call &call) {
        follows_all |= list->is_in_order;
        precedes_all |= list->is_in_order;
        if (!list->engine) {
            list->recorded.push_back(*this);
            return SUCCESS;
        }
        submit(list->engine, *this);
        return list->after_submitting(call);
    }
};

static ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t done,
                                              uint32_t count, ze_event_handle_t *events) {
    ENTER_ALONE(list);
    Draft draft(list, done, count, events);
    // With events, it waits for those alone.
    draft.follows_all = count == 0;
    draft.precedes_all = true;
    return draft.append(call);
}

static ze_result_t zeCommandListAppendWaitOnEvents(ze_command_list_handle_t list, uint32_t count,
                                                   ze_event_handle_t *events) {
    ENTER_ALONE(list);
    Draft draft(list, nullptr, count, events);
    draft.precedes_all = true;
    return draft.append(call);
}

static ze_result_t zeCommandListAppendSignalEvent(ze_command_list_handle_t list, ze_event_handle_t event) {
    ENTER_ALONE(list);
    REQUIRE(event, "the event is null");
    return Draft(list, event, 0, nullptr).append(call);
}

static ze_result_t zeCommandListAppendEventReset(ze_command_list_handle_t list, ze_event_handle_t event) {
    ENTER_ALONE(list);
    Draft draft(list, nullptr, 0, nullptr);
    draft.reset = draft.event(event);
    return draft.append(call);
}

static ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *destination,
                                                 const void *source, size_t bytes, ze_event_handle_t done,
                                                 uint32_t count, ze_event_handle_t *events) {
    ENTER_ALONE(list);
    Draft draft(list, done, count, events);
    char *to = draft.destination(destination, bytes), *from = draft.memory(source, bytes).contents;
    REQUIRE(to + bytes <= from || from + bytes <= to, "the source and the destination overlap");
    draft.work = [=] { memcpy(to, from, bytes); };
    return draft.append(call);
}

static ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *destination,
                                                 const void *pattern, size_t width, size_t bytes,
                                                 ze_event_handle_t done, uint32_t count,
                                                 ze_event_handle_t *events) {
    ENTER_ALONE(list);
    REQUIRE(width > 0 && MAX_PATTERN % width == 0, "a pattern cannot have %zu bytes", width);
    REQUIRE((uintptr_t(destination) | bytes) % width == 0, "the range is not aligned to the pattern");
    Draft draft(list, done, count, events);
    char *to = draft.destination(destination, bytes);
    draft.work = [=, copy = std::string(static_cast<const char *>(pattern), width)] {
        for (size_t offset = 0; offset < bytes; offset += width)
            copy.copy(to + offset, width);
    };
    return draft.append(call);
}

static ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                                   const ze_group_count_t *groups, ze_event_handle_t done,
                                                   uint32_t count, ze_event_handle_t *events) {
    ENTER_ALONE(list);
    Draft draft(list, done, count, events);
    REQUIRE(draft.list->group == COMPUTE, "a copy engine cannot run a kernel");
    prepare_launch(draft, kernel, *groups, *draft.list->context, *draft.list->device);
    return draft.append(call);
}

static ze_result_t zeCommandQueueCreate(ze_context_handle_t context, ze_device_handle_t device,
                                        const ze_command_queue_desc_t *desc, ze_command_queue_handle_t *out) {
    ENTER();
    auto queue = make_engine<CommandQueue>(context, device, desc);
    REQUIRE(!(desc->flags & QUEUE_IN_ORDER), "only an immediate list can be in order");
    return publish(queue, out);
}

static ze_result_t zeCommandQueueDestroy(ze_command_queue_handle_t queue) {
    ENTER_ALONE(queue);
    return destroy<CommandQueue>(queue);
}

static ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t handle, uint32_t count,
                                                     ze_command_list_handle_t *lists,
                                                     ze_fence_handle_t fence) {
    ENTER();
    auto queue = get<CommandQueue>(handle);
    REQUIRE(count > 0, "there are no lists");
    for (uint32_t index = 0; index < count; index++) {
        auto list = get<CommandList>(lists[index]);
        REQUIRE(list->is_closed, "a command list is immediate, or is not closed");
        REQUIRE(list->context == queue->context && list->device == queue->device &&
                    list->group == queue->group,
                "a command list is for another context, device or queue group");
        REQUIRE(list->users == 0, "the device is still using a command list");
        for (Command command : list->recorded) {
            command.uses.push_back(queue);
            submit(queue->engine, std::move(command));
        }
    }
    if (fence) {
        auto flag = get<Fence>(fence);
        REQUIRE(flag->queue == queue, "the fence belongs to another queue");
        Command last;
        last.follows_all = true;
        last.signal = flag;
        last.uses = {flag, queue};
        submit(queue->engine, last);
    }
    return queue->after_submitting(call);
}

static ze_result_t zeCommandQueueSynchronize(ze_command_queue_handle_t queue, uint64_t timeout) {
    ENTER();
    return get<CommandQueue>(queue)->wait(call, timeout);
}

static ze_result_t zeFenceCreate(ze_command_queue_handle_t queue, const ze_fence_desc_t *desc,
                                 ze_fence_handle_t *out) {
    ENTER();
    CHECK_TYPE(desc, FENCE_DESC);
    auto fence = std::make_shared<Fence>();
    fence->queue = get<CommandQueue>(queue);
    fence->is_signalled = desc->flags & ZE_FENCE_FLAG_SIGNALED;
    return publish(fence, out);
}

static ze_result_t zeFenceDestroy(ze_fence_handle_t fence) {
    ENTER_ALONE(fence);
    return destroy<Fence>(fence);
}

static ze_result_t zeFenceHostSynchronize(ze_fence_handle_t handle, uint64_t timeout) {
    ENTER();
    return call.wait(timeout, [fence = get<Fence>(handle)] { return fence->is_signalled; });
}

static ze_result_t zeFenceQueryStatus(ze_fence_handle_t fence) {
    return driver::zeFenceHostSynchronize(fence, 0);
}

static ze_result_t zeFenceReset(ze_fence_handle_t fence) {
    ENTER();
    get<Fence>(fence)->is_signalled = false;
    return SUCCESS;
}

TABLE(CommandList, ze_command_list_dditable_t) {
    table.pfnCreate = zeCommandListCreate;
    table.pfnCreateImmediate = zeCommandListCreateImmediate;
    table.pfnDestroy = zeCommandListDestroy;
    table.pfnClose = zeCommandListClose;
    table.pfnReset = zeCommandListReset;
    table.pfnAppendBarrier = zeCommandListAppendBarrier;
    table.pfnAppendMemoryCopy = zeCommandListAppendMemoryCopy;
    table.pfnAppendMemoryFill = zeCommandListAppendMemoryFill;
    table.pfnAppendSignalEvent = zeCommandListAppendSignalEvent;
    table.pfnAppendWaitOnEvents = zeCommandListAppendWaitOnEvents;
    table.pfnAppendEventReset = zeCommandListAppendEventReset;
    table.pfnAppendLaunchKernel = zeCommandListAppendLaunchKernel;
    auto &last = table.pfnAppendImageCopyFromMemoryExt;
    if (version >= api(6))
        set_after(last, 1, zeCommandListHostSynchronize);
    if (version >= api(9)) {
        set_after(last, 2, zeCommandListGetDeviceHandle);
        set_after(last, 3, zeCommandListGetContextHandle);
        set_after(last, 6, zeCommandListIsImmediate);
        if (room >= api(17))
            set_after(last, 16, zeGetMode<CommandList, ze_command_list_handle_t>);
    }
}

TABLE(CommandQueue, ze_command_queue_dditable_t) {
    table.pfnCreate = zeCommandQueueCreate;
    table.pfnDestroy = zeCommandQueueDestroy;
    table.pfnExecuteCommandLists = zeCommandQueueExecuteCommandLists;
    table.pfnSynchronize = zeCommandQueueSynchronize;
    if (version >= api(9)) {
        set_after(table.pfnSynchronize, 1, zeCommandQueueGetOrdinal);
        if (room >= api(17))
            set_after(table.pfnSynchronize, 4, zeGetMode<CommandQueue, ze_command_queue_handle_t>);
    }
}

TABLE(Fence, ze_fence_dditable_t) {
    table.pfnCreate = zeFenceCreate;
    table.pfnDestroy = zeFenceDestroy;
    table.pfnHostSynchronize = zeFenceHostSynchronize;
    table.pfnQueryStatus = zeFenceQueryStatus;
    table.pfnReset = zeFenceReset;
}

} // namespace driver
