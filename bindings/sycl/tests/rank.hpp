// One rank of a SYCL program, and its own kernels.
#pragma once

#include <oxccl.h>
#include <sycl/sycl.hpp>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <thread>

#define CHECK(truth)                                                                                         \
    ((truth) ? (void)0 : (fprintf(stderr, "%s, line %d: not %s\n", __func__, __LINE__, #truth), _exit(1)))
#define OK(call) CHECK((call) == onecclSuccess)
#define FAILS(call, result, cause) CHECK((call) == (result) && strstr(onecclGetLastError(nullptr), cause))

using Kind = sycl::usm::alloc;
constexpr size_t COUNT = 1001;

// Ranks take the devices in turn.
inline thread_local size_t device_index = 0;

inline sycl::device own_device() {
    auto devices = sycl::platform().get_devices();
    return devices[device_index % devices.size()];
}

inline sycl::queue in_order_queue() { return sycl::queue(own_device(), sycl::property::queue::in_order()); }
inline sycl::queue out_of_order_queue() { return sycl::queue(own_device()); }
inline bool is_on_level_zero() { return own_device().get_backend() == sycl::backend::ext_oneapi_level_zero; }

// Long enough that a call which did not wait would be seen.
inline void dawdle() { std::this_thread::sleep_for(std::chrono::milliseconds(30)); }

// USM that starts inside its allocation, at an odd element.
class Buffer {
  public:
    explicit Buffer(sycl::queue &queue, size_t count = COUNT, Kind kind = Kind::device)
        : context(queue.get_context()), start(sycl::malloc<int>(count + 3, queue, kind)) {
        queue.memset(start, 0xff, (count + 3) * sizeof(int)).wait();
    }
    Buffer(const Buffer &) = delete;
    ~Buffer() { sycl::free(start, context); }
    operator int *() const { return start + 3; }

  private:
    sycl::context context;
    int *start;
};

// The kernel that produces an input: element i is i + base.
inline sycl::event ramp(sycl::queue &queue, int *values, int base, size_t count = COUNT) {
    return queue.parallel_for(count, [=](sycl::id<1> i) { values[i] = int(i) + base; });
}

// Whether element i is slope * i + base, by a kernel that follows only what the queue makes it follow.
inline bool is_line(sycl::queue &queue, const int *values, int slope, int base, size_t count = COUNT) {
    int *is_wrong = sycl::malloc_host<int>(1, queue);
    *is_wrong = 0;
    queue.parallel_for(count, [=](sycl::id<1> i) {
        if (values[i] != slope * int(i) + base)
            *is_wrong = 1;
    });
    queue.wait_and_throw();
    bool answer = !*is_wrong;
    sycl::free(is_wrong, queue);
    return answer;
}

struct Rank {
    onecclComm_t comm, side;
    int rank, size;
    sycl::queue queue;

    explicit Rank(onecclComm_t comm) : comm(comm) {
        OK(onecclCommUserRank(comm, &rank));
        OK(onecclCommCount(comm, &size));
        side = twin();
        device_index = rank;
        queue = in_order_queue();
    }

    int next() const { return (rank + 1) % size; }
    int previous() const { return (rank + size - 1) % size; }
    int sum_of_ranks() const { return size * (size - 1) / 2; }

    onecclComm_t twin() const {
        onecclComm_t made;
        OK(onecclCommSplit(comm, 0, rank, &made, nullptr));
        return made;
    }

    // Waits on the host for all ranks, whatever is pending in `comm`.
    void meet() const { OK(oxcclBarrier(side, nullptr)); }

    void sum(const int *input, int *output, void *stream, size_t count = COUNT) const {
        OK(onecclAllReduce(input, output, count, onecclInt32, onecclSum, comm, stream));
    }

    // Whether `values` is the sum of ramps that start at each rank.
    bool is_sum(sycl::queue &in, const int *values, size_t count = COUNT) const {
        return is_line(in, values, size, sum_of_ranks(), count);
    }
};
