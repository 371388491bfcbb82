// What the kernels need of NVIDIA's GPUs. target_spirv.h says what each of these must do.

#define THREAD ((uint)__nvvm_read_ptx_sreg_tid_x())
#define THREADS 256u
#define BLOCK ((uint)__nvvm_read_ptx_sreg_ctaid_x())
#define BLOCKS ((uint)__nvvm_read_ptx_sreg_nctaid_x())
#define HAS_F64 1
#define ORDERS_REPLAYS 1
#define BLOCKS_RUN_TOGETHER 1
#define INLINE_WORDS 472

// One array, which each thread can index in the constant bank.
#define POINTERS(count) Pointers##count pointers
#define POINTER(count, index) pointers.all[index]
typedef struct {
    ulong all[18];
} Pointers18;
typedef struct {
    ulong all[34];
} Pointers34;

INLINE void synchronize(void) { __syncthreads(); }
INLINE bool synchronize_any(bool condition) { return __nvvm_bar0_or(condition); }
INLINE void fence_device(void) { __asm__ volatile("fence.acq_rel.gpu;" ::: "memory"); }
INLINE void fence_system(void) { __asm__ volatile("fence.acq_rel.sys;" ::: "memory"); }
INLINE void fence_sequential(void) { __asm__ volatile("fence.sc.sys;" ::: "memory"); }
INLINE void flush_stores(void) {}
INLINE void pause(void) { __asm__ volatile("nanosleep.u32 20000;"); }

INLINE ulong load_flag(global ulong *flag) { return *(volatile global ulong *)flag; }
INLINE uint load_flag32(global uint *flag) { return *(volatile global uint *)flag; }
INLINE void store_flag(global ulong *flag, ulong value) { *(volatile global ulong *)flag = value; }
INLINE void store_flag32(global uint *flag, uint value) { *(volatile global uint *)flag = value; }

INLINE ulong load_acquire(global ulong *flag) {
    ulong value;
    __asm__ volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

INLINE ulong2 load_flag_pair(global ulong2 *pair) {
    ulong first, second;
    __asm__ volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(pair) : "memory");
    return (ulong2)(first, second);
}

INLINE void store_flag_pair(global ulong2 *pair, ulong2 value) {
    __asm__ volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(pair), "l"(value.x), "l"(value.y) : "memory");
}

INLINE uint4 load_once(global const uint4 *item) {
    uint x, y, z, w;
    __asm__ volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(item) : "memory");
    return (uint4)(x, y, z, w);
}

INLINE void store_aligned(global uint4 *item, uint4 bits, bool is_final) {
    if (!is_final) *item = bits;
    else __asm__ volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(item), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w) : "memory");
}

INLINE uint count_block(global uint *counter, uint blocks) {
    uint before;
    __asm__ volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
    return before;
}

INLINE uint count_ones(uint bits) { return __builtin_popcount(bits); }
INLINE uint lowest_one(uint bits) { return __builtin_ctz(bits); }

INLINE float widen_f16(uint bits) {
    float wide;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((ushort)bits));
    return wide;
}

INLINE uint narrow_f16(float wide) {
    ushort bits;
    __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
    return bits;
}
