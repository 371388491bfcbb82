// Stores, communicators and the version.
#include <mutex>

#include "harness.hpp"

namespace {

struct own_store : ccl::kvs_interface {
    std::vector<char> get(const std::string& key) override {
        std::lock_guard<std::mutex> lock(mutex);
        return records.count(key) ? records[key] : std::vector<char>();
    }

    void set(const std::string& key, const std::vector<char>& data) override {
        std::lock_guard<std::mutex> lock(mutex);
        records[key] = data;
        if (data.empty()) records.erase(key);
    }

    std::mutex mutex;
    std::map<std::string, std::vector<char>> records;
};

struct forwarding_store : ccl::kvs_interface {
    std::vector<char> get(const std::string& key) override { return inner->get(key); }
    void set(const std::string& key, const std::vector<char>& data) override { inner->set(key, data); }

    std::shared_ptr<ccl::kvs> inner = ccl::create_main_kvs();
};

// Two threads make four ranks, then two, then one each.
void check_serves_again(const std::shared_ptr<ccl::kvs_interface>& store) {
    in_threads(2, [&](int thread) {
        const std::map<int, ccl::device> devices = {{thread, {}}, {3 - thread, {}}};
        const auto four = ccl::create_communicators(4, devices, ccl::create_context(), store);
        CHECK(four.size() == 2 && four[0].rank() == thread && four[1].rank() == 3 - thread &&
              four[0].size() == 4);
        in_threads(2, [&](int index) { CHECK(sum_of(1, four[static_cast<std::size_t>(index)]) == 4); });
        const auto two = ccl::create_communicatorExt(2, 1 - thread, ccl::device(), ccl::context(), store);
        CHECK(two.rank() == 1 - thread && sum_of(1, two) == 2);
        CHECK(sum_of(1, ccl::create_communicator(1, 0, store)) == 1);
    });
}

}  // namespace

TEST(every_kind_of_store_serves_several_communicators) {
    check_serves_again(ccl::create_main_kvs());
    check_serves_again(std::make_shared<forwarding_store>());
    const auto store = std::make_shared<own_store>();
    check_serves_again(store);
    CHECK(store->records.empty());
}

TEST(a_wait_for_a_store_times_out) {
    const std::string before = std::getenv("OXCCL_TIMEOUT") ? std::getenv("OXCCL_TIMEOUT") : "";
    setenv("OXCCL_TIMEOUT", "50ms", 1);
    CHECK_THROWS(ccl::exception, "within 50 ms (OXCCL_TIMEOUT)",
                 ccl::create_communicator(2, 1, std::make_shared<own_store>()));
    setenv("OXCCL_TIMEOUT", before.c_str(), 1);
}

TEST(bad_set_up_is_refused) {
    const auto store = ccl::create_main_kvs();
    CHECK(std::max(ccl::kvs::address_max_size, store->get_address().size()) == 256);
    CHECK_THROWS(ccl::invalid_argument, "rank 2 is not among the 2", ccl::create_communicator(2, 2, store));
    CHECK_THROWS(ccl::invalid_argument, "rank 0 is not among the -1", ccl::create_communicator(-1, 0, store));
    CHECK_THROWS(ccl::invalid_argument, "16384",
                 ccl::create_communicator(INT_MAX, 0, std::make_shared<own_store>()));
    CHECK_THROWS(ccl::invalid_argument, "null pointer", ccl::create_communicator(2, 0, nullptr));
    CHECK_THROWS(ccl::invalid_argument, "twice", ccl::create_communicators(2, {{1, {}}, {1, {}}}, {}, store));
    CHECK_THROWS(ccl::invalid_argument, "no ranks", ccl::create_communicators(2, {}, {}, store));
    ccl::kvs::address_type garbage;
    garbage.fill('x');
    CHECK_THROWS(ccl::invalid_argument, "oxccl id", ccl::create_communicator(2, 0, ccl::create_kvs(garbage)));
    CHECK_THROWS(ccl::unsupported, "no records", store->get("key"));
    CHECK_THROWS(ccl::unsupported, "no records", store->set("key", {'x'}));
    const auto fixed_port = ccl::create_kvs_attr(ccl::attr_val<ccl::kvs_attr_id::ip_port>("127.0.0.1_5000"));
    CHECK_THROWS(ccl::unsupported, "ip_port", ccl::create_main_kvs(fixed_port));
}

TEST(a_split_goes_by_colour_and_key) {
    on_ranks(3, [](const ccl::communicator& comm, int rank) {
        const auto reversed = ccl::split_communicator(comm, rank % 2, -rank);
        CHECK(reversed.rank() == (rank == 0) && sum_of(rank, reversed) == (rank == 1 ? 1 : 2));
        const auto colour = ccl::attr_val<ccl::comm_split_attr_id::color>(rank / 2);
        CHECK(comm.split(ccl::preview::create_comm_split_attr(colour)).rank() == rank % 2);
        CHECK_THROWS(ccl::invalid_argument, "no colour", comm.split(ONECCL_SPLIT_NOCOLOR, 0).size());
    });
}

TEST(a_communicator_ends_with_its_last_copy) {
    auto comms = two_ranks();
    const onecclComm_t handle = comms[0].handle();
    {
        const ccl::communicator moved = std::move(comms[0]);
        CHECK_THROWS(ccl::invalid_argument, "moved from", comms[0].rank());
        CHECK_THROWS(ccl::exception, "ccl::device has no SYCL object", moved.get_device().get_native());
        CHECK_THROWS(ccl::exception, "ccl::context has no SYCL object", moved.get_context().get_native());
        CHECK(ccl::communicator(moved).rank() == 0 && onecclCommGetAsyncError(handle) == onecclSuccess);
    }
    CHECK(onecclCommGetAsyncError(handle) == onecclInvalidArgument);
    CHECK_THROWS(ccl::exception, "ccl::stream has no SYCL object", ccl::create_stream().get_native());
}

TEST(the_version_is_that_of_the_headers) {
    ccl::init(ccl::create_init_attr());
    const auto version = ccl::get_library_version();
    CHECK(version.major == CCL_MAJOR_VERSION && version.minor == CCL_MINOR_VERSION);
    CHECK(version.full == std::string("oxccl ") + oxcclGetVersionString() &&
          version.cl_backend_name == "CPU");
}
