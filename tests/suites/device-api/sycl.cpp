// Both device APIs under SYCL: PROGRAM [threads N] [refused CAUSE]
#include <oneapi/ccl.h>
#include <oneapi/ccl/v2/device_api.hpp>
#include <oxccl/device.hpp>

#include "bfloat16.hpp"

#define KERNEL

class Gpu {
  public:
    explicit Gpu(int rank)
        : index(rank % sycl::platform().get_devices().size()),
          queue(sycl::platform().get_devices()[index], sycl::property::queue::in_order()) {}

    void *stream() { return &queue; }
    void *allocate(size_t bytes) { return sycl::malloc_device(bytes, queue); }
    void *allocate_pinned(size_t bytes) { return sycl::malloc_host(bytes, queue); }
    void copy(void *to, const void *from, size_t bytes) { queue.memcpy(to, from, bytes).wait(); }
    void finish() { queue.wait_and_throw(); }

    template <typename Body> void launch_items(Body body) { queue.parallel_for(sycl::nd_range<1>(32, 32), body); }

    template <typename Body> void launch(Body body) {
        launch_items([=](sycl::nd_item<1> item) { body(oxccl::device::Block(item.get_group())); });
    }

    int index;
    sycl::queue queue;
};

#include "cases.hpp"

namespace {

using Bf16 = sycl::ext::oneapi::bfloat16;

// One whose device is this rank's, as programs for oneCCL have.
onecclComm_t communicator_on_device(Rank &parent) {
    onecclUniqueId id;
    onecclComm_t comm;
    if (parent.rank == 0)
        OK(onecclGetUniqueId(&id));
    OK(onecclBroadcast(&id, &id, sizeof id, onecclUint8, 0, parent.comm, nullptr));
    OK(onecclSetDevice(parent.gpu.index));
    OK(onecclCommInitRank(&comm, parent.size, id, parent.rank));
    return comm;
}

void oneccls_api(Rank &parent) {
    constexpr int COUNT = 301;
    Rank r(communicator_on_device(parent), parent.gpu);
    const onecclDevCommRequirements_t requirements = {2};
    OK(onecclDevCommCreate(r.comm, &requirements, &r.kernels));
    Buffer<int> ints(r, COUNT + 1), sums(r, COUNT), facts(r, 4);
    Buffer<Bf16> halves(r, 2);
    usleep(r.rank == 0 ? 30000 : 0);
    r.gpu.launch_items([comm = r.kernels, rank = r.rank, size = r.size, ints = ints.window, halves = halves.window,
                        sums = sums.data, facts = facts.data](sycl::nd_item<1> item) {
        const onecclCoopWorkGroup group(item);
        int *own = static_cast<int *>(onecclGetLocalPointer(ints, sizeof(int)));
        Bf16 *half = static_cast<Bf16 *>(onecclGetLocalPointer(halves, 0));
        for (int i = group.thread_rank(); i < COUNT; i += group.size())
            own[i] = i + 1000 * rank;
        *half = rank == 0 ? 256.0f : 1.0f;
        onecclLsaBarrierSession<onecclCoopWorkGroup> local(group, comm, onecclTeamTagLsa(), 1);
        local.sync(group);
        onecclLsaReduceSum(group, ints, sizeof(int), sums, COUNT, comm);
        onecclLsaReduceSum(group, halves, 0, half + 1, 1, comm);
        if (item.get_sub_group().get_group_linear_id() == 0) {
            const onecclCoopSubGroup few(item);
            onecclLsaBarrierSession<onecclCoopSubGroup>(few, comm, onecclTeamTagLsa(), 0).sync(few);
        }
        local.arrive(group, sycl::memory_order::release);
        local.wait(group, sycl::memory_order::acquire);
        onecclLsaBarrierSession<onecclCoopWorkGroup>(group, comm, onecclTeamTagWorld(), 0).sync(group);
        if (group.thread_rank() != 0)
            return;
        facts[0] = onecclLsaRank(comm), facts[1] = onecclLsaSize(comm);
        for (int peer = -1; peer <= size; peer++)
            facts[2] += onecclGetPeerPointer(ints, 4, peer) != onecclGetLsaPointer(ints, 4, peer - rank + facts[0]);
        facts[3] = !onecclGetPeerPointer(halves, 4, rank) && !onecclGetLsaPointer(halves, 4, 0);
    });
    r.gpu.finish();

    std::vector<int> expected(COUNT);
    int index = 0, neighbours = 0;
    float total = 0;
    for (int peer = 0; peer < r.size; peer++) {
        void *pointer;
        OK(onecclGetPeerDevicePointer(ints.window, 0, peer, &pointer));
        if (!pointer)
            continue;
        index += peer < r.rank, neighbours++, total += peer == 0 ? 256 : 1;
        for (int i = 0; i < COUNT; i++)
            expected[i] += i + 1000 * peer;
    }
    CHECK(sums.read() == expected && halves.read()[1] == Bf16(total));
    CHECK(facts.read() == std::vector<int>({index, neighbours, 0, 1}));

    // Other ranks cannot map shared USM, so a kernel would fault on it.
    onecclWindow_t window;
    void *shared = sycl::malloc_shared(64, r.gpu.queue);
    FAILS(onecclCommWindowRegister(r.comm, shared, 64, &window, ONECCL_WINDOW_DEFAULT), onecclInvalidArgument,
          "rank 0 cannot map the memory of rank 1");

    // Intel's barrier looks at nothing but its flag, and an abort must end that too.
    if (r.rank == 0)
        r.gpu.launch([handle = r.kernels](dev::Block) {
            const dev::detail::Comm comm = dev::detail::open(handle);
            while (!dev::detail::has_reached(dev::detail::local_flag(comm, 0, 1, 1), comm.epochs[1] + 1)) {
            }
        });
    parent.meet();
    OK(onecclCommAbort(r.comm));
    r.gpu.finish();
}

} // namespace

int main(int, char **words) {
    on_ranks(words, [](Rank &r, char **rest) {
        if (rest[0]) {
            FAILS(oxcclDevCommCreate(r.comm, 1, 1, r.gpu.stream(), &r.kernels), onecclNotImplemented, rest[1]);
        } else {
            oneccls_api(r);
            all_cases(r);
        }
    });
}
