// The fast path for a short send or receive. It speaks the protocol of steps.h, in a fraction of the instructions.

// About 10 microseconds.
enum { TRANSFER_POLLS = 32 };

// Runs a program as `Context::are_short_transfers` describes it. Returns false, and has done nothing, if the peer is late or the
// communicator has failed. The general path then does all the waiting and reporting.
INLINE bool try_transfer(Team team, local Shared *shared, private const Program *program, ulong inbox, ulong peer_inbox) {
    const bool sends = team.channel % 2;
    const uint peer = (team.channel - 1) / 2;
    global ChannelState *state = state_of(team);
    global ulong *counter = &state->slots[sends * MAX_RANKS + peer];
    global Edge *own = edge_in(team, inbox, peer), *theirs = edge_in(team, peer_inbox, team.rank);
    const ulong note = program->bytes << 8 | program->type;
    ulong slots = 0, tag = 0;
    bool is_ready = false;
    if (THREAD == 0) {
        if (!ORDERS_REPLAYS) lock_channel(team);
        slots = load_flag(counter), team.calls = load_flag(&state->calls);
        const bool had_failed = load_flag(&team.state->failed);
        tag = tag_of(team, program->signature, note, slots);
#pragma unroll 1
        for (uint poll = 0; poll < TRANSFER_POLLS && !had_failed && !is_ready; poll++)
            is_ready = is_edge_ready(own, sends, slots, 1, tag);
        if (!ORDERS_REPLAYS && !is_ready) unlock_channel(team);
        const ulong payload = program->ring + ((sends ? team.rank : peer) * RING_SLOTS + slots % SLOTS) * program->slot;
        shared->sources[0] = sends ? program->input : inbox + payload;
        shared->destinations[0] = sends ? peer_inbox + payload : program->output;
    }
    if (!synchronize_any(is_ready)) return false;

    global Header *header = &theirs->headers[slots % SLOTS];
    if (THREAD == 0 && sends) header->signature = program->signature, header->note = note, header->number = slots + 1;
    move((Operands){shared->sources, shared->scales, shared->destinations, 1, 1, program->bytes, false}, false, (Reduction){}, 0, 1);
    synchronize();
    if (THREAD != 0) return true;
    if (sends) fence_system();
    store_flag(sends ? &header->tag : &theirs->credit, sends ? tag : slots + 1);
    store_flag(counter, slots + 1);
    store_flag(&state->calls, team.calls + 1);
    flush_stores();
    hand_in(team, program->ticket);
    return true;
}
