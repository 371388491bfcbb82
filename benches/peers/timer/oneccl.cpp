// The timer's calls through oneCCL's C++ API. A failure throws, and so ends the process.
#include <cstring>
#include <oneapi/ccl.hpp>
#include <optional>
#include <vector>

#include "timer.h"

namespace {

std::optional<ccl::communicator> comm;

bool write_note(void* note) {
    const ccl::kvs::address_type address = ccl::create_main_kvs()->get_address();
    std::memcpy(note, address.data(), address.size());
    return true;
}

bool join(int rank, int ranks, const void* note) {
    ccl::kvs::address_type address;
    std::memcpy(address.data(), note, address.size());
    comm = ccl::create_communicator(ranks, rank, ccl::create_kvs(address));
    return true;
}

void leave() { comm.reset(); }

Outcome call(Call* call) {
    static std::vector<size_t> counts;
    float *in = call->input, *out = call->output;
    const size_t count = call->count;
    const int rank = call->rank, ranks = call->ranks, peer = rank ^ 1;
    const auto sum = ccl::reduction::sum;
    switch (call->kind) {
    case ALL_REDUCE: ccl::allreduce(in, out, count, sum, *comm).wait(); break;
    case ALL_GATHER: ccl::allgather(in, out, count, *comm).wait(); break;
    case REDUCE_SCATTER: ccl::reduce_scatter(in, out, count, sum, *comm).wait(); break;
    case ALL_TO_ALL: ccl::alltoall(in, out, count, *comm).wait(); break;
    case BROADCAST: ccl::broadcast(out, count, 0, *comm).wait(); break;
    case REDUCE: ccl::reduce(in, out, count, sum, 0, *comm).wait(); break;
    case BARRIER: ccl::barrier(*comm).wait(); break;
    case ALL_GATHER_V:
        counts.assign(ranks, count);
        ccl::allgatherv(in, count, out, counts, *comm).wait();
        break;
    case ALL_TO_ALL_V:
        counts.assign(ranks, count);
        ccl::alltoallv(in, counts, out, counts, *comm).wait();
        break;
    case ROUND_TRIP:
        if (peer == ranks) break;
        if (rank < peer) ccl::send(in, count, peer, *comm).wait();
        ccl::recv(out, count, peer, *comm).wait();
        if (rank > peer) ccl::send(in, count, peer, *comm).wait();
        break;
    case SHIFT:
        ccl::group_start();
        ccl::recv(out, count, (rank + ranks - 1) % ranks, *comm);
        ccl::send(in, count, (rank + 1) % ranks, *comm);
        ccl::group_end();
        break;
    case SPLIT: comm->split(rank % 2, 0); break;
    default: return UNSUPPORTED;
    }
    return DONE;
}

}  // namespace

extern "C" const Interface timed_interface = {write_note, join, call, leave, nullptr};
