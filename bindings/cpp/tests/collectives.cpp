// What each call computes.
#include "harness.hpp"

using ccl::datatype;
using ccl::reduction;

// The maximum tells signed from unsigned, and the second element tells the width.
template <class T>
static void check_type(const ccl::communicator& comm, int rank, datatype dtype, T low, T high) {
    CHECK(ccl::native_type_info<T>::dtype == dtype && ccl::get_datatype_size(dtype) == sizeof(T));
    const T input[] = {rank ? low : high, rank ? high : low, high};
    T output[] = {low, low, low};
    ccl::allreduce(input, output, 2, reduction::max, comm).wait();
    CHECK(output[0] == high && output[1] == high && output[2] == low);
}

template <class T>
static void check_integer(const ccl::communicator& comm, int rank, datatype dtype) {
    check_type(comm, rank, dtype, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
}

TEST(each_element_type_is_its_own) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        check_integer<std::int8_t>(comm, rank, datatype::int8);
        check_type<std::uint8_t>(comm, rank, datatype::uint8, 1, 200);
        check_integer<std::int16_t>(comm, rank, datatype::int16);
        check_integer<std::uint16_t>(comm, rank, datatype::uint16);
        check_integer<std::int32_t>(comm, rank, datatype::int32);
        check_integer<std::uint32_t>(comm, rank, datatype::uint32);
        check_integer<std::int64_t>(comm, rank, datatype::int64);
        check_integer<long long>(comm, rank, datatype::int64);
        check_integer<std::uint64_t>(comm, rank, datatype::uint64);
        check_type(comm, rank, datatype::float32, -2.0f, -1.0f);
        check_type(comm, rank, datatype::float64, -2.0, -1.0);
        ccl::float16 half(0x3c00);
        ccl::bfloat16 brain(0x3f80);
        ccl::allreduce(&half, &half, 1, reduction::sum, comm).wait();
        ccl::allreduce(&brain, &brain, 1, reduction::sum, comm).wait();
        CHECK(half == ccl::float16(0x4000) && brain.get_data() == 0x4000);
    });
}

TEST(each_reduction_is_its_own) {
    on_ranks(3, [](const ccl::communicator& comm, int rank) {
        const int input = 2 + 3 * rank;
        const auto reduced = [&](reduction rtype) -> int {
            int as_in_oneccl = 0, as_specified = 0;
            ccl::allreduce(&input, &as_in_oneccl, 1, datatype::int32, rtype, comm).wait();
            ccl::allreduce(&input, &as_specified, 1, rtype, datatype::int32, comm).wait();
            CHECK(as_in_oneccl == as_specified);
            return as_specified;
        };
        CHECK(reduced(reduction::sum) == 15 && reduced(reduction::prod) == 80 &&
              reduced(reduction::avg) == 5);
        CHECK(reduced(reduction::min) == 2 && reduced(reduction::max) == 8);
        CHECK_THROWS(ccl::unsupported, "custom", reduced(reduction::custom));
    });
}

TEST(a_pre_multiplied_sum_reads_its_scalar_once_or_for_each_call) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        using residence = ccl::scalar_residence_type;
        float scalar = 1, input = rank ? 1.0f : 2.0f, output = 0;
        reduction fixed{}, live{};
        ccl::reduction_create_pre_mul_sum(&live, &scalar, datatype::float32, residence::scalar_device, comm);
        scalar = 2;
        ccl::reduction_create_pre_mul_sum(&fixed, &scalar, datatype::float32,
                                          residence::scalar_host_immediate, comm);
        scalar = 10;
        ccl::allreduce(&input, &output, 1, fixed, comm).wait();
        CHECK(output == 6);
        const auto pending = ccl::allreduce(&input, &output, 1, live, comm);
        ccl::reduction_destroy(live, comm);
        pending.wait();
        CHECK(output == 30);
        CHECK_THROWS(ccl::invalid_argument, "reduction op", ccl::allreduce(&input, &output, 1, live, comm));
    });
}

TEST(reduce_and_broadcast_have_a_root) {
    on_ranks(3, [](const ccl::communicator& comm, int rank) {
        const ints input = {rank, 10};
        ints output = {-1, -1};
        ccl::reduce(input.data(), output.data(), 2, reduction::sum, 1, comm).wait();
        CHECK(output == (rank == 1 ? ints{3, 30} : ints{-1, -1}));
        ccl::broadcast(output.data(), 2, 1, comm).wait();
        CHECK(output == ints{3, 30});
        ccl::broadcast(input.data(), output.data(), 2, 2, comm).wait();
        CHECK(output == ints{2, 10});
        output = input;
        ccl::broadcast(output.data(), 2, datatype::int32, 0, comm).wait();
        CHECK(output == ints{0, 10});
    });
}

