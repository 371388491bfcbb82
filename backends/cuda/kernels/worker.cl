// The folds of backends/gpu as two kernels for NVIDIA's GPUs. After a change, run build.sh.
//
// `run` does one command. `serve` stands in an application's stream, and does commands until the host lets
// it go. The structures are those of src/desk.rs and src/gate.rs.

#define RING 64
#define WORDS 32
// The leader of `serve` does so many items alone in less time than it takes to call the others.
#define NARROW_ITEMS 4096
#define DISMISSED (~0ul)
// After so long with no command the leader goes on alone: what it waits for may need the others' room.
#define PATIENCE_NANOSECONDS 1000000000

typedef union {
    struct {
        ulong sources[8], destination, scales[8];
        uint bytes, source_count, type, fold, divisor, resumes, suspends;
        uint function, items, mirror_count;
        ulong mirrors[7];
    };
    ulong words[WORDS];
    ulong16 halves[2];
} Command;

// On the host.
typedef volatile global struct {
    uint posted, spacer[31], finished, turns_left, padding[30];
    Command ring[RING];
} Desk;

typedef volatile global struct {
    uint arrived, spacer[15], released;
} Gate;

// On the device: how the blocks of a kernel keep in step.
typedef volatile global struct {
    Command command;
    // How many commands of this turn they have been called to, and below that how many blocks share the last.
    ulong call;
    uint enlisted, done, gone, taken, turns_left;
} Crew;

#define THREAD ((uint)__nvvm_read_ptx_sreg_tid_x())
#define THREADS ((uint)__nvvm_read_ptx_sreg_ntid_x())
#define BLOCK ((uint)__nvvm_read_ptx_sreg_ctaid_x())
#define BLOCKS ((uint)__nvvm_read_ptx_sreg_nctaid_x())
#define FENCE(scope) __asm__ volatile("fence.acq_rel." #scope ";" ::: "memory")

// Returns the old value. After every block has counted once, the counter is 0 again.
static uint count_block(volatile global uint *counter) {
    uint before;
    __asm__ volatile("atom.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(BLOCKS - 1) : "memory");
    return before;
}

// What fold.cl needs of OpenCL's library.
typedef uint4 __attribute__((aligned(4))) Words;
typedef ushort8 __attribute__((aligned(2))) Halves;
#define vload4(zero, from) (*(global const Words *)(from))
#define vload8(zero, from) (*(global const Halves *)(from))
#define vstore4(bits, zero, to) (*(global Words *)(to) = (bits))
#define vstore8(bits, zero, to) (*(global Halves *)(to) = (bits))
#define vload_half8(zero, from) widen_f16(*(const ushort8 *)(from))
#define vstore_half8_rte(wide, zero, to) (*(ushort8 *)(to) = narrow_f16(wide))

static float8 widen_f16(ushort8 halves) {
    float8 wide;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float one;
        __asm__("cvt.f32.f16 %0, %1;" : "=f"(one) : "h"((ushort)halves[i]));
        wide[i] = one;
    }
    return wide;
}

static ushort8 narrow_f16(float8 wide) {
    ushort8 halves;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        ushort one;
        __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(one) : "f"((float)wide[i]));
        halves[i] = one;
    }
    return halves;
}

#define INCLUDED
#define kernel static
#define PARAMETERS \
    local const Command *command, uint item, Source s0, global uchar *destination, uint bytes, uint sources, \
    uint type, uint fold, uint divisor, uint resumes, uint suspends
#define SOURCE(i) ((Source)command->sources[i])
#define SCALE(i) command->scales[i]
#define ITEM ((size_t)item)
#define FINISH(bits) finish(command, offset, length, bits)

// Left to the driver to inline, these keep the PTX small.
#define OUTLINED static __attribute__((noinline))
OUTLINED uint4 load(global const uchar *from, uint length);
OUTLINED void store(global uchar *to, uint length, uint4 bits);

static inline __attribute__((always_inline)) void finish(
    local const Command *command, uint offset, uint length, uint4 bits) {
    store((global uchar *)command->destination + offset, length, bits);
    for (uint i = 0; i < command->mirror_count; i++) store((global uchar *)command->mirrors[i] + offset, length, bits);
}

#include "../../gpu/kernels/fold.cl"

