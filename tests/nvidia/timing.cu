// Times an in-place all-reduce of floats between two processes on GPU 0, through NCCL's API, with whichever
// libnccl.so.2 the loader finds. A call's time runs until its stream has finished, on the slower rank.
//
//   timing BYTES...
//
// Each line has the bytes, and the median in microseconds of: a call; a call with a kernel before it that
// writes its input; and a copy on the device that reads and writes as many bytes as the call must.

#include <cuda_runtime.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#define CHECK(call) \
    do { \
        if (const int code = (call)) { \
            std::fprintf(stderr, "%s failed with %d\n", #call, code); \
            std::exit(1); \
        } \
    } while (0)

constexpr int RANKS = 2, MAX_CALLS = 300, WARM_UP = 3;
constexpr double MICROSECONDS_A_CELL = 3e5;

struct Shared {
    ncclUniqueId id;
    std::atomic<int> arrivals;
    double times[RANKS];
};

static Shared *shared;
static int rank;

static void barrier() {
    static int expected;
    expected += RANKS;
    for (shared->arrivals++; shared->arrivals < expected;) {}
}

__global__ void fill(float *values, size_t count, float value) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) values[i] = value;
}

static double median_time(cudaStream_t stream, const std::function<void()> &work) {
    std::vector<double> times;
    for (double total = 0; times.size() < WARM_UP + 3 || (total < MICROSECONDS_A_CELL && times.size() < MAX_CALLS);) {
        barrier();
        const auto start = std::chrono::steady_clock::now();
        work();
        CHECK(cudaStreamSynchronize(stream));
        shared->times[rank] = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
        barrier();
        times.push_back(*std::max_element(shared->times, shared->times + RANKS));
        total += times.size() > WARM_UP ? times.back() : 0;
    }
    std::sort(times.begin() + WARM_UP, times.end());
    return times[(WARM_UP + times.size()) / 2];
}

static void measure(ncclComm_t comm, cudaStream_t stream, size_t bytes) {
    const size_t count = bytes / sizeof(float);
    float *values, *spare, ends[2];
    CHECK(cudaMalloc(&values, bytes));
    CHECK(cudaMalloc(&spare, 2 * RANKS * bytes));
    const auto produce = [&] { fill<<<std::min<size_t>(count / 256 + 1, 4096), 256, 0, stream>>>(values, count, 1.5f + rank); };
    const auto sum = [&] { CHECK(ncclAllReduce(values, values, count, ncclFloat, ncclSum, comm, stream)); };

    const double produced = median_time(stream, [&] { produce(), sum(); });
    CHECK(cudaMemcpy(ends, values, sizeof(float), cudaMemcpyDefault));
    CHECK(cudaMemcpy(ends + 1, values + count - 1, sizeof(float), cudaMemcpyDefault));
    CHECK(ends[0] != 4 || ends[1] != 4);
    const double alone = median_time(stream, sum);
    const double copy = median_time(stream, [&] {
        if (rank == 0) CHECK(cudaMemcpyAsync(spare, spare + RANKS * count, RANKS * bytes, cudaMemcpyDefault, stream));
    });
    if (rank == 0) std::printf("%zu %.1f %.1f %.1f\n", bytes, alone, produced, copy), std::fflush(stdout);
    CHECK(cudaFree(spare));
    CHECK(cudaFree(values));
}

int main(int argc, char **argv) {
    shared = static_cast<Shared *>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    CHECK(shared == MAP_FAILED);
    rank = fork() == 0;
    alarm(60);
    // NVIDIA's library refuses two ranks on one GPU unless they claim different hosts. Ours ignores this.
    setenv("NCCL_HOSTID", rank == 0 ? "first" : "second", 1);
    if (rank == 0) CHECK(ncclGetUniqueId(&shared->id));
    barrier();

    ncclComm_t comm;
    cudaStream_t stream;
    CHECK(cudaSetDevice(0));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(ncclCommInitRank(&comm, RANKS, shared->id, rank));
    for (int i = 1; i < argc; i++) measure(comm, stream, std::strtoull(argv[i], nullptr, 10));
    CHECK(ncclCommDestroy(comm));
    int status = 0;
    if (rank == 0) wait(&status);
    return status != 0;
}
