// The short protocol, for collectives that are bound by latency.
//
// Each 4 bytes travel with a tag in one aligned store, so a hop needs no fence. A receiver clears what it has read, so
// no old word can have the tag. Every rank sends every other at least one item, and finishes a call only when it has
// them all. So a sender is at most one call ahead, and two buffers need no credit.

// What the protocol needs of a program. Its first step scatters, and its second gathers or reduces. If that sends its
// result on, there is a second hop.
typedef struct {
    ulong signature, shape, count, input, output, ring;
    uint bytes, sent_stride, received_stride, limit, slot;
    uint scattered, gathered;
    bool reduces, has_second_hop;
    Reduction reduction;
} Short;

#define SHORT_OF(program, context) \
    (Short) { \
        (program).signature, (program).description[0], (program).description[1], (program).input, (program).output, \
            (program).ring, (program).bytes, (program).sent_stride, (program).received_stride, (program).limit, \
            (program).slot, (program).steps[0].to, (program).steps[1].from, (program).steps[1].action == COMBINE, \
            (program).looped == 3, {(program).type, (program).op, (context).size, (context).emulates_f32} \
    }

// The first halves of a buffer's items lie together, and then the second halves. A second hop's are in the middle of each.
INLINE ulong short_address(Team team, Short call, local const ulong *inboxes, uint from, uint to, uint hop, uint item) {
    const uint buffer = (from - (from > to)) * SHORT_BUFFERS + (uint)team.calls % 2;
    return inboxes[to] + call.ring + buffer * call.slot + hop * (call.slot / 4) + item * ITEM_BYTES;
}

INLINE ulong short_tag(Team team, Short call) { return (mix_digest(call.signature, team.calls) | 1) << 32; }

// How many bytes of `rank`'s block are in an item.
INLINE uint short_length(Short call, uint rank, uint stride, uint item) {
    const uint start = rank * stride, end = lesser(start + call.bytes, call.limit), at = start + item * ITEM_BYTES;
    return at < end ? lesser(end - at, ITEM_BYTES) : 0;
}

INLINE void send_item(ulong address, Short call, ulong tag, uint4 bits) {
    store_flag_pair(AT(ulong2, address), (ulong2)(tag | bits.x, tag | bits.y));
    store_flag_pair(AT(ulong2, address + call.slot / 2), (ulong2)(tag | bits.z, tag | bits.w));
}

// Returns false if the communicator has failed.
//
// Accesses to one word of the host's memory take turns. So the thread with a peer's first item reports a wait and looks
// for an abort, and the others seldom, in case that item has come without theirs.
INLINE bool receive_item(Team team, Short call, ulong address, uint peer, uint item, ulong tag, private uint4 *bits) {
    global ulong2 *first = AT(ulong2, address), *second = AT(ulong2, address + call.slot / 2);
    global Gate *gate = gate_of(team, team.rank, false, peer);
    ulong2 low, high;
    bool has_reported = false;
#pragma unroll 1
    for (uint polls = 1;; polls++) {
        low = load_flag_pair(first), high = load_flag_pair(second);
        if (((low.x ^ tag) | (low.y ^ tag) | (high.x ^ tag) | (high.y ^ tag)) >> 32 == 0) break;
        if (polls % (8 * PATIENCE) != 0) continue;
        if (load_flag(&team.state->failed)) return false;
        if (item > 0 && polls % (512 * PATIENCE) != 0) continue;
        if (is_aborted(team)) return store_flag(&team.state->failed, 1), flush_stores(), false;
        close_gate(team, gate, call.signature, call.shape, call.count, 0);
        has_reported = true;
    }
    if (has_reported) open_gate(gate);
    store_flag_pair(first, 0);
    store_flag_pair(second, 0);
    *bits = (uint4)((uint)low.x, (uint)low.y, (uint)high.x, (uint)high.y);
    return true;
}

INLINE uint short_items(Short call) { return call.bytes ? (call.bytes + ITEM_BYTES - 1) / ITEM_BYTES : 1; }

