// A SYCL program on libccl.so.2. It is one file because each takes so long to compile.
//
//   program threads N [SCENARIO]    N ranks as threads
//   program launched [SCENARIO]     one rank of a launcher's job
//   program unexecuted              for a driver that takes commands, but runs none
//   program unbridged               for an installation with no bridge
#include <atomic>
#include <string>
#include <vector>

#include "level_zero.hpp"
#include "rank.hpp"

namespace {

void each_kind_of_memory(Rank &r) {
    constexpr Kind KINDS[] = {Kind::device, Kind::shared, Kind::host};
    // Each pair of kinds, mixed between the ranks. In the last round, all is on the device.
    for (int round = 0; round < 10; round++) {
        Buffer input(r.queue, COUNT, round == 9 ? Kind::device : KINDS[(round + r.rank) % 3]);
        Buffer output(r.queue, COUNT, round == 9 ? Kind::device : KINDS[(round / 3 + r.rank) % 3]);
        ramp(r.queue, input, r.rank);
        r.sum(input, output, &r.queue);
        CHECK(r.is_sum(r.queue, output));
    }
}

void each_collective(Rank &r) {
    Buffer input(r.queue, COUNT * r.size), output(r.queue, COUNT * r.size);
    ramp(r.queue, input, r.rank, COUNT * r.size);
    OK(onecclAllGather(input, output, COUNT, onecclInt32, r.comm, &r.queue));
    CHECK(is_line(r.queue, output + r.next() * COUNT, 1, r.next()));
    OK(onecclAllToAll(input, output, COUNT, onecclInt32, r.comm, &r.queue));
    CHECK(is_line(r.queue, output + r.next() * COUNT, 1, r.next() + r.rank * COUNT));
    OK(onecclReduceScatter(input, output, COUNT, onecclInt32, onecclMax, r.comm, &r.queue));
    CHECK(is_line(r.queue, output, 1, r.size - 1 + r.rank * COUNT));
    OK(onecclBroadcast(input, output, COUNT, onecclInt32, 0, r.comm, &r.queue));
    CHECK(is_line(r.queue, output, 1, 0));
    OK(onecclReduce(input, output, COUNT, onecclInt32, onecclSum, 0, r.comm, &r.queue));
    CHECK(r.rank == 0 ? r.is_sum(r.queue, output) : is_line(r.queue, output, 1, 0));
}

void a_long_buffer_in_place(Rank &r) {
    constexpr size_t LONG = 2'560'000;
    Buffer values(r.queue, LONG);
    ramp(r.queue, values, r.rank, LONG);
    r.sum(values, values, &r.queue, LONG);
    CHECK(r.is_sum(r.queue, values, LONG));
}

void many_calls_with_no_wait(Rank &r) {
    constexpr int CALLS = 300;
    Buffer values(r.queue, 1);
    int *value = values;
    ramp(r.queue, values, 0, 1);
    for (int call = 0; call < CALLS; call++) {
        r.queue.single_task([=, step = r.rank == call % r.size] { *value += step; });
        OK(onecclAllReduce(values, values, 1, onecclInt32, onecclMax, r.comm, &r.queue));
    }
    CHECK(is_line(r.queue, values, 0, CALLS, 1));
}

// Nothing here names a dependency, so in an out-of-order queue only the call keeps things in order.
void between_host_tasks_in(Rank &r, sycl::queue queue) {
    Buffer input(queue, COUNT, Kind::host), output(queue, COUNT, Kind::shared);
    std::atomic<bool> may_end{false};
    int *in = input, *out = output, seen = 0;
    queue.submit([&](sycl::handler &handler) {
        handler.host_task([&, in] {
            while (!may_end)
                std::this_thread::yield();
            dawdle();
            for (size_t i = 0; i < COUNT; i++)
                in[i] = i + r.rank;
        });
    });
    r.sum(input, output, &queue);
    // In an out-of-order queue, the runtime forgets a pending barrier when an earlier host task ends.
    may_end = queue.is_in_order();
    // The next task waits for the call on a thread of the runtime. If that is the only one, it must not get
    // ahead of another rank's first task.
    if (!getenv("SYCL_QUEUE_THREAD_POOL_SIZE"))
        r.meet();
    queue.submit([&](sycl::handler &handler) { handler.host_task([&, out] { seen = out[COUNT - 1]; }); });
    may_end = true;
    // A wait behind a host task locks the runtime's scheduler, which the others need for theirs.
    r.meet();
    CHECK(r.is_sum(queue, output));
    CHECK(seen == int(COUNT - 1) * r.size + r.sum_of_ranks());
}

void between_host_tasks(Rank &r) { between_host_tasks_in(r, r.queue); }
void between_host_tasks_out_of_order(Rank &r) { between_host_tasks_in(r, out_of_order_queue()); }

// Rank 0 waits for its queue, and so has the lock of the runtime's scheduler, before the others call.
void a_host_task_between_calls(Rank &r) {
    sycl::queue queue = in_order_queue();
    Buffer values(queue, 1, Kind::host);
    int *value = values;
    *value = 1;
    r.meet();
    if (r.rank != 0)
        dawdle();
    r.sum(value, value, &queue, 1);
    queue.submit([&](sycl::handler &handler) { handler.host_task([=] { *value += 1; }); });
    r.sum(value, value, &queue, 1);
    queue.wait();
    CHECK(*value == (r.size + 1) * r.size);
}

// SYCL has no such call, so PyTorch waits for each of its queues. Freeing memory may wait for them all too.
void a_wait_for_the_whole_device(Rank &r) {
    sycl::queue other = in_order_queue();
    Buffer values(r.queue);
    auto spare = std::make_unique<Buffer>(other);
    ramp(r.queue, values, r.rank);
    r.meet();
    if (r.rank != 0)
        dawdle();
    r.sum(values, values, &r.queue);
    other.ext_oneapi_submit_barrier({r.queue.ext_oneapi_submit_barrier()});
    spare.reset();
    other.wait();
    CHECK(r.is_sum(other, values));
}

void after_kernels_out_of_order(Rank &r) {
    constexpr size_t PART = 204'800, PARTS = 4;
    sycl::queue queue = out_of_order_queue();
    Buffer values(queue, PART * PARTS);
    for (size_t part = 0; part < PARTS; part++)
        ramp(queue, values + part * PART, r.rank + part * PART, PART);
    r.sum(values, values, &queue, PART * PARTS);
    CHECK(r.is_sum(queue, values, PART * PARTS));
}

void before_the_peers_arrive(Rank &r) {
    for (sycl::queue queue : {r.queue, out_of_order_queue()}) {
        Buffer values(queue), other(queue);
        ramp(queue, values, r.rank);
        if (r.rank == 0) {
            r.sum(values, values, &queue);
            sycl::event later = ramp(queue, other, 0);
            dawdle();
            CHECK(later.get_info<sycl::info::event::command_execution_status>() !=
                  sycl::info::event_command_status::complete);
        }
        r.meet();
        if (r.rank != 0) {
            // So that rank 0 is by then waiting for its whole queue.
            dawdle();
            r.sum(values, values, &queue);
        }
        queue.wait();
        CHECK(r.is_sum(queue, values));
    }
}

void a_group(Rank &r) {
    Buffer input(r.queue), received(r.queue), sum(r.queue);
    ramp(r.queue, input, r.rank);
    // PyTorch passes the addresses of copies, which are gone by the end of the group.
    auto with_a_copy = [&](auto call) { call(std::make_unique<sycl::queue>(r.queue).get()); };
    if (r.rank != 0)
        r.meet();
    OK(onecclGroupStart());
    with_a_copy(
        [&](void *queue) { OK(onecclRecv(received, COUNT, onecclInt32, r.previous(), r.comm, queue)); });
    with_a_copy([&](void *queue) { r.sum(input, sum, queue); });
    OK(onecclSend(input, COUNT, onecclInt32, r.next(), r.comm, &r.queue));
    OK(onecclGroupEnd());
    if (r.rank == 0)
        r.meet();
    CHECK(is_line(r.queue, received, 1, r.previous()) && r.is_sum(r.queue, sum));
}

void several_queues(Rank &r) {
    sycl::queue second = in_order_queue();
    Buffer a(r.queue), b(second);
    // On one communicator, and in one group.
    for (bool is_grouped : {false, true}) {
        ramp(r.queue, a, r.rank), ramp(second, b, r.rank);
        CHECK(!is_grouped || onecclGroupStart() == onecclSuccess);
        r.sum(a, a, &r.queue), r.sum(b, b, &second);
        CHECK(!is_grouped || onecclGroupEnd() == onecclSuccess);
        CHECK(r.is_sum(second, b) && r.is_sum(r.queue, a));
    }
}

// On one engine, each rank's first call would keep its second from starting.
void communicators_in_different_orders(Rank &r) {
    sycl::queue second = in_order_queue();
    onecclComm_t twin = r.twin();
    Buffer a(r.queue), b(second);
    ramp(r.queue, a, r.rank), ramp(second, b, r.rank);
    for (int turn : {0, 1})
        if (turn == r.rank % 2)
            r.sum(a, a, &r.queue);
        else
            OK(onecclAllReduce(b, b, COUNT, onecclInt32, onecclSum, twin, &second));
    CHECK(r.is_sum(r.queue, a) && r.is_sum(second, b));
    OK(onecclCommDestroy(twin));
}

void queues_that_go_first(Rank &r) {
    Buffer values(r.queue);
    for (bool is_grouped : {false, true}) {
        ramp(r.queue, values, r.rank).wait();
        CHECK(!is_grouped || onecclGroupStart() == onecclSuccess);
        r.sum(values, values, std::make_unique<sycl::queue>(in_order_queue()).get());
        CHECK(!is_grouped || onecclGroupEnd() == onecclSuccess);
        OK(onecclCommFinalize(r.comm));
        CHECK(r.is_sum(r.queue, values));
    }
}

void a_context_of_its_own(Rank &r) {
    sycl::device device = r.queue.get_device();
    sycl::queue queue(sycl::context(device), device, sycl::property::queue::in_order());
    Buffer values(queue);
    // To make a context is to free host memory, which may wait for another thread's call.
    r.meet();
    ramp(queue, values, r.rank);
    r.sum(values, values, &queue);
    CHECK(r.is_sum(queue, values));
}

void a_scalar_on_the_device(Rank &r) {
    Buffer values(r.queue), scalar(r.queue, 1);
    onecclRedOp_t op;
    OK(onecclRedOpCreatePreMulSum(&op, scalar, onecclInt32, onecclScalarDevice, r.comm));
    for (int factor : {2, 5}) {
        ramp(r.queue, values, r.rank);
        ramp(r.queue, scalar, factor, 1);
        OK(onecclAllReduce(values, values, COUNT, onecclInt32, op, r.comm, &r.queue));
        CHECK(is_line(r.queue, values, factor * r.size, factor * r.sum_of_ranks()));
    }
    OK(onecclRedOpDestroy(op, r.comm));
}

void allocations_and_windows(Rank &r) {
    constexpr size_t BYTES = COUNT * sizeof(int);
    void *on_host, *on_device, *registration, *pointer;
    onecclWindow_t window;
    OK(onecclMemAlloc(&on_host, BYTES));
    OK(onecclSetDevice(r.rank % sycl::platform().get_devices().size()));
    OK(onecclMemAlloc(&on_device, BYTES));
    CHECK(sycl::get_pointer_type(on_host, r.queue.get_context()) == Kind::unknown);
    CHECK(sycl::get_pointer_type(on_device, r.queue.get_context()) == Kind::device);

    int *values = static_cast<int *>(on_device);
    OK(onecclCommRegister(r.comm, values, BYTES, &registration));
    OK(onecclCommWindowRegister(r.comm, values, BYTES, &window, ONECCL_WINDOW_COLL_SYMMETRIC));
    OK(onecclGetLocalDevicePointer(window, sizeof(int), &pointer));
    CHECK(pointer == values + 1);
    ramp(r.queue, values, r.rank).wait();
    r.meet();
    OK(onecclGetPeerDevicePointer(window, 0, r.next(), &pointer));
    CHECK(pointer ? is_line(r.queue, static_cast<int *>(pointer), 1, r.next()) : !getenv("TEST_PEERS_MAP"));
    r.meet();
    r.sum(values, values, &r.queue);
    CHECK(r.is_sum(r.queue, values));
    OK(onecclCommWindowDeregister(r.comm, window));
    OK(onecclCommDeregister(r.comm, registration));
    OK(onecclMemFree(on_device));
    OK(onecclMemFree(on_host));
}

void a_refusal_leaves_the_queue_free(Rank &r) {
    Buffer values(r.queue);
    FAILS(onecclBroadcast(values, values, COUNT, onecclInt32, r.size, r.comm, &r.queue),
          onecclInvalidArgument, "root");
    ramp(r.queue, values, r.rank);
    r.sum(values, values, &r.queue);
    CHECK(r.is_sum(r.queue, values));
}

void a_graph_is_refused(Rank &r) {
    sycl::queue queue = in_order_queue();
    if (!queue.get_device().has(sycl::aspect::ext_oneapi_limited_graph))
        return;
    Graph graph(queue);
    graph.begin_recording(queue);
    FAILS(oxcclBarrier(r.comm, &queue), onecclFailureGPU, "recording a graph");
    graph.end_recording();
}

void a_failure_stops_the_queue_until_an_abort(Rank &r) {
    onecclComm_t doomed = r.twin();
    Buffer values(r.queue), later(r.queue, 1, Kind::host);
    volatile int *has_gone_on = later;
    OK(onecclAllReduce(values, values, COUNT, onecclInt32, onecclMax, doomed, &r.queue));
    r.queue.wait();
    r.meet();
    if (r.rank != 0) {
        for (int call = 0; call < 3; call++)
            OK(onecclAllReduce(values, values, COUNT, onecclInt32, onecclMax, doomed, &r.queue));
        ramp(r.queue, later, 7, 1);
        OK(onecclCommGetAsyncError(doomed));
    }
    r.meet();
    if (r.rank == 0)
        OK(oxcclCommInterrupt(doomed));
    while (onecclCommGetAsyncError(doomed) == onecclSuccess)
        dawdle();
    CHECK(strstr(onecclGetLastError(doomed), "abort"));
    dawdle();
    CHECK(*has_gone_on == -1);
    OK(onecclCommAbort(doomed));
    r.queue.wait();
    CHECK(r.rank == 0 || *has_gone_on == 7);
}

// What a scenario needs. Threads that share an Intel GPU make their calls on the host, and wait for them.
enum Needs { NOTHING, NO_WAIT, OPENCL, LEVEL_ZERO, KERNELS };

struct Scenario {
    std::string name;
    void (*body)(Rank &);
    Needs needs;
};

#define SCENARIO(name, needs) {#name, name, needs}
const Scenario SCENARIOS[] = {
    SCENARIO(each_kind_of_memory, NOTHING),
    SCENARIO(each_collective, NOTHING),
    SCENARIO(a_long_buffer_in_place, NOTHING),
    SCENARIO(many_calls_with_no_wait, NOTHING),
    SCENARIO(between_host_tasks, NO_WAIT),
    SCENARIO(between_host_tasks_out_of_order, NO_WAIT),
    SCENARIO(a_host_task_between_calls, NO_WAIT),
    SCENARIO(a_wait_for_the_whole_device, NOTHING),
    SCENARIO(after_kernels_out_of_order, NOTHING),
    SCENARIO(before_the_peers_arrive, NO_WAIT),
    SCENARIO(a_group, NO_WAIT),
    SCENARIO(several_queues, NOTHING),
    SCENARIO(communicators_in_different_orders, OPENCL),
    SCENARIO(queues_that_go_first, NOTHING),
    SCENARIO(a_context_of_its_own, NOTHING),
    SCENARIO(a_scalar_on_the_device, NOTHING),
    SCENARIO(allocations_and_windows, NOTHING),
    SCENARIO(a_refusal_leaves_the_queue_free, NOTHING),
    SCENARIO(a_graph_is_refused, OPENCL),
    SCENARIO(graphs, KERNELS),
    SCENARIO(a_ring_of_pair_communicators, LEVEL_ZERO),
    SCENARIO(a_free_behind_a_first_transfer, KERNELS),
    SCENARIO(a_failure_stops_the_queue_until_an_abort, NO_WAIT),
};

// It leaves its communicators alive, as PyTorch does.
void run(onecclComm_t comm, const char *only, bool calls_wait) {
    Rank r(comm);
    int count = 0;
    // The first call on a GPU waits for the other ranks.
    OK(oxcclBarrier(comm, &r.queue));
    for (auto &[name, body, needs] : SCENARIOS) {
        const bool is_met[] = {true, !calls_wait, !is_on_level_zero(), is_on_level_zero(),
                               is_on_level_zero() && !calls_wait};
        if (only ? name != only : !is_met[needs])
            continue;
        if (r.rank == 0 && getenv("TEST_VERBOSE"))
            fprintf(stderr, "%s\n", name.c_str());
        body(r);
        r.meet();
        count++;
    }
    CHECK(count > 0);
    if (r.rank == 0)
        printf("%d scenarios passed on %s\n", count,
               r.queue.get_device().get_info<sycl::info::device::name>().c_str());
}

// Only the first round is a group, unless each call waits.
void one_thread_drives_all(const std::vector<onecclComm_t> &comms, bool calls_wait) {
    int size = comms.size();
    std::vector<sycl::queue> queues;
    std::vector<std::unique_ptr<Buffer>> buffers;
    for (device_index = 0; device_index < comms.size(); device_index++)
        buffers.push_back(std::make_unique<Buffer>(queues.emplace_back(in_order_queue())));
    for (bool is_grouped : {is_on_level_zero(), calls_wait}) {
        CHECK(!is_grouped || onecclGroupStart() == onecclSuccess);
        for (int rank = 0; rank < size; rank++) {
            int *values = *buffers[rank];
            ramp(queues[rank], values, 1);
            OK(onecclAllReduce(values, values, COUNT, onecclInt32, onecclSum, comms[rank], &queues[rank]));
        }
        CHECK(!is_grouped || onecclGroupEnd() == onecclSuccess);
        for (int rank = 0; rank < size; rank++)
            CHECK(is_line(queues[rank], *buffers[rank], size, size));
    }
}

void as_threads(size_t size, const char *only) {
    std::vector<onecclComm_t> comms(size);
    std::vector<std::thread> threads;
    bool calls_wait = is_on_level_zero() && size > sycl::platform().get_devices().size();
    OK(onecclCommInitAll(comms.data(), size, nullptr));
    one_thread_drives_all(comms, calls_wait);
    for (onecclComm_t comm : comms)
        threads.emplace_back(run, comm, only, calls_wait);
    for (std::thread &thread : threads)
        thread.join();
}

// No result can be checked, but the driver sees every call.
void unexecuted() {
    onecclComm_t comms[2];
    void *memory[2];
    std::vector<sycl::queue> queues;
    OK(onecclCommInitAll(comms, 2, nullptr));
    OK(onecclSetDevice(99));
    FAILS(onecclMemAlloc(memory, 1), onecclFailureGPU, "chose device 99, but there are 2");
    for (device_index = 0; device_index < 2; device_index++) {
        OK(onecclSetDevice(device_index));
        OK(onecclMemAlloc(&memory[device_index], 1 << 20));
        queues.push_back(device_index == 0 ? in_order_queue() : out_of_order_queue());
    }
    CHECK(is_on_level_zero() && sycl::get_pointer_type(memory[0], queues[0].get_context()) == Kind::device);
    for (size_t count : {1, 1 << 18}) {
        OK(onecclGroupStart());
        for (int rank : {0, 1})
            OK(onecclAllReduce(memory[rank], memory[rank], count, onecclInt32, onecclSum, comms[rank],
                               &queues[rank]));
        OK(onecclGroupEnd());
    }
    dawdle();
    for (onecclComm_t comm : comms)
        OK(onecclCommGetAsyncError(comm));
    // No command ever finishes, so nothing can be waited for or destroyed.
    _exit(0);
}

void unbridged() {
    onecclComm_t comm;
    onecclWindow_t window;
    sycl::queue queue;
    void *memory;
    int value = 1;
    OK(onecclCommInitAll(&comm, 1, nullptr));
    FAILS(oxcclBarrier(comm, &queue), onecclFailureGPU, "needs the SYCL bridge liboxccl-sycl.so.");
    CHECK(strstr(onecclGetLastError(nullptr), "install.sh with SYCL_ROOT or CMPLR_ROOT"));
    OK(onecclCommWindowRegister(comm, &value, sizeof value, &window, ONECCL_WINDOW_COLL_SYMMETRIC));
    OK(onecclAllReduce(&value, &value, 1, onecclInt32, onecclSum, comm, nullptr));
    // PyTorch checks only these two results.
    FAILS(onecclSetDevice(0), onecclFailureGPU, "needs the SYCL bridge");
    onecclUniqueId id;
    OK(onecclGetUniqueId(&id));
    FAILS(onecclCommInitRank(&comm, 1, id, 0), onecclFailureGPU, "needs the SYCL bridge");
    FAILS(onecclMemAlloc(&memory, 1), onecclFailureGPU, "needs the SYCL bridge");
}

} // namespace

int main(int count, char **words) {
    alarm(240);
    std::string mode = count > 1 ? words[1] : "";
    if (mode == "threads" && count > 2) {
        as_threads(atoi(words[2]), words[3]);
    } else if (mode == "launched") {
        onecclComm_t comm;
        OK(oxcclCommInitFromEnv(&comm));
        run(comm, words[2], false);
    } else if (mode == "unexecuted") {
        unexecuted();
    } else {
        CHECK(mode == "unbridged");
        unbridged();
    }
}
