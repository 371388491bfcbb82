// SYCL's runtime on the driver. Two threads, each with a device, put a Level Zero kernel that waits for the
// other's into an in-order queue: directly, and in a graph that they replay. It needs no SYCL compiler.
#include <level_zero/ze_api.h>

#include <fstream>
#include <sycl/ext/oneapi/backend/level_zero.hpp>
#include <sycl/sycl.hpp>
#include <thread>

#include "check.hpp"
#include "plan.h"

namespace {

constexpr auto LEVEL_ZERO = sycl::backend::ext_oneapi_level_zero;
constexpr auto KEEP = sycl::ext::oneapi::level_zero::ownership::keep;
constexpr unsigned RANKS = 2, ROUNDS = 3, REPLAYS = 5;

sycl::kernel relay_kernel(const sycl::queue &queue) {
    std::ifstream file("kernels.spv", std::ios::binary);
    std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
    ze_module_desc_t module_desc{ZE_STRUCTURE_TYPE_MODULE_DESC, nullptr, ZE_MODULE_FORMAT_IL_SPIRV,
                                 bytes.size(), bytes.data()};
    ze_kernel_desc_t kernel_desc{ZE_STRUCTURE_TYPE_KERNEL_DESC, nullptr, 0, "relay"};
    ze_module_handle_t module;
    ze_kernel_handle_t kernel;
    auto context = queue.get_context();
    OK(zeModuleCreate(sycl::get_native<LEVEL_ZERO>(context), sycl::get_native<LEVEL_ZERO>(queue.get_device()),
                      &module_desc, &module, nullptr));
    OK(zeKernelCreate(module, &kernel_desc, &kernel));
    auto bundle =
        sycl::make_kernel_bundle<LEVEL_ZERO, sycl::bundle_state::executable>({module, KEEP}, context);
    return sycl::make_kernel<LEVEL_ZERO>({bundle, kernel, KEEP}, context);
}

void be_rank(sycl::queue queue, uint64_t *turn, unsigned rank) {
    auto kernel = relay_kernel(queue);
    uint64_t *copy = sycl::malloc_device<uint64_t>(1, queue), seen = 0;
    auto call = [&] {
        queue.submit([&](sycl::handler &handler) {
            handler.set_args(turn, static_cast<unsigned *>(nullptr), plan_of(rank, RANKS, ROUNDS));
            handler.parallel_for(sycl::nd_range<1>(64, 64), kernel);
        });
        queue.memcpy(copy, turn, sizeof *turn);
    };
    // The other rank may have taken one more turn.
    auto check = [&](unsigned calls) {
        queue.memcpy(&seen, copy, sizeof seen).wait();
        CHECK(seen - ((calls * ROUNDS - 1) * RANKS + rank + 1) <= 1);
    };
    call();
    check(1);

    sycl::ext::oneapi::experimental::command_graph graph(queue.get_context(), queue.get_device());
    graph.begin_recording(queue);
    call();
    call();
    graph.end_recording(queue);
    check(1);
    auto executable = graph.finalize();
    for (unsigned replay = 0; replay < REPLAYS; replay++)
        queue.ext_oneapi_graph(executable);
    check(1 + 2 * REPLAYS);
    for (unsigned replay = 0; replay < REPLAYS; replay++) {
        call();
        queue.ext_oneapi_graph(executable);
    }
    check(1 + 5 * REPLAYS);
    queue.wait();
    sycl::free(copy, queue);
}

} // namespace

int main() {
    auto devices = sycl::platform().get_devices();
    CHECK(devices.size() == RANKS);
    sycl::context context(devices);
    std::vector<sycl::queue> queues;
    for (auto &device : devices)
        queues.emplace_back(context, device, sycl::property::queue::in_order());
    for (auto kind : {sycl::usm::alloc::host, sycl::usm::alloc::device}) {
        uint64_t *turn = sycl::malloc<uint64_t>(1, queues[0], kind), total = 0;
        queues[0].memset(turn, 0, sizeof *turn).wait();
        std::thread other(be_rank, queues[1], turn, 1);
        be_rank(queues[0], turn, 0);
        other.join();
        queues[0].memcpy(&total, turn, sizeof total).wait();
        CHECK(total == (1 + 5 * REPLAYS) * ROUNDS * RANKS);
        sycl::free(turn, context);
    }
}
