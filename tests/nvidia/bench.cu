// Times NCCL's API on GPU 0, with the given libnccl.so.2. compare.py runs it for two libraries.
//
//   bench LIBRARY threads|processes|hosts RANKS OPERATION,... BYTES,...
//
// With `hosts`, the processes pretend to be on two hosts, and use sockets on the loopback between those.
// BYTES is the longest buffer of a rank. Each line has an operation, the bytes, and the microseconds that a call
// takes in a stream and in a graph. That is the slowest rank's time for calls made back to back, in the best of
// a few runs. Every run has new inputs, and its whole output is checked.

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "nccl.h"

constexpr int MAX_RANKS = 16, TIMED_RUNS = 3, ROOT = 0;
// A rank that takes longer is ended by SIGALRM.
constexpr unsigned SECONDS_TO_START = 30, SECONDS_A_LINE = 10;

[[noreturn]] static void fail(const std::string &message) {
    std::fprintf(stderr, "bench: %s\n", message.c_str());
    _exit(1);  // Handlers at exit would wait for kernels that wait for this rank.
}

#define CHECK(call) \
    do { \
        if (const int code = (call)) fail(#call " failed with " + std::to_string(code)); \
    } while (0)

static void *library;

static void *find(const char *name) {
    void *symbol = dlsym(library, name);
    if (!symbol) fail(dlerror());
    return symbol;
}

#define NCCL(name, ...) \
    do { \
        static const auto name##_ = reinterpret_cast<decltype(&name)>(find(#name)); \
        CHECK(name##_(__VA_ARGS__)); \
    } while (0)

// One rank's arguments. A buffer of `count` elements has a block for each rank.
struct Call {
    int rank, ranks;
    size_t count, block;
    float *input, *output;
    ncclComm_t comm;
    cudaStream_t stream;
};

// Whose input an element of the output comes from.
enum class From { All, Root, EachInTurn, Previous };

struct Operation {
    const char *name;
    From from;
    bool takes_own_block, is_for_root;
    void (*make)(const Call &);
};

static void shift(const Call &c) {
    NCCL(ncclGroupStart);
    NCCL(ncclSend, c.input, c.count, ncclFloat, (c.rank + 1) % c.ranks, c.comm, c.stream);
    NCCL(ncclRecv, c.output, c.count, ncclFloat, (c.rank + c.ranks - 1) % c.ranks, c.comm, c.stream);
    NCCL(ncclGroupEnd);
}

static void send_to_all(const Call &c) {
    NCCL(ncclGroupStart);
    for (int peer = 0; peer < c.ranks; peer++) {
        NCCL(ncclSend, c.input + peer * c.block, c.block, ncclFloat, peer, c.comm, c.stream);
        NCCL(ncclRecv, c.output + peer * c.block, c.block, ncclFloat, peer, c.comm, c.stream);
    }
    NCCL(ncclGroupEnd);
}

#define COLLECTIVE(name, ...) [](const Call &c) { NCCL(name, c.input, c.output, __VA_ARGS__, c.comm, c.stream); }

static const Operation OPERATIONS[] = {
    {"all_reduce", From::All, false, false, COLLECTIVE(ncclAllReduce, c.count, ncclFloat, ncclSum)},
    {"reduce", From::All, false, true, COLLECTIVE(ncclReduce, c.count, ncclFloat, ncclSum, ROOT)},
    {"reduce_scatter", From::All, true, false, COLLECTIVE(ncclReduceScatter, c.block, ncclFloat, ncclSum)},
    {"all_gather", From::EachInTurn, false, false, COLLECTIVE(ncclAllGather, c.block, ncclFloat)},
    {"broadcast", From::Root, false, false, COLLECTIVE(ncclBroadcast, c.count, ncclFloat, ROOT)},
    {"gather", From::EachInTurn, false, true, COLLECTIVE(ncclGather, c.block, ncclFloat, ROOT)},
    {"scatter", From::Root, true, false, COLLECTIVE(ncclScatter, c.block, ncclFloat, ROOT)},
    {"all_to_all", From::EachInTurn, true, false, COLLECTIVE(ncclAlltoAll, c.block, ncclFloat)},
    {"ring_shift", From::Previous, false, false, shift},
    {"send_to_all", From::EachInTurn, true, false, send_to_all},
};

// Small integers, whose sums are exact in any order.
__device__ static float value(int rank, size_t index, unsigned run) {
    return (static_cast<unsigned>(index) * 0x9e3779b1u + rank * 0x85ebca6bu + run * 0xc2b2ae35u) >> 20;
}

#define FOR_EACH(i, count) for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

__global__ void prepare(Call c, unsigned run) {
    FOR_EACH(i, c.count) c.input[i] = value(c.rank, i, run), c.output[i] = -1;
}

__global__ void verify(Call c, From from, bool takes_own_block, unsigned run, int *is_wrong) {
    const bool has_blocks = from == From::EachInTurn;
    FOR_EACH(i, takes_own_block && !has_blocks ? c.block : c.count) {
        const size_t index = (takes_own_block ? c.rank * c.block : 0) + (has_blocks ? i % c.block : i);
        const int source = has_blocks ? i / c.block : from == From::Previous ? (c.rank + c.ranks - 1) % c.ranks : ROOT;
        float expected = 0;
        for (int rank = 0; rank < c.ranks; rank++) {
            if (from == From::All || rank == source) expected += value(rank, index, run);
        }
        if (c.output[i] != expected) *is_wrong = 1;
    }
}

struct Shared {
    ncclUniqueId id;
    std::atomic<long> arrivals;
    double microseconds[MAX_RANKS];
};

class Rank {
  public:
    Rank(Shared &shared, int rank, int ranks, size_t most_bytes) : shared(shared), call{rank, ranks} {
        CHECK(cudaSetDevice(0));
        CHECK(cudaStreamCreateWithFlags(&call.stream, cudaStreamNonBlocking));
        CHECK(cudaMalloc(&call.input, most_bytes));
        CHECK(cudaMalloc(&call.output, most_bytes));
        CHECK(cudaMallocHost(&is_wrong, sizeof *is_wrong));
        *is_wrong = 0;
        if (rank == 0) NCCL(ncclGetUniqueId, &shared.id);
        barrier();
        NCCL(ncclCommInitRank, &call.comm, ranks, shared.id, rank);
    }

    ~Rank() {
        barrier();
        NCCL(ncclCommDestroy, call.comm);
    }

    void measure(const Operation &operation, size_t bytes) {
        alarm(SECONDS_A_LINE);
        call.block = bytes / sizeof(float) / call.ranks;
        call.count = call.block * call.ranks;
        const int calls = std::clamp<size_t>((64 << 20) / bytes, 4, 64);
        const auto make_calls = [&] {
            for (int i = 0; i < calls; i++) operation.make(call);
        };
        const double in_stream = best_time(operation, make_calls);

        cudaGraph_t graph;
        cudaGraphExec_t replayable;
        CHECK(cudaStreamBeginCapture(call.stream, cudaStreamCaptureModeThreadLocal));
        make_calls();
        CHECK(cudaStreamEndCapture(call.stream, &graph));
        CHECK(cudaGraphInstantiateWithFlags(&replayable, graph, 0));
        CHECK(cudaGraphUpload(replayable, call.stream));
        const double in_graph = best_time(operation, [&] { CHECK(cudaGraphLaunch(replayable, call.stream)); });
        CHECK(cudaGraphExecDestroy(replayable));
        CHECK(cudaGraphDestroy(graph));
        barrier();
        if (call.rank == 0) std::printf("%s %zu %.2f %.2f\n", operation.name, bytes, in_stream / calls, in_graph / calls);
    }

  private:
    void barrier() {
        expected_arrivals += call.ranks;
        for (shared.arrivals++; shared.arrivals < expected_arrivals;) std::this_thread::yield();
    }

    // The first run is not timed.
    double best_time(const Operation &operation, const std::function<void()> &work) {
        std::vector<double> times;
        while (times.size() <= TIMED_RUNS) {
            prepare<<<512, 256, 0, call.stream>>>(call, ++run);
            CHECK(cudaStreamSynchronize(call.stream));
            barrier();
            const auto start = std::chrono::steady_clock::now();
            work();
            CHECK(cudaStreamSynchronize(call.stream));
            const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
            shared.microseconds[call.rank] = time.count();
            barrier();
            times.push_back(*std::max_element(shared.microseconds, shared.microseconds + call.ranks));
            if (operation.is_for_root && call.rank != ROOT) continue;
            verify<<<512, 256, 0, call.stream>>>(call, operation.from, operation.takes_own_block, run, is_wrong);
            CHECK(cudaGetLastError());
            CHECK(cudaStreamSynchronize(call.stream));
            if (*is_wrong) {
                fail(std::string(operation.name) + " of " + std::to_string(call.count) + " elements is wrong on rank " +
                     std::to_string(call.rank) + ", in run " + std::to_string(times.size()));
            }
        }
        return *std::min_element(times.begin() + 1, times.end());
    }

    Shared &shared;
    Call call;
    int *is_wrong;
    unsigned run = 0;
    long expected_arrivals = 0;
};

static std::vector<std::string> split(const char *list) {
    std::vector<std::string> items;
    std::istringstream stream(list);
    for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
    return items;
}

static const Operation &operation_named(const std::string &name) {
    for (const Operation &operation : OPERATIONS) {
        if (name == operation.name) return operation;
    }
    fail("there is no operation '" + name + "'");
}

static void run_as_threads(int ranks, const std::function<void(int)> &body) {
    // Loading a kernel lazily waits for running ones, and streams that share a connection wait for each other.
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    std::vector<std::thread> threads;
    for (int rank = 0; rank < ranks; rank++) threads.emplace_back(body, rank);
    for (std::thread &thread : threads) thread.join();
}

static void run_as_processes(int ranks, const std::function<void(int)> &body) {
    for (int rank = 0; rank < ranks; rank++) {
        const pid_t child = fork();
        CHECK(child < 0);
        if (child > 0) continue;
        CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        body(rank);
        std::exit(0);
    }
    for (int status; wait(&status) > 0;) {
        if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM) fail("a rank hangs");
        if (status != 0) fail("a rank ended with wait status " + std::to_string(status));
    }
}

int main(int argc, char **argv) {
    const std::string mode = argc == 6 ? argv[2] : "";
    if (mode != "threads" && mode != "processes" && mode != "hosts") fail("usage: LIBRARY threads|processes|hosts RANKS OPERATION,... BYTES,...");
    const int ranks = std::atoi(argv[3]);
    if (ranks < 1 || ranks > MAX_RANKS) fail("there must be 1 to " + std::to_string(MAX_RANKS) + " ranks");
    std::vector<Operation> operations;
    for (const std::string &name : split(argv[4])) operations.push_back(operation_named(name));
    std::vector<size_t> sizes;
    for (const std::string &size : split(argv[5])) sizes.push_back(std::strtoull(size.c_str(), nullptr, 10));
    if (sizes.empty() || *std::min_element(sizes.begin(), sizes.end()) < ranks * sizeof(float)) {
        fail("each size must hold a float for every rank");
    }

    library = dlopen(argv[1], RTLD_NOW);
    if (!library) fail(dlerror());
    void *shared = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared == MAP_FAILED);
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    (mode == "threads" ? run_as_threads : run_as_processes)(ranks, [&](int index) {
        alarm(SECONDS_TO_START);
        for (const char *name : {"NCCL_HOSTID", "OXCCL_HOST_ID"}) {
            if (mode == "hosts") setenv(name, 2 * index < ranks ? "first" : "second", 1);
        }
        Rank rank(*static_cast<Shared *>(shared), index, ranks, *std::max_element(sizes.begin(), sizes.end()));
        for (const Operation &operation : operations) {
            for (const size_t bytes : sizes) rank.measure(operation, bytes);
        }
    });
}
