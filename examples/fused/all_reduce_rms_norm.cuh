// AllReduceRmsNorm as a CUDA kernel: all_reduce_rms_norm<<<blocks, threads, 0, stream>>>(arguments).
#pragma once

#include "all_reduce_rms_norm.hpp"

// The sum of a value from each thread of a block of whole warps.
__device__ inline float sum_over_block(float value) {
    __shared__ float of_warps[32];
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    // The last sum may still be being read.
    __syncthreads();
    if (threadIdx.x % 32 == 0)
        of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++)
        total += of_warps[warp];
    return total;
}

template <typename T>
__global__ void __launch_bounds__(1024, 1) all_reduce_rms_norm(const AllReduceRmsNorm<T> fused) {
    fused.run(oxccl::device::Block(), blockIdx.x, gridDim.x,
              [&](float squares) { return rsqrtf(sum_over_block(squares) / fused.hidden + fused.epsilon); });
}
