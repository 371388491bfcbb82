// What libccl.so.2 needs of SYCL's C++ API, behind C functions. Its other half is
// bindings/c/api/src/stream/bridge.rs. It has no kernels, so any C++17 compiler can build it.
#include <dlfcn.h>
#include <sycl/sycl.hpp>

#include <atomic>
#include <cstdio>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

namespace bridge {

constexpr auto OPENCL = sycl::backend::opencl, LEVEL_ZERO = sycl::backend::ext_oneapi_level_zero;

// A device in a context, by the handles of its backend. The context is null if there is no such device.
struct Native {
    bool is_level_zero;
    void *context, *device;
};

struct Place {
    sycl::context context;
    sycl::device device;
    Native native;
    // A byte of device memory that nobody reads.
    void *scratch;
};

// Of a queue on OpenCL: two commands. The first completes after all earlier work, and the second waits for a
// native event.
struct Hold {
    sycl::event arrival, departure;
    std::atomic<bool> is_released{false};
};

// What all the copies of one queue share.
struct Line {
    Line(const sycl::queue &queue, uint64_t id) : queue(queue), id(id) {}

    sycl::ext::oneapi::weak_object<sycl::queue> queue;
    // No other queue ever has it.
    uint64_t id;
    // The oldest first. Letting go of an event can wait for a thread that is inside queue::wait, which may be
    // waiting for us. So only the next call on the same queue frees a hold.
    std::mutex lock;
    std::list<Hold> holds;
};

struct Queue {
    sycl::queue queue;
    Line &line;
    void *scratch;
    // The last kernel that it has recorded.
    std::optional<sycl::event> recorded{};
};

// The end of a call in a graph.
struct GraphPoint {
    std::weak_ptr<void> graph;
    uint64_t queue;
    sycl::event end;
};

// Never destroyed: the library's threads outlive `exit`, and its kernels and memory are in these contexts.
struct Known {
    std::mutex lock;
    std::list<Place> places;
    std::list<Line> lines;
    uint64_t last_id = 0;
} &known = *new Known;

thread_local char last_error[512];

template <class Body> const char *guarded(Body body) noexcept {
    try {
        body();
        return nullptr;
    } catch (const std::exception &error) {
        snprintf(last_error, sizeof last_error, "%s", error.what());
        return last_error;
    } catch (...) {
        return "an unknown exception";
    }
}

template <sycl::backend BACKEND> Native native_in(const sycl::context &context, const sycl::device &device) {
    return {BACKEND == LEVEL_ZERO, sycl::get_native<BACKEND>(context), sycl::get_native<BACKEND>(device)};
}

const Place &place_of(const sycl::context &context, const sycl::device &device) {
    std::lock_guard guard(known.lock);
    for (const Place &place : known.places)
        if (place.context == context && place.device == device)
            return place;
    sycl::backend backend = device.get_backend();
    if (backend != LEVEL_ZERO && backend != OPENCL)
        throw std::runtime_error(device.get_info<sycl::info::device::name>() +
                                 " is on neither the Level Zero backend nor the OpenCL one");
    auto native =
        backend == OPENCL ? native_in<OPENCL>(context, device) : native_in<LEVEL_ZERO>(context, device);
    void *scratch = sycl::malloc_device(1, device, context);
    if (!scratch)
        throw std::runtime_error("the device has no USM, or none left");
    return known.places.emplace_back(Place{context, device, native, scratch});
}

bool is_complete(const sycl::event &event) {
    using Status = sycl::info::event_command_status;
    Status status = event.get_info<sycl::info::event::command_execution_status>();
    // OpenCL's errors are negative.
    if (static_cast<int>(status) < 0)
        throw std::runtime_error("the work before the call has failed, or its queue discards events");
    return status == Status::complete;
}

// A departure may be an empty command, so this goes by the next arrival if the queue may still get one.
void free_passed_holds(Line &line) {
    while (!line.holds.empty() && line.holds.front().is_released) {
        auto next = std::next(line.holds.begin());
        bool is_last = next == line.holds.end();
        if (is_last ? !line.queue.expired() || !is_complete(line.holds.front().departure)
                    : !is_complete(next->arrival))
            return;
        line.holds.pop_front();
    }
}

Line &line_of(const sycl::queue &queue) {
    std::list<Line> ended;
    std::lock_guard guard(known.lock);
    sycl::ext::oneapi::weak_object<sycl::queue> wanted(queue);
    for (Line &line : known.lines)
        if (!line.queue.owner_before(wanted) && !wanted.owner_before(line.queue))
            return line;
    // Nothing can wait on a queue that is gone.
    for (auto next = known.lines.begin(); next != known.lines.end();) {
        auto line = next++;
        if (line->queue.expired() && !guarded([&] { free_passed_holds(*line); }) && line->holds.empty())
            ended.splice(ended.end(), known.lines, line);
    }
    return known.lines.emplace_back(queue, ++known.last_id);
}

// The platform whose devices have indices: as in oneCCL, the first of Level Zero. Failing that, one of
// OpenCL, with GPUs if possible.
std::optional<sycl::platform> indexed_platform() {
    std::optional<sycl::platform> best;
    int best_merit = 0;
    for (const sycl::platform &platform : sycl::platform::get_platforms()) {
        sycl::backend backend = platform.get_backend();
        int merit = backend == LEVEL_ZERO             ? 3
                    : backend != OPENCL               ? 0
                    : platform.has(sycl::aspect::gpu) ? 2
                                                      : platform.has(sycl::aspect::cpu);
        if (merit > best_merit)
            best = platform, best_merit = merit;
    }
    return best;
}

sycl::context default_context(const sycl::platform &platform) {
#ifdef SYCL_KHR_DEFAULT_CONTEXT
    return platform.khr_get_default_context();
#else
    return platform.ext_oneapi_get_default_context();
#endif
}

// With `is_optional`, it finds only a device of Level Zero, and takes any index.
const char *device_at(uint32_t index, bool is_optional, Native *native) {
    return guarded([&] {
        auto platform = indexed_platform();
        if (!platform)
            return;
        std::vector<sycl::device> devices = platform->get_devices();
        if (is_optional && (platform->get_backend() != LEVEL_ZERO || index >= devices.size()))
            return;
        // Programs give their local rank, and all ranks share the CPU.
        if (index >= devices.size() && !devices.at(0).is_cpu())
            throw std::runtime_error("onecclSetDevice chose device " + std::to_string(index) +
                                     ", but there are " + std::to_string(devices.size()));
        *native = place_of(default_context(*platform), devices[index % devices.size()]).native;
    });
}

const char *device_of(const void *address, Native *native) {
    return guarded([&] {
        std::vector<sycl::context> contexts;
        {
            std::lock_guard guard(known.lock);
            for (const Place &place : known.places)
                contexts.push_back(place.context);
        }
        if (auto platform = indexed_platform())
            contexts.push_back(default_context(*platform));
        for (const sycl::context &context : contexts) {
            sycl::usm::alloc kind = sycl::get_pointer_type(address, context);
            if (kind == sycl::usm::alloc::device || kind == sycl::usm::alloc::shared) {
                *native = place_of(context, sycl::get_pointer_device(address, context)).native;
                return;
            }
        }
    });
}

bool is_recording(const sycl::queue &queue) {
    return queue.ext_oneapi_get_state() == sycl::ext::oneapi::experimental::queue_state::recording;
}

const char *open_queue(const sycl::queue *queue, Queue **opened, uint64_t *id, Native *native) {
    return guarded([&] {
        if (queue->get_backend() == OPENCL && is_recording(*queue))
            throw std::runtime_error("the queue is recording a graph, which takes calls only on Level Zero");
        const Place &place = place_of(queue->get_context(), queue->get_device());
        *native = place.native;
        *opened = new Queue{*queue, line_of(*queue), place.scratch};
        *id = (*opened)->line.id;
    });
}

void close_queue(Queue *queue) { delete queue; }

// Level Zero: a call is kernels in the queue. They go through SYCL, which alone knows of pending host tasks and
// of graphs.

const char *ask_recording(const Queue *opened, bool *answer) {
    return guarded([&] { *answer = is_recording(opened->queue); });
}

// The result is never destroyed, and the module and the kernel stay the library's.
const char *adopt_kernel(const Queue *opened, void *module, void *kernel, const sycl::kernel **made) {
    return guarded([&] {
        constexpr auto KEEP = sycl::ext::oneapi::level_zero::ownership::keep;
        sycl::context context = opened->queue.get_context();
        auto bundle = sycl::make_kernel_bundle<LEVEL_ZERO, sycl::bundle_state::executable>(
            {static_cast<ze_module_handle_t>(module), KEEP}, context);
        *made = new sycl::kernel(
            sycl::make_kernel<LEVEL_ZERO>({bundle, static_cast<ze_kernel_handle_t>(kernel), KEEP}, context));
    });
}

struct Launch {
    const sycl::kernel *kernel;
    size_t groups, group_size;
    void *const *pointers;
    size_t pointer_count;
    const void *structure;
    size_t structure_bytes;
};

// Peers are waiting for what the queue has, so the runtime must not keep it for a fuller batch.
void flush_level_zero(sycl::queue &queue) {
    if (!is_recording(queue))
        queue.ext_oneapi_prod();
}

const char *launch(Queue *opened, const Launch *launch) {
    return guarded([&] {
        sycl::queue &queue = opened->queue;
        bool is_in_order = queue.is_in_order();
        if (!is_in_order)
            queue.ext_oneapi_submit_barrier();
        sycl::event end = queue.submit([launch](sycl::handler &handler) {
            int index = 0;
            for (; size_t(index) < launch->pointer_count; index++)
                handler.set_arg(index, launch->pointers[index]);
            handler.set_arg(index, sycl::ext::oneapi::experimental::raw_kernel_arg(launch->structure,
                                                                                   launch->structure_bytes));
            handler.parallel_for(sycl::nd_range<1>(launch->groups * launch->group_size, launch->group_size),
                                 *launch->kernel);
        });
        if (!is_in_order)
            queue.ext_oneapi_submit_barrier();
        if (is_recording(queue))
            opened->recorded = end;
        else
            flush_level_zero(queue);
    });
}

const char *finish(Queue *opened) {
    return guarded([&] { opened->queue.wait(); });
}

// In an in-order queue, any command does for a barrier, whose event DPC++ 2025.3 can release twice.
const char *record(Queue *opened, sycl::event **made) {
    return guarded([&] {
        auto &[queue, line, scratch, recorded] = *opened;
        sycl::event end = queue.is_in_order() ? queue.memset(scratch, 0, 1) : queue.ext_oneapi_submit_barrier();
        flush_level_zero(queue);
        *made = new sycl::event(end);
    });
}

const char *wait_for(Queue *opened, const sycl::event *event) {
    return guarded([&] {
        // A barrier with a list of events blocks its caller while one of them is behind a host task.
        opened->queue.memset(opened->scratch, 0, 1, *event);
        if (!opened->queue.is_in_order())
            opened->queue.ext_oneapi_submit_barrier();
    });
}

void free_event(sycl::event *event) { delete event; }

// To keep a copy of the graph would keep its memory, and its queues recording.
std::shared_ptr<void> graph_of(const sycl::queue &queue) {
    return sycl::detail::getSyclObjImpl(queue.ext_oneapi_get_graph());
}

const char *mark_graph(const Queue *opened, GraphPoint **made) {
    return guarded([&] { *made = new GraphPoint{graph_of(opened->queue), opened->line.id, opened->recorded.value()}; });
}

const char *follow_in_graph(Queue *opened, const GraphPoint *point) {
    bool is_in_other_queue = false;
    const char *error = guarded([&] {
        is_in_other_queue = point->queue != opened->line.id && point->graph.lock() == graph_of(opened->queue);
    });
    return is_in_other_queue ? wait_for(opened, &point->end) : error;
}

void free_point(GraphPoint *point) { delete point; }

// OpenCL: the queue waits while a thread of the library makes the call.

// SYCL's own flush is a clFinish, which would wait for our earlier calls.
void flush_opencl(sycl::queue &queue) {
    using Call = cl_int (*)(cl_command_queue);
    static void *opencl = dlopen("libOpenCL.so.1", RTLD_LAZY);
    static auto start = reinterpret_cast<Call>(dlsym(opencl, "clFlush"));
    static auto let_go = reinterpret_cast<Call>(dlsym(opencl, "clReleaseCommandQueue"));
    if (!start || !let_go)
        throw std::runtime_error("libOpenCL.so.1 cannot be loaded");
    cl_command_queue native = sycl::get_native<OPENCL>(queue);
    start(native);
    let_go(native);
}

// A host task of our own would block the one thread that the runtime has for them all.
const char *hold_queue(Queue *opened, void *gate, Hold **made) {
    return guarded([&] {
        auto &[queue, line, scratch, recorded] = *opened;
        std::lock_guard guard(line.lock);
        free_passed_holds(line);
        std::list<Hold> hold(1);
        sycl::event opening = sycl::make_event<OPENCL>({static_cast<cl_event>(gate)}, queue.get_context());
        // A barrier needs the lock of the runtime's scheduler, which another rank's thread may keep while it
        // waits for this call. In an in-order queue any command will do, and these need no such lock.
        bool is_in_order = queue.is_in_order();
        hold.front().arrival = is_in_order ? queue.memset(scratch, 0, 1) : queue.ext_oneapi_submit_barrier();
        flush_opencl(queue);
        // Intel's OpenCL for CPUs fills with a kernel, and can hang if that is the last command of a queue
        // that is destroyed. So this one is empty.
        hold.front().departure =
            is_in_order ? queue.memset(scratch, 0, 0, opening) : queue.ext_oneapi_submit_barrier({opening});
        *made = &hold.front();
        line.holds.splice(line.holds.end(), hold);
    });
}

const char *is_reached(const Hold *hold, bool *answer) {
    // Twice, since a command can seem complete at the moment when a host task lets it go to the device.
    return guarded([&] { *answer = is_complete(hold->arrival) && is_complete(hold->arrival); });
}

void release(Hold *hold) { hold->is_released = true; }

// The number in its name changes with any of these. Each that returns text returns null unless it fails.
extern "C" [[gnu::visibility("default")]] const struct Functions {
    decltype(bridge::device_at) *device_at = bridge::device_at;
    decltype(bridge::device_of) *device_of = bridge::device_of;
    decltype(bridge::open_queue) *open_queue = bridge::open_queue;
    decltype(bridge::close_queue) *close_queue = bridge::close_queue;
    decltype(bridge::ask_recording) *ask_recording = bridge::ask_recording;
    decltype(bridge::adopt_kernel) *adopt_kernel = bridge::adopt_kernel;
    decltype(bridge::launch) *launch = bridge::launch;
    decltype(bridge::finish) *finish = bridge::finish;
    decltype(bridge::record) *record = bridge::record;
    decltype(bridge::wait_for) *wait_for = bridge::wait_for;
    decltype(bridge::free_event) *free_event = bridge::free_event;
    decltype(bridge::mark_graph) *mark_graph = bridge::mark_graph;
    decltype(bridge::follow_in_graph) *follow_in_graph = bridge::follow_in_graph;
    decltype(bridge::free_point) *free_point = bridge::free_point;
    decltype(bridge::hold_queue) *hold_queue = bridge::hold_queue;
    decltype(bridge::is_reached) *is_reached = bridge::is_reached;
    decltype(bridge::release) *release = bridge::release;
} oxccl_sycl_bridge_3{};

} // namespace bridge
