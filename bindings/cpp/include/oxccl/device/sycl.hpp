// What <oxccl/device.hpp> needs of SYCL.
#pragma once

#include <stdint.h>
#include <sycl/sycl.hpp>

#define OXCCL_DEVICE inline

namespace oxccl::device {

// The work-items of a SYCL group, which make a call together.
template <typename Group> class Team {
  public:
    Team(Group group) : group_(group) {}
    int thread_rank() const { return int(group_.get_local_linear_id()); }
    int size() const { return int(group_.get_local_linear_range()); }
    void sync() const { sycl::group_barrier(group_); }
    // Like sync, and says whether `condition` holds for all.
    bool all(bool condition) const { return sync(), sycl::all_of_group(group_, condition); }

  protected:
    Group group_;
};

using Block = Team<sycl::group<1>>;
using Warp = Team<sycl::sub_group>;

namespace detail {

using Chunk = sycl::vec<uint32_t, 4>;

inline void fence(sycl::memory_order order) { sycl::atomic_fence(order, sycl::memory_scope::system); }
inline void acquire() { fence(sycl::memory_order::acquire); }
inline void release() { fence(sycl::memory_order::release); }

// A flag is not atomic: Intel's compiler makes an atomic load a read-modify-write, which over PCIe may fault or undo
// the writer's store. Nontemporal accesses bypass the caches, and the fences keep the compiler from moving them.
template <typename Word> Word load(const Word *flag) {
    const Word value = __builtin_nontemporal_load(flag);
    return acquire(), value;
}

template <typename Word> void store(Word *flag, Word value) {
    __builtin_nontemporal_store(value, flag);
    release();
}

inline void load_pair(const uint64_t *at, uint64_t *words) { words[0] = load(at), words[1] = load(at + 1); }
inline void store_pair(uint64_t *at, uint64_t first, uint64_t second) { store(at, first), store(at + 1, second); }

// For counters in this device's own memory. It returns the sum.
inline uint32_t add(uint32_t *counter, uint32_t amount) {
    using Counter = sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                     sycl::access::address_space::global_space>;
    return Counter(*counter) += amount;
}

} // namespace detail
} // namespace oxccl::device
