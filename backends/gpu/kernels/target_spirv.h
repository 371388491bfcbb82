// What the kernels need of a device that takes SPIR-V.
//
// A flag is a word that another device, or the host, reads or writes while a kernel runs.

#define THREAD ((uint)get_local_id(0))
#define THREADS ((uint)get_local_size(0))
#define BLOCK ((uint)get_group_id(0))
#define BLOCKS ((uint)get_num_groups(0))
// Some chips refuse a module that has any.
#define HAS_F64 0
// As `Limits::orders_replays`. If it is 0, kernels lock their channels.
#define ORDERS_REPLAYS 0
// As `Limits::blocks_run_together`. If it is 0, no block may wait for another.
#define BLOCKS_RUN_TOGETHER 0
// The words of programs that fit in the arguments.
#define INLINE_WORDS 92

// Each pointer is an argument of its own, so that the driver makes its memory resident.
#define SIXTEEN(each, p) \
    each(p##0), each(p##1), each(p##2), each(p##3), each(p##4), each(p##5), each(p##6), each(p##7), each(p##8), \
        each(p##9), each(p##10), each(p##11), each(p##12), each(p##13), each(p##14), each(p##15)
#define LIST18(each) SIXTEEN(each, a), each(c0), each(c1)
#define LIST34(each) SIXTEEN(each, a), SIXTEEN(each, b), each(c0), each(c1)
#define PARAMETER(name) global uchar *name
#define NUMBER(name) (ulong) name
#define POINTERS(count) LIST##count(PARAMETER)
#define POINTER(count, index) (const ulong[]){LIST##count(NUMBER)}[index]

#define SYSTEM memory_scope_all_svm_devices

// A barrier for the threads of a block, which also orders their accesses. The second is true if any thread's is.
INLINE void synchronize(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }
INLINE bool synchronize_any(bool condition) {
    synchronize();
    return work_group_any(condition);
}

// Fences that both acquire and release. Only the last orders a store before a later load.
INLINE void fence_device(void) { atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, SYSTEM); }
INLINE void fence_system(void) { atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, SYSTEM); }
INLINE void fence_sequential(void) { atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_seq_cst, SYSTEM); }
// Sends this thread's stores on their way before it waits for their answer. They may lie in a cache until then.
INLINE void flush_stores(void) { atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_release, SYSTEM); }
INLINE void pause(void) {}

// No flag is atomic. Intel's compiler makes an atomic load a read-modify-write, which over PCIe may fault or undo the
// writer's store. Its fences do not flush the last cache either. So build.sh makes every access bypass the caches.
INLINE ulong load_flag(global ulong *flag) { return *(volatile global ulong *)flag; }
INLINE uint load_flag32(global uint *flag) { return *(volatile global uint *)flag; }
INLINE ulong load_acquire(global ulong *flag) {
    const ulong value = load_flag(flag);
    atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acquire, SYSTEM);
    return value;
}
// Each word of a pair is whole, but they may arrive apart.
INLINE ulong2 load_flag_pair(global ulong2 *pair) {
    return (ulong2)(load_flag((global ulong *)pair), load_flag((global ulong *)pair + 1));
}

INLINE void store_flag(global ulong *flag, ulong value) { *(volatile global ulong *)flag = value; }
INLINE void store_flag32(global uint *flag, uint value) { *(volatile global uint *)flag = value; }
INLINE void store_flag_pair(global ulong2 *pair, ulong2 value) {
    store_flag((global ulong *)pair, value.x);
    store_flag((global ulong *)pair + 1, value.y);
}

// Accesses to data. A device with a cache evicts first what has been loaded, or is final, and so keeps the inboxes.
INLINE uint4 load_once(global const uint4 *item) { return *item; }
INLINE void store_aligned(global uint4 *item, uint4 bits, bool is_final) { *item = bits; }

// Counts a block in this device's own memory, with a release and an acquire. Returns how many came before it. The last
// leaves the counter at 0.
INLINE uint count_block(global uint *counter, uint blocks) {
    volatile global atomic_uint *shared = (volatile global atomic_uint *)counter;
    fence_system();
    const uint before = atomic_fetch_add_explicit(shared, 1, memory_order_acq_rel, memory_scope_device);
    if (before == blocks - 1) atomic_store_explicit(shared, 0, memory_order_relaxed, memory_scope_device);
    return before;
}

INLINE uint count_ones(uint bits) { return popcount(bits); }
INLINE uint lowest_one(uint bits) { return ctz(bits); }

INLINE float widen_f16(uint bits) {
    const ushort narrow = bits;
    return vload_half(0, (const private half *)&narrow);
}

INLINE uint narrow_f16(float wide) {
    ushort narrow;
    vstore_half_rte(wide, 0, (private half *)&narrow);
    return narrow;
}
