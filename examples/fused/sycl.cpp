// Runs AllReduceRmsNorm for a few layers, with a GPU for each rank: oxccl run -n 2 -- ./fused
#include <oxccl.h>

#include <cstdio>
#include <cstdlib>

#include "all_reduce_rms_norm.hpp"
#include "check.hpp"

constexpr int TOKENS = 3, HIDDEN = 4096, COUNT = TOKENS * HIDDEN, LAYERS = 3;
// Level Zero does not promise to run two work-groups at once.
constexpr int BLOCKS = 1, THREADS = 256;

// The library has logged the cause.
static void check(onecclResult_t result) {
    if (result != onecclSuccess)
        exit(1);
}

int main() {
    onecclComm_t comm;
    int rank, size;
    check(oxcclCommInitFromEnv(&comm));
    check(onecclCommUserRank(comm, &rank));
    check(onecclCommCount(comm, &size));
    const auto devices = sycl::platform().get_devices();
    sycl::queue queue(devices[rank % devices.size()], sycl::property::queue::in_order());

    const auto floats = [&](size_t count) { return sycl::malloc_device<float>(count, queue); };
    float *input = floats(COUNT), *weight = floats(HIDDEN);
    AllReduceRmsNorm<float> fused = {};
    fused.turns = sycl::malloc_device<unsigned>(TOKENS, queue);
    fused.input = input, fused.weight = weight, fused.residual = floats(COUNT), fused.output = floats(COUNT);
    fused.tokens = TOKENS, fused.hidden = HIDDEN, fused.epsilon = 1e-5f;
    // The inbox is zeroed before it is registered, after which a peer may write it.
    void *inbox = sycl::malloc_device(fused.inbox_bytes(size), queue);
    queue.memset(inbox, 0, fused.inbox_bytes(size)).wait();
    check(oxcclDevCommCreate(comm, 0, 0, &queue, &fused.comm));
    check(onecclCommWindowRegister(comm, inbox, fused.inbox_bytes(size), &fused.inbox, ONECCL_WINDOW_DEFAULT));
    queue.memset(fused.turns, 0, TOKENS * sizeof(unsigned));
    queue.memset(fused.residual, 0, COUNT * sizeof(float));
    queue.copy(weights_of<float>(HIDDEN).data(), weight, HIDDEN).wait();

    for (int layer = 0; layer < LAYERS; layer++) {
        // A real layer's last matrix product would write this.
        queue.copy(inputs_of<float>(rank, layer, COUNT).data(), input, COUNT).wait();
        queue.parallel_for(sycl::nd_range<1>(BLOCKS * THREADS, THREADS), [=](sycl::nd_item<1> item) {
            fused.run(item.get_group(), item.get_group(0), BLOCKS, [&](float squares) {
                const float total = sycl::reduce_over_group(item.get_group(), squares, sycl::plus<>());
                return sycl::rsqrt(total / fused.hidden + fused.epsilon);
            });
        });
    }
    std::vector<float> output(COUNT);
    queue.copy(fused.output, output.data(), COUNT).wait();
    const bool is_well = is_right(output, size, LAYERS, HIDDEN, fused.epsilon);
    printf("rank %d: the output is %s\n", rank, is_well ? "right" : "wrong");
    check(onecclCommDestroy(comm));
    return !is_well;
}
