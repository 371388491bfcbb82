// Scenarios that need calls to run as kernels, which they do on Level Zero.
#pragma once

#include "rank.hpp"

using Graph = sycl::ext::oneapi::experimental::command_graph<>;

// As PyTorch does isend and then irecv: each pair of ranks has a communicator, and each transfer a queue. With
// one compute engine, the receive cannot start until the send has finished.
inline void a_ring_of_pair_communicators(Rank &r) {
    if (getenv("OXCCL_HOST_ID"))
        return;
    constexpr size_t LONGEST = (4 << 20) / sizeof(int);
    onecclComm_t to_next = nullptr, from_previous = nullptr, pair;
    for (int sender = 0; sender < r.size; sender++) {
        bool is_member = sender == r.rank || sender == r.previous();
        OK(onecclCommSplit(r.comm, is_member ? 0 : ONECCL_SPLIT_NOCOLOR, sender != r.rank, &pair, nullptr));
        if (is_member)
            (sender == r.rank ? to_next : from_previous) = pair;
    }
    sycl::queue other = in_order_queue();
    Buffer sent(r.queue, LONGEST), received(other, LONGEST);
    int round = 0;
    for (size_t count : {LONGEST, size_t(1), LONGEST}) {
        ramp(r.queue, sent, r.rank + ++round, count);
        OK(onecclSend(sent, count, onecclInt32, 1, to_next, &r.queue));
        OK(onecclRecv(received, count, onecclInt32, 0, from_previous, &other));
        CHECK(is_line(other, received, 1, r.previous() + round, count));
        r.queue.wait();
        r.meet();
    }
    OK(onecclCommDestroy(to_next));
    OK(onecclCommDestroy(from_previous));
}

// The graph has the communicator's first call. Its input changes with each replay.
inline void graph_in(Rank &r, sycl::queue queue, size_t count) {
    onecclComm_t comm = r.twin();
    Buffer steps(queue, 1), inputs(queue, count), sums(queue, count), received(queue, count), direct(queue);
    int *step = steps, *input = inputs;
    ramp(queue, steps, 0, 1).wait();

    Graph graph(queue.get_context(), queue.get_device());
    graph.begin_recording(queue);
    sycl::event stepped = queue.single_task([=] { *step += 1; });
    queue.parallel_for(count, stepped, [=, rank = r.rank](sycl::id<1> i) { input[i] = i + rank + *step; });
    OK(onecclAllReduce(inputs, sums, count, onecclInt32, onecclSum, comm, &queue));
    OK(onecclGroupStart());
    OK(onecclRecv(received, count, onecclInt32, r.previous(), comm, &queue));
    OK(onecclSend(inputs, count, onecclInt32, r.next(), comm, &queue));
    OK(onecclGroupEnd());
    graph.end_recording(queue);
    CHECK(is_line(queue, sums, 0, -1, count));

    auto executable = graph.finalize();
    for (int replays = 2; replays <= 6; replays += 2) {
        queue.ext_oneapi_graph(executable);
        ramp(queue, direct, r.rank);
        OK(onecclAllReduce(direct, direct, COUNT, onecclInt32, onecclSum, comm, &queue));
        queue.ext_oneapi_graph(executable);
        queue.wait();
        CHECK(is_line(queue, sums, r.size, r.sum_of_ranks() + r.size * replays, count));
        CHECK(is_line(queue, received, 1, r.previous() + replays, count) && r.is_sum(queue, direct));
    }
    OK(onecclCommGetAsyncError(comm));
    OK(onecclCommDestroy(comm));
}

// Nothing but the communicator orders the two calls.
inline void graph_in_two_queues(Rank &r) {
    sycl::queue other = in_order_queue();
    Buffer first(r.queue), second(r.queue);
    Graph graph(other.get_context(), other.get_device());
    graph.begin_recording({r.queue, other});
    r.sum(first, first, &r.queue), r.sum(second, second, &other);
    graph.end_recording();
    CHECK(graph.get_root_nodes().size() == 1);

    auto executable = graph.finalize();
    ramp(r.queue, first, r.rank), ramp(r.queue, second, 2 * r.rank);
    r.queue.ext_oneapi_graph(executable);
    CHECK(r.is_sum(r.queue, first) && is_line(r.queue, second, r.size, 2 * r.sum_of_ranks()));
}

inline void graphs(Rank &r) {
    graph_in_two_queues(r);
    graph_in(r, r.queue, 3);
    graph_in(r, r.queue, 300'000);
    graph_in(r, out_of_order_queue(), COUNT);
}

// Under the v2 adapter, a free waits for the device's kernels, and keeps a lock that IPC handles need.
inline void a_free_behind_a_first_transfer(Rank &r) {
    onecclComm_t comm = r.twin();
    Buffer values(r.queue);
    auto spare = std::make_unique<Buffer>(r.queue, 4 << 20);
    ramp(r.queue, values, r.rank);
    r.meet();
    if (r.rank == 0) {
        OK(onecclRecv(values, COUNT, onecclInt32, 1, comm, &r.queue));
        spare.reset();
        CHECK(is_line(r.queue, values, 1, 1));
    } else if (r.rank == 1) {
        dawdle();
        OK(onecclSend(values, COUNT, onecclInt32, 0, comm, &r.queue));
    }
    r.queue.wait();
    r.meet();
    OK(onecclCommDestroy(comm));
}
