// Command lists, command queues and fences.
#include "events.hpp"
#include "kernels.hpp"

namespace driver {

struct Lane : Object {
    std::shared_ptr<Device> device;
    uint32_t group, index = 0;
    // Null in a list that is not immediate.
    std::shared_ptr<Stream> stream;
    bool is_synchronous = false;

    ze_result_t wait(Call &call, uint64_t timeout) const {
        return call.wait(timeout, [&] { return stream->unfinished == 0; });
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

struct Fence : Object, Flag {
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
static std::shared_ptr<T> make_streaming(ze_context_handle_t context, ze_device_handle_t device,
                                      const ze_command_queue_desc_t *desc) {
    CHECK_TYPE(desc, COMMAND_QUEUE_DESC);
    REQUIRE(desc->index < settings().engines, "the group has no queue %u", desc->index);
    auto lane = make_lane<T>(context, device, desc->ordinal);
    lane->stream = std::make_shared<Stream>(*lane->device, *desc);
    lane->index = desc->index;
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
    auto list = make_streaming<CommandList>(context, device, desc);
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
    list->is_closed = !list->stream;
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
    REQUIRE(list->stream, "the command list is not immediate");
    return list->wait(call, timeout);
}

static ze_result_t zeCommandListIsImmediate(ze_command_list_handle_t handle, ze_bool_t *is_immediate) {
    ENTER();
    *is_immediate = get<CommandList>(handle)->stream != nullptr;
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
    if (!lane->stream)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    *mode = lane->is_synchronous ? ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS : ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS;
    return SUCCESS;
}

template <class T, class Handle> static ze_result_t zeGetOrdinal(Handle handle, uint32_t *ordinal) {
    ENTER();
    *ordinal = get<T>(handle)->group;
    return SUCCESS;
}

template <class T, class Handle> static ze_result_t zeGetIndex(Handle handle, uint32_t *index) {
    ENTER();
    auto lane = get<T>(handle);
    *index = lane->index;
    return lane->stream ? SUCCESS : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

// A command on its way into a list.
struct Draft : Command {
    std::shared_ptr<CommandList> list;
    std::shared_ptr<Event> signalled;

    Draft(ze_command_list_handle_t handle, ze_event_handle_t done, uint32_t count, ze_event_handle_t *events)
        : list(get<CommandList>(handle)) {
        REQUIRE(!list->is_closed, "the command list is closed");
        REQUIRE(events || count == 0, "the events to wait for are null");
        uses = {list, list->context};
        if (done)
            signalled = event(done);
        for (uint32_t index = 0; index < count; index++)
            waits.push_back(event(events[index])->flag);
    }

    std::shared_ptr<Event> event(ze_event_handle_t handle) {
        auto found = get<Event>(handle);
        REQUIRE(found->context == list->context, "the event belongs to another context");
        // A counter-based event may be used again, or destroyed, at once.
        if (!found->is_counter_based())
            uses.push_back(found);
        return found;
    }

    // A counter-based event needs an in-order list of the kind that its pool names.
    bool can_signal() const {
        uint32_t kind = list->stream ? CounterBasedPool::IMMEDIATE : CounterBasedPool::NON_IMMEDIATE;
        return !signalled || !signalled->is_counter_based() ||
               (list->is_in_order && signalled->pool->counter_flags & kind);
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
        if (!can_signal())
            return ZE_RESULT_ERROR_INVALID_ARGUMENT;
        if (signalled) {
            is_counted = signalled->is_counter_based();
            if (is_counted)
                signalled->flag = std::make_shared<Flag>(Flag{false, signalled->flag->flushes_to_host});
            signal = signalled->flag;
        }
        follows_all |= list->is_in_order;
        precedes_all |= list->is_in_order;
        if (!list->stream) {
            list->recorded.push_back(*this);
            return SUCCESS;
        }
        submit(list->stream, *this);
        return list->after_submitting(call);
    }
};

static ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t done,
                                              uint32_t count, ze_event_handle_t *events) {
    ENTER_ALONE(list);
    Draft draft(list, done, count, events);
    // With events, it waits for those alone.
    draft.follows_all = count == 0;
    draft.is_prompt = !done;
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
    auto found = draft.event(event);
    if (found->is_counter_based())
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    draft.reset = found->flag;
    // The hardware resets an event as it reads the command, and SYCL's graphs rely on that.
    draft.precedes_all = true;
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

// The commands of closed lists, to be submitted to `lane`.
static std::vector<Command> commands_of(const std::shared_ptr<Lane> &lane, uint32_t count,
                                        ze_command_list_handle_t *lists) {
    REQUIRE(count > 0, "there are no lists");
    std::vector<Command> commands;
    for (uint32_t index = 0; index < count; index++) {
        auto list = get<CommandList>(lists[index]);
        REQUIRE(list->is_closed, "a command list is immediate, or is not closed");
        REQUIRE(list->context == lane->context && list->device == lane->device && list->group == lane->group,
                "a command list is for another context, device or queue group");
        REQUIRE(list->users == 0 && std::count(lists, lists + index, lists[index]) == 0,
                "the device is still using a command list");
        for (const Command &command : list->recorded)
            commands.emplace_back(command).uses.push_back(lane);
    }
    return commands;
}

// SYCL's v2 adapter replays graphs with this.
static ze_result_t zeCommandListImmediateAppendCommandListsExp(ze_command_list_handle_t list,
                                                               uint32_t list_count,
                                                               ze_command_list_handle_t *lists,
                                                               ze_event_handle_t done, uint32_t count,
                                                               ze_event_handle_t *events) {
    ENTER_ALONE(list);
    Draft before(list, nullptr, count, events), after(list, done, 0, nullptr);
    auto stream = before.list->stream;
    REQUIRE(stream, "the command list is not immediate");
    if (!after.can_signal())
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    auto commands = commands_of(before.list, list_count, lists);
    before.follows_all = before.list->is_in_order;
    before.precedes_all = before.is_prompt = after.follows_all = true;
    submit(stream, before);
    for (Command &command : commands)
        submit(stream, std::move(command));
    return after.append(call);
}

static ze_result_t zeCommandQueueCreate(ze_context_handle_t context, ze_device_handle_t device,
                                        const ze_command_queue_desc_t *desc, ze_command_queue_handle_t *out) {
    ENTER();
    auto queue = make_streaming<CommandQueue>(context, device, desc);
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
    for (Command &command : commands_of(queue, count, lists))
        submit(queue->stream, std::move(command));
    if (fence) {
        auto flag = get<Fence>(fence);
        REQUIRE(flag->queue == queue, "the fence belongs to another queue");
        Command last;
        // SYCL's legacy adapter destroys a fence and its queue once it has seen the list's last event.
        last.follows_all = last.is_prompt = true;
        last.signal = flag;
        last.uses = {flag, queue};
        submit(queue->stream, last);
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
        set_after(last, 4, zeGetOrdinal<CommandList, ze_command_list_handle_t>);
        set_after(last, 5, zeGetIndex<CommandList, ze_command_list_handle_t>);
        set_after(last, 6, zeCommandListIsImmediate);
        if (room >= api(17))
            set_after(last, 16, zeGetMode<CommandList, ze_command_list_handle_t>);
    }
}

TABLE(CommandListExp, void *) {
    if (version >= api(9))
        set_after(table, 1, zeCommandListImmediateAppendCommandListsExp);
}

TABLE(CommandQueue, ze_command_queue_dditable_t) {
    table.pfnCreate = zeCommandQueueCreate;
    table.pfnDestroy = zeCommandQueueDestroy;
    table.pfnExecuteCommandLists = zeCommandQueueExecuteCommandLists;
    table.pfnSynchronize = zeCommandQueueSynchronize;
    if (version >= api(9)) {
        set_after(table.pfnSynchronize, 1, zeGetOrdinal<CommandQueue, ze_command_queue_handle_t>);
        set_after(table.pfnSynchronize, 2, zeGetIndex<CommandQueue, ze_command_queue_handle_t>);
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
