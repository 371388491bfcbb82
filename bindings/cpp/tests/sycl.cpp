// Calls on SYCL queues. It has no kernels, so that an ordinary compiler can build it too.
#include <atomic>

#include "harness.hpp"

using ccl::reduction;

// It is compiled without SYCL.
ccl::event sum_without_sycl(int* data, std::size_t count, const ccl::communicator&, const ccl::stream&);

namespace {

constexpr std::size_t COUNT = 1000;

// Makes the work after it wait until the test says so.
class gate {
public:
    explicit gate(sycl::queue& queue)
        : event(queue.submit([this](sycl::handler& commands) {
              commands.host_task([this] {
                  while (!is_open_) std::this_thread::yield();
              });
          })) {}

    void open() { is_open_ = true; }

private:
    std::atomic<bool> is_open_{false};

public:
    sycl::event event;
};

// A rank with a queue, and device memory for two blocks.
struct member {
    member(const ccl::communicator& joined, const sycl::property_list& properties)
        : comm(joined),
          queue(comm.get_context().get_native(), comm.get_device().get_native(), properties),
          stream(ccl::create_stream(queue)),
          data(sycl::malloc_device<int>(2 * COUNT, queue)) {
        queue.memcpy(data, ints(2 * COUNT, comm.rank() + 1).data(), 2 * COUNT * sizeof(int)).wait();
    }
    member(const member&) = delete;
    ~member() { sycl::free(data, queue); }

    ccl::event sum(const std::vector<ccl::event>& deps = {}) {
        return ccl::allreduce(data, data, COUNT, reduction::sum, comm, stream, ccl::default_allreduce_attr,
                              deps);
    }

    // It waits for nothing, unless the library holds the queue back.
    bool holds(int value, std::size_t block = 0) {
        ints seen(COUNT);
        // In DPC++ 2025.3, queue::memcpy can overtake a barrier that waits for a host task.
        const auto read = [&](sycl::handler& commands) {
            commands.memcpy(seen.data(), data + block * COUNT, COUNT * sizeof(int));
        };
        queue.submit(read).wait();
        return seen == ints(COUNT, value);
    }

    ccl::communicator comm;
    sycl::queue queue;
    ccl::stream stream;
    int* data;
};

// One thread drives both ranks, which only calls that return at once allow.
void on_both_kinds_of_queue(void (*body)(member&, member&)) {
    const sycl::queue any;
    const ccl::device device = ccl::create_device(any.get_device());
    const auto comms = ccl::create_communicators(
        2, {{0, device}, {1, device}}, ccl::create_context(any.get_context()), ccl::create_main_kvs());
    for (const auto& properties :
         {sycl::property_list{sycl::property::queue::in_order()}, sycl::property_list{}}) {
        member first(comms[0], properties), second(comms[1], properties);
        body(first, second);
        first.queue.wait();
        second.queue.wait();
    }
}

}  // namespace

TEST(native_objects_come_back) {
    const sycl::queue queue;
    CHECK(ccl::create_stream(queue).get_native() == queue);
    CHECK(ccl::create_device(queue.get_device()).get_native() == queue.get_device());
    CHECK(ccl::create_context(queue.get_context()).get_native() == queue.get_context());
    CHECK(ccl::get_library_version().cl_backend_name == "DPCPP");
}

TEST(a_call_is_in_order_with_its_queue_even_if_its_event_is_dropped) {
    on_both_kinds_of_queue([](member& first, member& second) {
        const ints late(COUNT, 40);
        gate before(first.queue);
        first.queue.memcpy(first.data, late.data(), COUNT * sizeof(int), before.event);
        first.sum();
        const ccl::event summed = second.sum();
        CHECK(!summed.test());
        before.open();
        CHECK(first.holds(42));
        summed.wait();
        CHECK(summed.test() && second.holds(42));
    });
}

TEST(events_order_work_between_queues) {
    on_both_kinds_of_queue([](member& first, member& second) {
        sycl::queue other(first.queue.get_context(), first.queue.get_device());
        const ints late(COUNT, 40);
        ints seen(COUNT);
        gate before(other);
        const auto written =
            ccl::create_event(other.memcpy(first.data, late.data(), COUNT * sizeof(int), before.event));
        const ccl::event summed = first.sum({written});
        sum_without_sycl(second.data, COUNT, second.comm, second.stream).get_native();
        sycl::event read = other.memcpy(seen.data(), first.data, COUNT * sizeof(int), summed.get_native());
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        CHECK(!written.test() && !summed.test());
        before.open();
        read.wait();
        CHECK(seen == ints(COUNT, 42) && written.test());
    });
}

TEST(a_call_on_the_host_waits_for_one_on_a_queue) {
    on_both_kinds_of_queue([](member& first, member& second) {
        const std::vector<ccl::event> summed = {first.sum(), second.sum()};
        const ccl::event met = ccl::barrier(first.comm, summed);
        CHECK(summed[0].test() && summed[1].test());
        ccl::barrier(second.comm).wait();
    });
}

TEST(a_group_is_queued_at_its_end) {
    on_both_kinds_of_queue([](member& first, member& second) {
        for (member* own : {&first, &second}) {
            const int peer = 1 - own->comm.rank();
            ccl::group_start();
            ccl::send(own->data, COUNT, peer, own->comm, own->stream);
            const ccl::event received = ccl::recv(own->data + COUNT, COUNT, peer, own->comm, own->stream);
            CHECK_THROWS(ccl::exception, "starts at ccl::group_end()", received.get_native());
            ccl::group_end();
            if (own == &second) received.get_native().wait();
        }
        CHECK(first.holds(2, 1) && second.holds(1, 1));
    });
}

TEST(an_input_that_is_overwritten_is_copied_in_order) {
    on_both_kinds_of_queue([](member& first, member& second) {
        const ints late(COUNT, 40);
        gate before(first.queue);
        first.queue.memcpy(first.data, late.data(), COUNT * sizeof(int), before.event);
        const ccl::event events[] = {
            ccl::alltoallv(first.data, {0, COUNT}, first.data, {0, 2 * COUNT}, first.comm, first.stream),
            ccl::alltoallv(second.data, {2 * COUNT, 0}, second.data, {COUNT, 0}, second.comm, second.stream)};
        before.open();
        for (const auto& event : events) event.wait();
        CHECK(first.holds(2) && first.holds(2, 1) && second.holds(40));
    });
}

TEST(a_failed_call_throws_and_stops_its_queue_until_an_abort) {
    on_both_kinds_of_queue([](member& first, member& second) {
        if (first.queue.is_in_order()) {
            CHECK_THROWS(ccl::invalid_argument, "peer 2",
                         ccl::send(first.data, 1, 2, first.comm, first.stream));
            return;
        }
        const ccl::event stranded = first.sum();
        CHECK(oxcclCommInterrupt(second.comm.handle()) == onecclSuccess);
        CHECK_THROWS(ccl::exception, "rank 1 ", stranded.wait());
        const auto status = stranded.get_native().get_info<sycl::info::event::command_execution_status>();
        CHECK(status != sycl::info::event_command_status::complete);
        CHECK(oxcclCommInterrupt(first.comm.handle()) == onecclSuccess);
        stranded.get_native().wait();
    });
}
