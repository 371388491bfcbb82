// Copies and reductions, shared among the blocks of a kernel.
//
// Item `i` is always moved by the same one of `parts` blocks. So a step in place cannot overwrite what another block
// has yet to read in an earlier step.

#define AT(type, address) ((global type *)(address))

INLINE ulong lesser(ulong a, ulong b) { return a < b ? a : b; }

// Reads up to 16 bytes, in the widest accesses that their address allows. The rest is zero.
OUTLINED uint4 load_unaligned(ulong from, uint length) {
    if (length == ITEM_BYTES && from % 4 == 0) {
        global const uint *words = AT(uint, from);
        return (uint4)(words[0], words[1], words[2], words[3]);
    }
    const uint width = (from | length) % 2 == 0 ? 2 : 1;
    ulong low = 0, high = 0;
#pragma unroll 1
    for (; length > 0; length -= width) {
        high = high << 8 * width | low >> (64 - 8 * width);
        low = low << 8 * width | (width == 2 ? *AT(ushort, from + length - 2) : *AT(uchar, from + length - 1));
    }
    return as_uint4((ulong2)(low, high));
}

OUTLINED void store_unaligned(ulong to, uint length, uint4 bits) {
    if (length == ITEM_BYTES && to % 4 == 0) {
        global uint *words = AT(uint, to);
        words[0] = bits.x, words[1] = bits.y, words[2] = bits.z, words[3] = bits.w;
        return;
    }
    const uint width = (to | length) % 2 == 0 ? 2 : 1;
    ulong low = as_ulong2(bits).x, high = as_ulong2(bits).y;
#pragma unroll 1
    for (uint i = 0; i < length; i += width) {
        if (width == 2) *AT(ushort, to + i) = low;
        else *AT(uchar, to + i) = low;
        low = low >> 8 * width | high << (64 - 8 * width);
        high >>= 8 * width;
    }
}

INLINE uint4 load_item(ulong from, uint length) {
    return from % ITEM_BYTES == 0 && length == ITEM_BYTES ? *AT(uint4, from) : load_unaligned(from, length);
}

INLINE void store_item(ulong to, uint length, uint4 bits) {
    if (to % ITEM_BYTES == 0 && length == ITEM_BYTES) *AT(uint4, to) = bits;
    else store_unaligned(to, length, bits);
}

// Sources and destinations of the same length.
typedef struct {
    local const ulong *sources, *scales, *destinations;
    uint source_count, destination_count;
    ulong bytes;
    // No peer will read the destinations.
    bool is_final;
} Operands;

// The loops for aligned buffers keep so many loads under way in each thread, which it takes to fill a link.
enum { LOADS = 8 };

// A thread's items: those from `at` on, `stride` apart, that start before `end`.
typedef struct {
    ulong at, end;
    uint stride;
} Share;

// Stores the first of a batch of `width` items, as many as the share has.
INLINE void store_batch(Operands operands, Share share, const private uint4 *items, int width, uint left) {
#pragma unroll 1
    for (uint to = 0; to < operands.destination_count; to++) {
        const ulong destination = operands.destinations[to] + share.at;
#pragma unroll
        for (int i = 0; i < width; i++)
            if (i * share.stride < left) store_aligned(AT(uint4, destination + i * share.stride), items[i], operands.is_final);
    }
}

INLINE void copy_aligned(Operands operands, Share share) {
#pragma unroll 1
    for (; share.at < share.end; share.at += LOADS * share.stride) {
        const ulong source = operands.sources[0] + share.at;
        const uint left = lesser(share.end - share.at, ~0u);
        uint4 items[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (i * share.stride < left) items[i] = load_once(AT(uint4, source + i * share.stride));
        store_batch(operands, share, items, LOADS, left);
    }
}

// Takes two sources at a time.
INLINE void sum_aligned(Operands operands, Share share, uint type) {
    const int width = LOADS / 2;
    const Reduction sum = {type, SUM, 1, false};
#pragma unroll 1
    for (; share.at < share.end; share.at += width * share.stride) {
        const uint left = lesser(share.end - share.at, ~0u);
        uint4 even[LOADS / 2] = {}, odd[LOADS / 2] = {};
        uint8 sums[LOADS / 2];
        // Adding anything to -0 leaves it as it is.
#pragma unroll
        for (int i = 0; i < width; i++) sums[i] = 0x80000000;
#pragma unroll 1
        for (uint first = 0; first < operands.source_count; first += 2) {
            const bool has_odd = first + 1 < operands.source_count;
            const ulong a = operands.sources[first] + share.at, b = operands.sources[first + has_odd] + share.at;
#pragma unroll
            for (int i = 0; i < width; i++) {
                if (i * share.stride < left) even[i] = load_once(AT(uint4, a + i * share.stride));
                if (i * share.stride < left && has_odd) odd[i] = load_once(AT(uint4, b + i * share.stride));
            }
#pragma unroll
            for (int i = 0; i < width; i++) {
                sums[i] = accumulate(sum, sums[i], even[i], 0, false);
                if (has_odd) sums[i] = accumulate(sum, sums[i], odd[i], 0, false);
            }
        }
#pragma unroll
        for (int i = 0; i < width; i++) even[i] = finish(sum, sums[i]);
        store_batch(operands, share, even, width, left);
    }
}

// Does the share of one of `parts` blocks.
INLINE void move(Operands operands, bool reduces, Reduction reduction, uint part, uint parts) {
    const uint stride = parts * THREADS * ITEM_BYTES;
    ulong at = (part * THREADS + THREAD) * ITEM_BYTES;
    if (at >= operands.bytes) return;
    uint misalignment = 0;
#pragma unroll 1
    for (uint i = 0; i < operands.source_count; i++) misalignment |= operands.sources[i] % ITEM_BYTES;
#pragma unroll 1
    for (uint i = 0; i < operands.destination_count; i++) misalignment |= operands.destinations[i] % ITEM_BYTES;

    // Copies, and the sums that models use most, have loops of their own.
    const bool is_common_sum = reduction.op == SUM && !reduction.emulates_f32 && (reduction.type == F32 || reduction.type == BF16);
    if (!misalignment && (!reduces || is_common_sum)) {
        const Share share = {at, operands.bytes / ITEM_BYTES * ITEM_BYTES, stride};
        if (!reduces) copy_aligned(operands, share);
        else if (reduction.type == F32) sum_aligned(operands, share, F32);
        else sum_aligned(operands, share, BF16);
        // What is left is less than an item.
        if (share.end == operands.bytes || share.end < at || (share.end - at) % stride != 0) return;
        at = share.end;
    }

#pragma unroll 1
    for (; at < operands.bytes; at += stride) {
        const uint length = lesser(operands.bytes - at, ITEM_BYTES);
        uint4 item = load_item(operands.sources[0] + at, length);
        if (reduces) {
            uint16 accumulator = 0;
#pragma unroll 1
            for (uint i = 0; i < operands.source_count; i++) {
                const uint4 current = item;
                if (i + 1 < operands.source_count) item = load_item(operands.sources[i + 1] + at, length);
                accumulator = accumulate_any(reduction, accumulator, current, operands.scales[i], i == 0);
            }
            item = finish_any(reduction, accumulator);
        }
#pragma unroll 1
        for (uint i = 0; i < operands.destination_count; i++) store_item(operands.destinations[i] + at, length, item);
    }
}
