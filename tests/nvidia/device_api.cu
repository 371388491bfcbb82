// Tests and times <oxccl/device.hpp> on GPU 0. cuda.sh compiles it beside the headers that it includes.
//
//   device_api [threads N]       the cases that SYCL runs too
//   device_api time LIBNCCL      on two ranks; it fails if a time misses its goal

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <oxccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "all_reduce_rms_norm.cuh"
#include "check.hpp"
#include "nccl.h"

#define KERNEL __device__
#define CUDA(call) \
    do { \
        if (const int code = (call)) fprintf(stderr, #call " failed with %d\n", code), _exit(1); \
    } while (0)

template <typename Body> __global__ void run_block(Body body) { body(oxccl::device::Block()); }

class Gpu {
  public:
    explicit Gpu(int) {
        CUDA(cudaStreamCreateWithFlags(&raw, cudaStreamNonBlocking));
        CUDA(oxcclStreamFromCuda(&wrapped, raw));
    }

    void *stream() { return wrapped; }
    void finish() { CUDA(cudaStreamSynchronize(raw)); }
    template <typename Body> void launch(Body body) { run_block<<<1, 256, 0, raw>>>(body); }

    void *allocate(size_t bytes) {
        void *memory;
        CUDA(cudaMalloc(&memory, bytes));
        return memory;
    }

    void *allocate_pinned(size_t bytes) {
        void *memory;
        CUDA(cudaMallocHost(&memory, bytes));
        return memory;
    }

    void copy(void *to, const void *from, size_t bytes) {
        CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, raw));
        finish();
    }

    cudaStream_t raw;
    void *wrapped;
};

#include "cases.hpp"

using Bf16 = __nv_bfloat16;
using Fused = AllReduceRmsNorm<Bf16>;

constexpr int CALLS = 100;
constexpr double LATENCY_GOAL = 3, RATIO_GOAL = 1.5;

// The slowest rank's microseconds for a call, in the best of a few replays of a graph.
static double time_in_graph(Rank &r, const std::function<void()> &call) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    cudaEvent_t start, end;
    CUDA(cudaStreamBeginCapture(r.gpu.raw, cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < CALLS; i++) call();
    CUDA(cudaStreamEndCapture(r.gpu.raw, &graph));
    CUDA(cudaGraphInstantiate(&replay, graph, 0));
    CUDA(cudaEventCreate(&start));
    CUDA(cudaEventCreate(&end));
    float best = 1e9, milliseconds;
    for (int run = 0; run < 5; run++) {
        r.meet();
        CUDA(cudaEventRecord(start, r.gpu.raw));
        CUDA(cudaGraphLaunch(replay, r.gpu.raw));
        CUDA(cudaEventRecord(end, r.gpu.raw));
        r.gpu.finish();
        CUDA(cudaEventElapsedTime(&milliseconds, start, end));
        OK(onecclAllReduce(&milliseconds, &milliseconds, 1, onecclFloat32, onecclMax, r.comm, nullptr));
        best = std::min(best, milliseconds);
    }
    CUDA(cudaGraphExecDestroy(replay));
    CUDA(cudaGraphDestroy(graph));
    return best * 1000 / CALLS;
}

constexpr int TRIPS = 100;

// Each rank returns the number that it has been sent, plus 1.
__global__ void ping_pong(onecclDevComm_t comm, onecclWindow_t window, int *cells) {
    const dev::Thread thread;
    const int rank = dev::rank(comm), peer = 1 - rank;
    for (int trip = 0; trip < TRIPS; trip++) {
        if (rank == 1 && !dev::wait(thread, comm, peer)) return;
        cells[0] = cells[1] + 1;
        dev::put(thread, comm, peer, window, sizeof(int), window, 0, sizeof(int));
        dev::signal(thread, comm, peer);
        if (rank == 0 && !dev::wait(thread, comm, peer)) return;
    }
}

static bool time_latency(Rank &r) {
    Buffer<int> cells(r, 2);
    const double trips = time_in_graph(r, [&] { ping_pong<<<1, 1, 0, r.gpu.raw>>>(r.kernels, cells.window, cells.data); });
    CHECK(cells.read()[1] == 5 * CALLS * TRIPS * 2 - r.rank);
    if (r.rank == 0) printf("a put and a signal: %.2f us one way\n", trips / TRIPS / 2);
    return trips / TRIPS / 2 < LATENCY_GOAL;
}

