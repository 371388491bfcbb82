// Averages a gradient over all ranks, between two kernels, with no wait until the end.
//
//   icpx -fsycl all_reduce.cpp -I PREFIX/include -L PREFIX/lib -Wl,-rpath,PREFIX/lib -lccl -o all_reduce
//   oxccl run -n 2 -- ./all_reduce
#include <oxccl.h>
#include <sycl/sycl.hpp>

#include <cstdio>

int main() {
    onecclComm_t comm;
    int rank, size;
    // The library logs the cause of any failure.
    if (oxcclCommInitFromEnv(&comm) || onecclCommUserRank(comm, &rank) || onecclCommCount(comm, &size))
        return 1;

    // Ranks share devices if there are too few.
    auto devices = sycl::platform().get_devices();
    sycl::queue queue(devices[rank % devices.size()], sycl::property::queue::in_order());

    constexpr size_t COUNT = 1 << 20;
    float *gradient = sycl::malloc_device<float>(COUNT, queue);
    float *weights = sycl::malloc_shared<float>(COUNT, queue);

    queue.parallel_for(COUNT, [=](sycl::id<1> i) { gradient[i] = 2.0f * rank; });
    if (onecclAllReduce(gradient, gradient, COUNT, onecclFloat32, onecclAvg, comm, &queue))
        return 1;
    queue.parallel_for(COUNT, [=](sycl::id<1> i) { weights[i] = 100.0f - gradient[i]; });
    queue.wait();

    // After a failed call the queue would not have gone on, and the library would have ended the process.
    float weight = weights[COUNT - 1];
    printf("rank %d: each weight is %g\n", rank, weight);

    sycl::free(gradient, queue);
    sycl::free(weights, queue);
    return onecclCommDestroy(comm) || weight != 100.0f - (size - 1);
}
