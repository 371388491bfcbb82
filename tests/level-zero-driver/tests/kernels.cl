#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable

#include "plan.h"

#define SYSTEM memory_scope_all_svm_devices

kernel void add(global int *sums, global const int *terms, int extra) {
    sums[get_global_id(0)] += terms[get_global_id(0)] + extra;
}

// Ranks take turns to add 1 to `turn`, which starts at a multiple of their number. `absent` is null.
kernel void relay(global atomic_ulong *turn, global atomic_uint *absent, struct Plan plan) {
    local ulong seen;
    for (uint round = 0; round < plan.rounds; round++) {
        if (get_local_id(0) == 0) {
            do
                seen = atomic_load_explicit(turn, memory_order_relaxed, SYSTEM);
            while (seen % plan.ranks != plan.rank ||
                   (absent && atomic_load_explicit(absent, memory_order_relaxed, SYSTEM)));
            atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acquire, SYSTEM);
        }
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (get_local_id(0) == get_local_size(0) - 1) {
            atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_release, SYSTEM);
            atomic_store_explicit(turn, seen + plan.steps[round % STEPS], memory_order_relaxed, SYSTEM);
        }
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    }
}

// Adds 1 at the address that it finds in `addresses`, and at `own` by way of an integer.
kernel void follow(global const ulong *addresses, global int *own) {
    *(global int *)addresses[0] += 1;
    *(global int *)((ulong)own + addresses[1]) += 1;
}

struct Oversized {
    char values[2048];
};

kernel void oversized(global char *out, struct Oversized in) { *out = in.values[get_global_id(0)]; }

#ifdef F64
kernel void halve(global double *values) { values[get_global_id(0)] /= 2; }
#endif