TEST(reduce_scatter_works_apart_in_place_and_from_one_address) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        const ints input = {1, 2, 3 + rank, 4}, expected = rank ? ints{7, 8} : ints{2, 4};
        ints output(2);
        ccl::reduce_scatter(input.data(), output.data(), 2, reduction::sum, comm).wait();
        CHECK(output == expected);
        for (const int offset : {2 * rank, 0}) {
            ints both = input;
            ccl::reduce_scatter(both.data(), both.data() + offset, 2, reduction::sum, comm).wait();
            CHECK(ints(both.data() + offset, both.data() + offset + 2) == expected);
        }
    });
}

TEST(gathers_put_blocks_in_rank_order) {
    on_ranks(3, [](const ccl::communicator& comm, int rank) {
        const ints input(2, rank + 1);
        ints output(3);
        ccl::allgather(input.data(), output.data(), 1, comm).wait();
        CHECK(output == ints{1, 2, 3});

        const sizes counts = {1, 0, 2};
        const std::size_t own = counts[static_cast<std::size_t>(rank)];
        ccl::allgatherv(input.data(), own, output.data(), counts, comm).wait();
        CHECK(output == ints{1, 3, 3});

        output = rank == 0 ? ints{7, 0, 0} : ints{0, 8, 9};
        ccl::allgatherv(output.data(), own, output.data(), counts, comm).wait();
        CHECK(output == ints{7, 8, 9});

        const std::vector<int*> apart = {&output[2], nullptr, &output[0]};
        ccl::allgatherv(input.data(), own, apart, counts, comm).wait();
        CHECK(output == ints{3, 3, 1});
    });
}

TEST(all_to_all_deals_blocks) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        const ints input = {10 * rank, 10 * rank + 1, 10 * rank + 2};
        ints output(3, -1);
        ccl::alltoall(input.data(), output.data(), 1, comm).wait();
        CHECK(output == ints{rank, 10 + rank, -1});

        const sizes sent = rank ? sizes{1, 1} : sizes{1, 2}, received = rank ? sizes{2, 1} : sizes{1, 1};
        ccl::alltoallv(input.data(), sent, output.data(), received, comm).wait();
        CHECK(output == (rank ? ints{1, 2, 11} : ints{0, 10, -1}));
    });
}

TEST(alltoallv_can_pass_one_buffer_round_a_ring) {
    on_ranks(3, [](const ccl::communicator& comm, int rank) {
        ints both(1 << 20, rank);
        sizes sent(3), received(3);
        sent[static_cast<std::size_t>(rank + 1) % 3] = received[static_cast<std::size_t>(rank + 2) % 3] =
            both.size();
        ccl::alltoallv(both.data(), sent, both.data(), received, comm).wait();
        CHECK(both == ints(both.size(), (rank + 2) % 3));
    });
}

TEST(counts_that_do_not_fit_are_refused) {
    on_ranks(2, [](const ccl::communicator& comm, int) {
        int input[2] = {}, output[4];
        const std::vector<int*> too_few = {output};
        CHECK_THROWS(ccl::invalid_argument, "a count for each", ccl::allgatherv(input, 1, output, {1}, comm));
        CHECK_THROWS(ccl::invalid_argument, "send_count", ccl::allgatherv(input, 1, output, {2, 2}, comm));
        CHECK_THROWS(ccl::invalid_argument, "a buffer for each",
                     ccl::allgatherv(input, 1, too_few, {1, 1}, comm));
        CHECK_THROWS(ccl::invalid_argument, "for each rank",
                     ccl::alltoallv(input, {1, 1}, output, {1}, comm));
        CHECK_THROWS(ccl::invalid_argument, "root 2 is not among the 2 ranks",
                     ccl::broadcast(input, 1, 2, comm));
        CHECK_THROWS(ccl::invalid_argument, "99 is not", ccl::get_datatype_size(static_cast<datatype>(99)));
        CHECK(sum_of(1, comm) == 2);
    });
}

TEST(a_refused_call_keeps_its_place) {
    on_ranks(2, [](const ccl::communicator& comm, int rank) {
        int input = 0, output[2];
        if (rank == 0)
            CHECK_THROWS(ccl::invalid_argument, "count", ccl::allgatherv(&input, 1, output, {1}, comm));
        CHECK_THROWS(ccl::exception, "rank 0 made a call with an invalid argument",
                     ccl::allgatherv(&input, 1, output, {1, 1}, comm).wait());
    });
}
