// When calls start and end: events, dependencies, groups and attributes.
#include <atomic>
#include <chrono>

#include "harness.hpp"

using ccl::reduction;
using id = ccl::operation_attr_id;

static void sleep_briefly() { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }

TEST(a_call_returns_before_its_peer_has_come) {
    const auto comms = two_ranks();
    int values[] = {1, 2};
    const auto first = ccl::allreduce(&values[0], &values[0], 1, reduction::sum, comms[0]);
    CHECK(!first.test());
    CHECK_THROWS(ccl::exception, "no SYCL object", first.get_native());
    // This needs rank 0 to go on in the background.
    ccl::allreduce(&values[1], &values[1], 1, reduction::sum, comms[1]).wait();
    while (!first.test()) std::this_thread::yield();
    in_threads(2, [&](int) { first.wait(); });
    CHECK(values[0] == 3 && values[1] == 3 && first.test() && ccl::event().test());
}

TEST(a_dropped_event_and_a_synchronous_call_wait) {
    std::atomic<int> arrivals(0);
    on_ranks(2, [&](const ccl::communicator& comm, int rank) {
        const auto arrive = [&] {
            if (rank == 0) return;
            sleep_briefly();
            ++arrivals;
        };
        arrive();
        ccl::barrier(comm);
        CHECK(arrivals >= 1);
        arrive();
        const auto attr = ccl::create_operation_attr<ccl::barrier_attr>(ccl::attr_val<id::synchronous>(true));
        const auto kept = ccl::barrier(comm, attr);
        CHECK(arrivals == 2);
    });
}

TEST(a_call_follows_its_dependencies) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        int value = rank ? 0 : 7;
        if (rank == 0) sleep_briefly();
        std::vector<ccl::event> before;
        before.push_back(rank ? ccl::recv(&value, 1, 0, comm) : ccl::send(&value, 1, 1, comm));
        ccl::allreduce(&value, &value, 1, reduction::sum, comm, ccl::create_stream(), {}, before).wait();
        CHECK(value == 14);
    });
}

TEST(an_input_is_copied_only_after_its_dependencies) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        int values[] = {1, 10};
        if (rank == 0) sleep_briefly();
        std::vector<ccl::event> before;
        before.push_back(ccl::allreduce(values, values, 2, reduction::sum, comm));
        ccl::reduce_scatter(values, values, 1, reduction::sum, comm, before).wait();
        CHECK(values[0] == (rank ? 40 : 4));
    });
}

TEST(an_input_is_copied_only_after_the_earlier_collectives_that_write_it) {
    const sizes ones = {1, 1};
    const std::function<ccl::event(const int*, int*, const ccl::communicator&)> writers[] = {
        [](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::allreduce(in, out, 2, reduction::min, comm);
        },
        [](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::reduce(in, out, 2, reduction::min, 1, comm);
        },
        [](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::reduce_scatter(in, out, 2, reduction::min, comm);
        },
        [](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::broadcast(in, out, 2, 0, comm);
        },
        [](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::allgather(in, out, 1, comm);
        },
        [](const int* in, int* out, const ccl::communicator& comm) { return ccl::alltoall(in, out, 1, comm); },
        [&](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::allgatherv(in, 1, out, ones, comm);
        },
        [&](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::allgatherv(in, 1, std::vector<int*>{out, out + 1}, ones, comm);
        },
        [&](const int* in, int* out, const ccl::communicator& comm) {
            return ccl::alltoallv(in, ones, out, ones, comm);
        },
    };
    on_ranks(2, [&](const ccl::communicator& comm, int rank) {
        for (const auto& write : writers) {
            // Only the last element that it writes is in the later call's input.
            const int sevens[] = {7, 7, 7, 7};
            int values[] = {0, 0, 0};
            if (rank == 0) sleep_briefly();
            const auto kept = write(sevens, values, comm);
            const sizes sent = {std::size_t(rank), 0}, received = {0, std::size_t(1 - rank)};
            int got = 0;
            ccl::alltoallv(values + 1, sent, rank ? values + 1 : &got, received, comm).wait();
            CHECK(rank == 1 || got == 7);
        }
    });
}

TEST(a_copy_waits_for_no_other_collective_and_is_refused_if_it_cannot_wait) {
    const auto comms = two_ranks();
    int others[] = {1, 2}, values[2][2] = {{1, 10}, {2, 20}};
    std::vector<ccl::event> kept;
    for (std::size_t rank : {1u, 0u}) {
        kept.push_back(ccl::allreduce(others + rank, others + rank, 1, reduction::sum, comms[rank]));
        kept.push_back(ccl::reduce_scatter(values[rank], values[rank], 1, reduction::sum, comms[rank]));
    }
    kept.clear();
    CHECK(values[0][0] == 3 && values[1][0] == 30);

    ccl::group_start();
    for (std::size_t rank : {1u, 0u}) {
        ccl::allreduce(values[rank], values[rank], 2, reduction::sum, comms[rank]);
    }
    CHECK_THROWS(ccl::invalid_argument, "end the group between them",
                 ccl::reduce_scatter(values[1], values[1], 1, reduction::sum, comms[1]));
    CHECK_THROWS(ccl::exception, "end the group between them", ccl::group_end());
}

