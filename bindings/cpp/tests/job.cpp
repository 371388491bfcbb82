// One of two processes that share a store's address through a file: job RANK FILE.
// It makes several communicators from that store, and expects CCL_OP_SYNC to be on.
#include <chrono>
#include <fstream>

#include "harness.hpp"

static std::shared_ptr<ccl::kvs> share_store(int rank, const std::string& path) {
    ccl::kvs::address_type address;
    if (rank != 0) {
        CHECK(std::ifstream(path).read(address.data(), sizeof address));
        return ccl::create_kvs(address);
    }
    const auto store = ccl::create_main_kvs();
    CHECK(std::ofstream(path).write(store->get_address().data(), sizeof address));
    return store;
}

// Its destructor runs after those of the main thread's variables.
static struct last_words {
    ~last_words() { CHECK(sum_of(1, comms.at(0)) == 2); }

    std::vector<ccl::communicator> comms;
} at_exit;

int main(int argc, char** argv) {
    CHECK(argc == 3);
    const int rank = std::atoi(argv[1]);
    const auto store = share_store(rank, argv[2]);
    for (int round = 0; round < 3; ++round) {
        at_exit.comms.push_back(ccl::create_communicator(2, (rank + round) % 2, store));
        if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(50));
        int value = round;
        const auto kept = ccl::allreduce(&value, &value, 1, ccl::reduction::sum, at_exit.comms.back());
        CHECK(value == 2 * round);
    }
}
