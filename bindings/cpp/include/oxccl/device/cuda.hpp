// What <oxccl/device.hpp> needs of CUDA, from Volta on.
#pragma once

#include <stdint.h>

#define OXCCL_DEVICE __device__ inline

namespace oxccl::device {

// All the threads of a block, which make a call together.
struct Block {
    OXCCL_DEVICE int thread_rank() const { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
    OXCCL_DEVICE int size() const { return blockDim.x * blockDim.y * blockDim.z; }
    OXCCL_DEVICE void sync() const { __syncthreads(); }
    // Like sync, and says whether `condition` holds for all.
    OXCCL_DEVICE bool all(bool condition) const { return __syncthreads_and(condition); }
};

// The 32 threads of a whole warp.
struct Warp {
    OXCCL_DEVICE int thread_rank() const { return Block().thread_rank() % 32; }
    OXCCL_DEVICE int size() const { return 32; }
    OXCCL_DEVICE void sync() const { __syncwarp(); }
    OXCCL_DEVICE bool all(bool condition) const { return sync(), __all_sync(~0u, condition); }
};

namespace detail {

using Chunk = uint4;

// Each load of a flag acquires.
OXCCL_DEVICE void acquire() {}
OXCCL_DEVICE void release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

OXCCL_DEVICE uint32_t load(const uint32_t *flag) {
    uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

// For reports, which order nothing.
OXCCL_DEVICE uint64_t load(const uint64_t *word) { return *static_cast<const volatile uint64_t *>(word); }

template <typename Word> OXCCL_DEVICE void store(Word *flag, Word value) { *static_cast<volatile Word *>(flag) = value; }

// Each of the two words is atomic by itself.
OXCCL_DEVICE void load_pair(const uint64_t *at, uint64_t *words) {
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(words[0]), "=l"(words[1]) : "l"(at) : "memory");
}

OXCCL_DEVICE void store_pair(uint64_t *at, uint64_t first, uint64_t second) {
    asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(first), "l"(second) : "memory");
}

// For counters in this device's own memory. It returns the sum.
OXCCL_DEVICE uint32_t add(uint32_t *counter, uint32_t amount) { return atomicAdd(counter, amount) + amount; }

} // namespace detail
} // namespace oxccl::device