TEST(a_chain_of_collectives_does_not_hold_its_caller) {
    const auto comms = two_ranks();
    std::vector<ints> values(2, ints(1 << 18, 1));
    std::vector<ccl::event> last[2];
    for (std::size_t rank = 0; rank < 2; ++rank) {
        int* data = values[rank].data();
        for (int link = 0; link < 3; ++link) {
            last[rank].push_back(ccl::allreduce(data, data, 1 << 18, reduction::sum, comms[rank],
                                                ccl::default_allreduce_attr, last[rank]));
        }
    }
    for (const auto& events : last) events.back().wait();
    CHECK(values == std::vector<ints>(2, ints(1 << 18, 8)));
}

TEST(a_group_starts_at_its_outermost_end) {
    const auto comms = two_ranks();
    const ints long_message(1 << 20, 5);
    ints received(long_message.size());
    ccl::group_start();
    ccl::group_start();
    const auto sent = ccl::send(long_message.data(), long_message.size(), 1, comms[0]);
    ccl::group_end();
    CHECK(!sent.test());
    CHECK_THROWS(ccl::exception, "starts at ccl::group_end()", sent.wait());
    CHECK_THROWS(ccl::exception, "cannot split", comms[0].split(0, 0));
    CHECK_THROWS(ccl::exception, "cannot create", two_ranks());
    ccl::group_end();
    ccl::recv(received.data(), received.size(), 0, comms[1]).wait();
    sent.wait();
    CHECK(received == long_message);
    CHECK_THROWS(ccl::exception, "has no ccl::group_start()", ccl::group_end());
}

TEST(a_group_without_events_waits_and_throws) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        const ints own(1 << 20, rank);
        ints theirs(own.size(), -1);
        ccl::group_start();
        ccl::send(own.data(), own.size(), ccl::datatype::int32, 1 - rank, comm);
        ccl::recv(theirs.data(), theirs.size(), ccl::datatype::int32, 1 - rank, comm);
        ccl::group_end();
        CHECK(theirs == ints(own.size(), 1 - rank));

        ccl::group_start();
        ccl::broadcast(theirs.data(), 1, rank, comm);
        ccl::barrier(comm);
        CHECK_THROWS(ccl::exception, "broadcast", ccl::group_end());
    });
}

TEST(a_failed_call_throws_the_librarys_message_each_time) {
    const auto comms = two_ranks();
    const auto stranded = ccl::barrier(comms[0]);
    CHECK(oxcclCommInterrupt(comms[1].handle()) == onecclSuccess);
    CHECK_THROWS(ccl::exception, "rank 1 ", stranded.wait());
    CHECK_THROWS(std::exception, "rank 1 ", stranded.test());
    CHECK_THROWS(ccl::exception, "rank 1 ", ccl::barrier(comms[0]).wait());
}

TEST(a_group_of_the_c_api_is_refused_and_stays_whole) {
    const auto comm = ccl::create_communicator(1, 0, ccl::create_main_kvs());
    CHECK(onecclGroupStart() == onecclSuccess);
    CHECK_THROWS(ccl::exception, "between onecclGroupStart", ccl::barrier(comm));
    CHECK(onecclGroupEnd() == onecclSuccess);
    CHECK(onecclGroupEnd() == onecclInvalidUsage);
}

TEST(attributes_keep_their_values_and_hints_change_nothing) {
    auto attr = ccl::create_operation_attr<ccl::allreduce_attr>(ccl::attr_val<id::priority>(3));
    CHECK(attr.is_valid<id::priority>() && !attr.is_valid<id::match_id>() && !attr.get<id::to_cache>());
    CHECK(attr.set<id::priority>(4) == 3 && attr.get<id::priority>() == 4);
    attr.set<id::match_id>(ccl::v1::string("tensor"));
    attr.set<id::to_cache, bool>(true);
    attr.set<ccl::allreduce_attr_id::reduction_fn>(nullptr);
    CHECK(attr.get<id::match_id>() == "tensor" && attr.is_valid<ccl::allreduce_attr_id::reduction_fn>());
    on_ranks(2, [&](const ccl::communicator& comm, int) {
        for (int value : {1, 2}) {
            int sum = 0;
            oneapi::ccl::allreduce(&value, &sum, 1, reduction::sum, comm, attr).wait();
            CHECK(sum == 2 * value);
        }
        CHECK_THROWS(ccl::invalid_argument, "at most one stream",
                     ccl::barrier(comm, ccl::stream(), ccl::stream()));
    });
}