// Does the share of one of `blocks`.
OUTLINED void work(local const Command *c, uint block, uint blocks) {
    const uint stride = blocks * THREADS;
    uint item = block * THREADS + THREAD;

    // A copy from afar needs more loads under way than there are threads.
    const bool is_copy = c->function == 0 && c->fold == SUM && c->source_count == 1 && c->mirror_count == 0;
    if (is_copy && (c->sources[0] | c->destination) % 16 == 0) {
        global const uint4 *from = (global const uint4 *)c->sources[0];
        global uint4 *to = (global uint4 *)c->destination;
        for (; item + 3 * stride < c->bytes / 16; item += 4 * stride) {
            const uint4 w = from[item], x = from[item + stride], y = from[item + 2 * stride], z = from[item + 3 * stride];
            to[item] = w, to[item + stride] = x, to[item + 2 * stride] = y, to[item + 3 * stride] = z;
        }
    }

#define CASE(number, name) \
    case number: \
        name(c, item, (Source)c->sources[0], (global uchar *)c->destination, c->bytes, c->source_count, c->type, \
             c->fold, c->divisor, c->resumes, c->suspends); \
        break
    for (; item < c->items; item += stride) {
        // With mirrors all the memory is on this GPU, and the next loads are worth starting early.
        if (c->mirror_count > 0 && item + stride < c->bytes / 16) {
            for (uint i = 0; i < c->source_count; i++)
                __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(c->sources[i] + 16ul * (item + stride)));
        }
        // In the order of oxccl_gpu::Module::kernels.
        switch (c->function) {
            CASE(0, fold_8);
            CASE(1, fold_16);
            CASE(2, fold_32);
            CASE(3, fold_64);
            CASE(4, average_integers);
            CASE(5, fold_halves);
            CASE(6, fold_f32);
            CASE(7, fold_f64);
        }
    }
}

__kernel void run(ulong16 low, ulong16 high, Desk *desk, Crew *crew, uint number) {
    local Command command;
    if (THREAD == 0) command.halves[0] = low, command.halves[1] = high;
    __syncthreads();
    work(&command, BLOCK, BLOCKS);
    __syncthreads();
    if (THREAD != 0) return;
    FENCE(gpu);
    if (count_block(&crew->done) == BLOCKS - 1) {
        FENCE(sys);
        desk->finished = number;
    }
}

static ulong now(void) {
    ulong nanoseconds;
    __asm__ volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Each returns how many blocks are known to share the next command, or 0 if there will be none.
static uint await_host(Desk *desk, Crew *crew, Gate *gate, uint generation, uint taken) {
    for (const ulong start = now();;) {
        const uint posted = desk->posted, released = gate->released;
        if (posted != taken) return 1;
        if ((int)(released - generation) >= 0) return 0;
        if (now() - start > PATIENCE_NANOSECONDS) crew->call = DISMISSED;
    }
}

static uint await_leader(Crew *crew, uint place, uint *calls) {
    for (;;) {
        const ulong call = crew->call;
        if (call == DISMISSED) return 0;
        if (call >> 32 != *calls) {
            *calls = call >> 32;
            if (place < (uint)call) return (uint)call;
        }
        __asm__ volatile("nanosleep.u32 200;");
    }
}

// The first block to start is the leader, and shares each command among those that have started by then.
// So no block waits for one that is itself waiting for room on the GPU.
__kernel void serve(Desk *desk, Crew *crew, Gate *gate, uint generation, uint announces) {
    local Command command;
    volatile local uint place, sharers;
    if (THREAD == 0) place = count_block(&crew->enlisted);
    __syncthreads();
    const bool leads = place == 0;
    uint taken = crew->taken, calls = 0;
    if (announces && leads && THREAD == 0) {
        FENCE(sys);
        gate->arrived = generation;
    }

    for (;; taken++) {
        if (THREAD == 0) {
            sharers = leads ? await_host(desk, crew, gate, generation, taken) : await_leader(crew, place, &calls);
            FENCE(sys);
        }
        __syncthreads();
        if (sharers == 0) break;
        if (THREAD < WORDS) command.words[THREAD] = (leads ? &desk->ring[taken % RING] : &crew->command)->words[THREAD];
        __syncthreads();

        if (leads && command.items > NARROW_ITEMS) {
            if (THREAD < WORDS) crew->command.words[THREAD] = command.words[THREAD];
            __syncthreads();
            if (THREAD == 0 && crew->call != DISMISSED) {
                sharers = crew->enlisted ?: BLOCKS;
                FENCE(gpu);
                crew->call = (ulong)++calls << 32 | sharers;
            }
            __syncthreads();
        }
        work(&command, place, sharers);
        __syncthreads();

        if (THREAD == 0 && !leads) {
            FENCE(gpu);
            __asm__ volatile("red.global.add.u32 [%0], 1;" ::"l"(&crew->done) : "memory");
        } else if (THREAD == 0) {
            while (sharers > 1 && crew->done != sharers - 1) {}
            crew->done = 0;
            FENCE(sys);
            desk->finished = taken + 1;
        }
    }

    if (THREAD != 0) return;
    if (leads) crew->taken = taken, crew->call = DISMISSED;
    FENCE(gpu);
    if (count_block(&crew->gone) == BLOCKS - 1) {
        FENCE(gpu);
        const uint turns_left = crew->turns_left + 1;
        crew->call = 0, crew->turns_left = turns_left;
        FENCE(gpu);
        desk->turns_left = turns_left;
    }
}