// The first step, which never waits. A call that has failed reads its input, but writes nothing.
INLINE void scatter_short(Team team, Short call, local const ulong *inboxes, bool has_failed) {
    const uint items = short_items(call), blocks = call.sent_stride ? team.size : 1;
#pragma unroll 1
    for (uint work = team.member * THREADS + THREAD; work < blocks * items; work += team.members * THREADS) {
        const uint block = call.sent_stride ? work / items : 0, item = work - block * items;
        uint receivers = call.sent_stride ? 1 << block : (1 << team.size) - 1;
        const uint length = receivers & call.scattered ? short_length(call, block, call.sent_stride, item) : 0;
        const uint4 bits = load_item(call.input + block * call.sent_stride + item * ITEM_BYTES, length);
        if (has_failed) return;
        if (receivers & call.scattered & 1 << team.rank)
            store_item(call.output + team.rank * call.received_stride + item * ITEM_BYTES, length, bits);
        if (item > 0) receivers &= length ? call.scattered : 0;
#pragma unroll 1
        for (receivers &= ~(1 << team.rank); receivers; receivers &= receivers - 1) {
            const ulong address = short_address(team, call, inboxes, team.rank, lowest_one(receivers), 0, item);
            send_item(address, call, short_tag(team, call), bits);
        }
    }
    flush_stores();
}

INLINE bool reduce_short(Team team, Short call, Reduction reduction, local const ulong *inboxes) {
    const ulong tag = short_tag(team, call);
#pragma unroll 1
    for (uint item = team.member * THREADS + THREAD;; item += team.members * THREADS) {
        const uint length = short_length(call, team.rank, call.sent_stride, item);
        if (length == 0 && item > 0) break;
        const uint4 own = load_item(call.input + team.rank * call.sent_stride + item * ITEM_BYTES, length);
        uint16 accumulator = 0;
#pragma unroll 1
        for (uint peer = 0; peer < team.size; peer++) {
            uint4 bits = own;
            const ulong address = short_address(team, call, inboxes, peer, team.rank, 0, item);
            if (peer != team.rank && !receive_item(team, call, address, peer, item, tag, &bits)) return false;
            accumulator = accumulate_any(reduction, accumulator, bits, 0, peer == 0);
        }
        const uint4 result = finish_any(reduction, accumulator);
        store_item(call.output + team.rank * call.received_stride + item * ITEM_BYTES, length, result);
#pragma unroll 1
        for (uint peer = 0; call.has_second_hop && peer < team.size; peer++)
            if (peer != team.rank) send_item(short_address(team, call, inboxes, team.rank, peer, 1, item), call, tag, result);
    }
    flush_stores();
    return true;
}

// A thread takes the items that it has scattered, which makes an all-to-all in place safe.
INLINE bool gather_short(Team team, Short call, local const ulong *inboxes) {
    const uint items = short_items(call);
#pragma unroll 1
    for (uint work = team.member * THREADS + THREAD; work < team.size * items; work += team.members * THREADS) {
        const uint peer = work / items, item = work - peer * items;
        const uint length = call.gathered >> peer & 1 ? short_length(call, peer, call.received_stride, item) : 0;
        if (peer == team.rank || (length == 0 && item > 0)) continue;
        uint4 bits;
        const ulong address = short_address(team, call, inboxes, peer, team.rank, call.has_second_hop, item);
        if (!receive_item(team, call, address, peer, item, short_tag(team, call), &bits)) return false;
        store_item(call.output + peer * call.received_stride + item * ITEM_BYTES, length, bits);
    }
    flush_stores();
    return true;
}

// The other steps. Returns false, in all threads, if the communicator has failed.
INLINE bool finish_short(Team team, Short call, local const ulong *inboxes, bool has_failed) {
    // A device may run a block's threads one after another, up to each barrier.
    synchronize();
    if (call.reduces && !has_failed) {
        const Reduction sum = {F32, SUM, 1, false};
        const bool is_sum = call.reduction.type == F32 && call.reduction.op == SUM && !call.reduction.emulates_f32;
        has_failed = is_sum ? !reduce_short(team, call, sum, inboxes) : !reduce_short(team, call, call.reduction, inboxes);
    }
    if (call.has_second_hop) synchronize();
    if ((!call.reduces || call.has_second_hop) && !has_failed) has_failed = !gather_short(team, call, inboxes);
    return !synchronize_any(has_failed);
}