// What follows an all-reduce that is not fused. A block has a token.
__global__ void __launch_bounds__(1024, 1) add_rms_norm(const Fused::Pack *sums, const Fused layer) {
    const int packs = layer.hidden / 8, row = blockIdx.x * packs;
    Fused::Pack *state = reinterpret_cast<Fused::Pack *>(layer.residual) + row;
    float squares = 0;
    for (int at = threadIdx.x; at < packs; at += blockDim.x) {
        Fused::Pack pack = state[at], sum = sums[row + at];
        for (int lane = 0; lane < 8; lane++) {
            pack.lanes[lane] = float(pack.lanes[lane]) + float(sum.lanes[lane]);
            squares += float(pack.lanes[lane]) * float(pack.lanes[lane]);
        }
        state[at] = pack;
    }
    const float scale = rsqrtf(sum_over_block(squares) / layer.hidden + layer.epsilon);
    for (int at = threadIdx.x; at < packs; at += blockDim.x) {
        Fused::Pack pack = state[at], weights = reinterpret_cast<const Fused::Pack *>(layer.weight)[at];
        for (int lane = 0; lane < 8; lane++) pack.lanes[lane] = float(pack.lanes[lane]) * scale * float(weights.lanes[lane]);
        reinterpret_cast<Fused::Pack *>(layer.output)[row + at] = pack;
    }
}

#define NCCL(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))

static bool time_fused(Rank &r, void *library, ncclComm_t nccl, int tokens, int hidden) {
    const int count = tokens * hidden, threads = hidden / 8;
    Buffer<Bf16> input(r, count), sums(r, count), residual(r, count), output(r, count), weight(r, hidden);
    Buffer<unsigned> turns(r, tokens);
    input.write(inputs_of<Bf16>(r.rank, 0, count)), weight.write(weights_of<Bf16>(hidden));
    Fused layer = {r.kernels, nullptr, turns.data, input.data, weight.data, residual.data, output.data, tokens, hidden, 1e-5f};
    layer.inbox = Buffer<char>(r, layer.inbox_bytes(r.size)).window;
    const std::function<void()> ways[] = {
        [&] { all_reduce_rms_norm<<<tokens, threads, 0, r.gpu.raw>>>(layer); },
        [&] {
            CUDA(NCCL(ncclAllReduce)(input.data, sums.data, count, ncclBfloat16, ncclSum, nccl, r.gpu.raw));
            add_rms_norm<<<tokens, threads, 0, r.gpu.raw>>>(reinterpret_cast<Fused::Pack *>(sums.data), layer);
        }};
    double times[2];
    for (int way : {0, 1}) {
        residual.write(std::vector<Bf16>(count)), output.write(std::vector<Bf16>(count));
        ways[way]();
        CHECK(is_right(output.read(), r.size, 1, hidden, layer.epsilon));
        times[way] = time_in_graph(r, ways[way]);
    }
    if (r.rank == 0)
        printf("%2d tokens of %d: fused %.1f us, apart %.1f us, ratio %.2f\n", tokens, hidden, times[0], times[1],
               times[1] / times[0]);
    return times[1] / times[0] >= RATIO_GOAL;
}

static void time_all(Rank &r, const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    ncclUniqueId id;
    ncclComm_t nccl;
    CHECK(library && r.size == 2);
    if (r.rank == 0) CUDA(NCCL(ncclGetUniqueId)(&id));
    OK(onecclBroadcast(&id, &id, sizeof id, onecclUint8, 0, r.comm, nullptr));
    CUDA(NCCL(ncclCommInitRank)(&nccl, r.size, id, r.rank));
    r.create(0, 1);
    bool meets_goals = time_latency(r);
    for (int hidden : {4096, 8192})
        for (int tokens : {1, 8, 32}) meets_goals &= time_fused(r, library, nccl, tokens, hidden);
    CUDA(NCCL(ncclCommDestroy)(nccl));
    fflush(stdout);
    r.meet();
    CHECK(meets_goals);
}

int main(int, char **words) {
    on_ranks(words, [](Rank &r, char **rest) { rest[0] ? time_all(r, rest[1]) : all_cases(r); });
}
