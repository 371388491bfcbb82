// The steps of a program: wait for messages and credit, move the data, and signal.
//
// The first 32 threads of a block each look after one edge: 16 from the peers, and 16 to them. Every block waits for
// the same flags in this rank's inbox, and the last block to finish a step signals. So how many blocks there are, and
// how a program is cut into launches, is each rank's own choice.

enum { EDGES = 2 * MAX_RANKS, STATE = 2 * MAX_RANKS, CONTROLS };

// A block's shared memory.
typedef struct {
    // As the general kernel takes them.
    ulong pointers[34];
    union {
        ulong words[PROGRAM_WORDS + TABLE_WORDS];
        struct {
            Program program;
            ulong table[TABLE_WORDS];
        };
    };
    // Of the current step: by peer, or in rank order with no gaps if the step combines.
    ulong sources[MAX_RANKS], scales[MAX_RANKS], destinations[MAX_RANKS], lengths[MAX_RANKS];
} Shared;

typedef struct {
    ulong start, bytes;
} Block;

// Where a block is in a channel. Only the first threads use `slots`.
typedef struct {
    uint step;
    bool was_direct;
    ulong slots;
} Cursor;

// What one of the first threads does in a step.
typedef struct {
    bool has_message;
    // The slots of the message, and the piece of the block that it carries.
    uint slots;
    ulong note, skip, bytes;
} Message;

INLINE Block block_of(local Shared *shared, Step step, bool is_sent, uint rank) {
    local const Program *program = &shared->program;
    if (step.flags & WHOLE) return (Block){0, program->limit};
    if (program->flags & (is_sent ? SENT_TABLE : RECEIVED_TABLE)) {
        local const ulong *bounds = &shared->table[(is_sent ? 0 : TABLE_WORDS / 2) + rank];
        return (Block){bounds[0], bounds[1] - bounds[0]};
    }
    const ulong start = lesser(rank * (is_sent ? program->sent_stride : program->received_stride), program->limit);
    return (Block){start, lesser(program->bytes, program->limit - start)};
}

// `round` is -1 in the prologue, where a piece is a whole block.
INLINE Message message_of(Team team, local Shared *shared, Step step, int round, bool sends, uint peer) {
    local const Program *program = &shared->program;
    const bool has_data = (sends ? step.to : step.from) >> peer & 1;
    const bool is_peer = peer < team.size && (peer != team.rank || team.channel != 0);
    const uint empty = step.flags & ALL ? ~0u : sends ? program->greeted : program->heard;
    const bool has_empty = step.flags & (sends ? GREETS : HEARS) && empty >> peer & 1;
    const uint owner = step.action == COMBINE ? team.rank : peer;
    const ulong block = has_data ? block_of(shared, step, step.action != GATHER, owner).bytes : 0;
    const ulong slot = program->slot, piece = round < 0 ? block : PIECE_SLOTS * slot, skip = round < 0 ? 0 : round * piece;
    const ulong bytes = skip < block ? lesser(block - skip, piece) : 0, carried = step.flags & DIRECT ? 0 : bytes;
    return (Message){
        is_peer && (round <= 0 ? has_data || has_empty : bytes > 0),
        1 + (carried > slot) + (carried > 2 * slot) + (carried > 3 * slot),
        (step.flags & DIRECT ? 0 : block << 8) | program->type,
        skip,
        bytes,
    };
}

INLINE global Edge *edge_in(Team team, ulong inbox, uint writer) {
    return &AT(Edge, inbox)[(team.channel != 0) * MAX_RANKS + writer];
}

INLINE ulong inbox_of(local Shared *shared, uint peer) {
    return shared->pointers[(shared->program.to_pinned >> peer & 1) * MAX_RANKS + peer];
}

INLINE ulong tag_of(Team team, ulong signature, ulong note, ulong slots) {
    return mix_digest(mix_digest(mix_digest(signature, team.calls), note), slots);
}

// After `slots`: whether there is credit for `wanted` more, or else whether the message with `tag` has come.
INLINE bool is_edge_ready(global Edge *edge, bool sends, ulong slots, uint wanted, ulong tag) {
    const ulong flag = load_acquire(sends ? &edge->credit : &edge->headers[slots % SLOTS].tag);
    return sends ? (long)(flag + SLOTS - slots - wanted) >= 0 : flag == tag;
}

// Polls for the message of `peer`, or for its credit. Returns the inbox that has it, or 0.
//
// A peer that could not yet map this rank's device memory has written to its pinned inbox. That is slow to poll, so the
// first block does it for all.
INLINE ulong poll_edge(Team team, local Shared *shared, Message message, Cursor cursor, bool sends, uint peer, uint polls) {
    const bool may_be_pinned = shared->program.from_pinned >> peer & 1, may_be_on_device = shared->program.from_device >> peer & 1;
    const bool follows = BLOCKS_RUN_TOGETHER && may_be_pinned && team.member != 0;
    const ulong tag = tag_of(team, shared->program.signature, message.note, cursor.slots);
#pragma unroll 1
    for (uint poll = 0; poll < polls; poll++) {
        const bool has_come = follows && load_acquire(&state_of(team)->awaited) > cursor.step;
        const bool is_pinned = may_be_pinned && !follows && (!may_be_on_device || poll % 16 == 15 || poll + 1 == polls);
        const ulong inbox = shared->pointers[is_pinned * MAX_RANKS + team.rank];
        if ((is_pinned || may_be_on_device) && is_edge_ready(edge_in(team, inbox, peer), sends, cursor.slots, message.slots, tag))
            return inbox;
        if (has_come) return shared->pointers[MAX_RANKS + team.rank];
    }
    return 0;
}

// Tells the host whether the peer that this thread waits for has sent a message of another call.
INLINE void report_difference(Team team, local Shared *shared, Message message, ulong slots, bool sends, uint peer) {
    local const Program *program = &shared->program;
    global Gate *gate = gate_of(team, team.rank, sends, peer);
    uint differs = 0;
#pragma unroll 1
    for (uint is_pinned = 0; is_pinned < 2 && !sends; is_pinned++) {
        if (!((is_pinned ? program->from_pinned : program->from_device) >> peer & 1)) continue;
        global Header *header = &edge_in(team, shared->pointers[is_pinned * MAX_RANKS + team.rank], peer)->headers[slots % SLOTS];
        if (load_acquire(&header->number) != slots + 1) continue;
        const ulong note = load_flag(&header->note);
        differs = note != message.note || load_flag(&header->signature) != program->signature;
        store_flag(&gate->notes[0], message.note);
        store_flag(&gate->notes[1], note);
    }
    store_flag32(&gate->differs, differs);
    flush_stores();
}

// Tells the host whom this thread waits for.
INLINE void report_wait(Team team, local Shared *shared, Message message, ulong slots, bool sends, uint peer, uint step) {
    local const Program *program = &shared->program;
    global Gate *gate = gate_of(team, team.rank, sends, peer);
    store_flag(&gate->wanted, sends ? slots + message.slots - SLOTS : slots + 1);
    close_gate(team, gate, program->signature, program->description[0], program->description[1], step);
}

// Once an edge is ready: says where its data is, or goes. `inbox` has the message. Returns false if a direct step
// cannot use the peer's buffers.
INLINE bool locate(Team team, local Shared *shared, Step step, Message message, ulong slots, bool sends, uint peer, ulong inbox) {
    local const Program *program = &shared->program;
    const bool is_own = peer == team.rank && team.channel == 0, combines = step.action == COMBINE;
    const ulong own_input = program->input + block_of(shared, step, true, combines ? team.rank : peer).start + message.skip;
    const ulong output_offset = block_of(shared, step, false, step.action == GATHER ? peer : team.rank).start + message.skip;
    ulong input = own_input, output = program->output + output_offset, scale = program->scale;
    bool is_offered = true;

    if (message.has_message) {
        const uint writer = sends ? team.rank : peer, reader = sends ? peer : team.rank;
        const uint ring = writer - (team.channel == 0 && writer > reader);
        if (sends) inbox = inbox_of(shared, peer);
        const ulong payload = inbox + program->ring + (ring * RING_SLOTS + slots % SLOTS) * program->slot;
        global Header *header = &edge_in(team, inbox, writer)->headers[slots % SLOTS];
        if (sends && team.member == 0) {
            header->signature = program->signature, header->note = message.note, header->scale = scale;
            header->offer[0] = program->offer[0], header->offer[1] = program->offer[1], header->offer[2] = program->offer[2];
            header->number = slots + 1;
        }
        if (sends) {
            output = payload;
        } else if (step.flags & DIRECT) {
            const bool has_windows = program->flags & WINDOW_TABLE;
            const ulong key = header->offer[0];
            input = (has_windows ? shared->table[peer] : 0) + header->offer[1] + (own_input - program->input);
            output = (has_windows ? shared->table[TABLE_WORDS / 2 + peer] : 0) + header->offer[2] + output_offset;
            scale = header->scale;
            is_offered = key == program->offer[0];
        } else {
            input = payload;
            if (program->op == PRE_MUL_SUM) scale = header->scale;
        }
    }

    // In a direct step, the thread that has read a peer's offer knows both of its buffers.
    const bool is_direct = step.flags & DIRECT && !is_own, gives = step.from >> peer & 1, gets = step.to >> peer & 1;
    const bool notes_source = gives && !sends, notes_destination = gets && sends != is_direct;
    const uint below = (1 << peer) - 1;
    if (combines && notes_source) {
        const uint index = count_ones(step.from & below);
        shared->sources[index] = input, shared->scales[index] = scale;
    }
    if (combines && notes_destination) shared->destinations[count_ones(step.to & below)] = output;
    if (!combines && (notes_source || notes_destination)) {
        shared->sources[peer] = step.action == SCATTER ? own_input : input;
        shared->destinations[peer] = output;
    }
    if (sends ? gets : gives) shared->lengths[combines ? 0 : peer] = message.bytes;
    return is_offered;
}

INLINE void move_step(Team team, local Shared *shared, Step step, Reduction reduction) {
    const bool combines = step.action == COMBINE;
    // Each rank starts after itself, so that they do not all write to the same peer at once.
    const uint peers = combines ? 1 : step.from | step.to, later = peers >> team.rank >> 1 << 1 << team.rank;
    // Short pieces of different peers go to different blocks, so that each block has whole passes of one piece.
    const uint least_parts = peers & (peers - 1) ? team.members / team.size : team.members;
#pragma unroll 1
    for (uint left = later | (peers ^ later) << MAX_RANKS; left; left &= left - 1) {
        const uint peer = lowest_one(left) % MAX_RANKS;
        const ulong bytes = shared->lengths[peer], passes = bytes / (THREADS * ITEM_BYTES * LOADS);
        const uint parts = passes >= team.members ? team.members : passes > least_parts ? passes : least_parts + !least_parts;
        uint part = team.member + peer * team.members / team.size;
        if (part >= team.members) part -= team.members;
        if (part >= parts) continue;
        const Operands operands = {
            &shared->sources[peer], shared->scales, &shared->destinations[peer],
            combines ? count_ones(step.from) : 1, combines ? count_ones(step.to) : 1, bytes, !(step.to & ~(1 << team.rank)),
        };
        move(operands, step.flags & REDUCES, reduction, part, parts);
    }
}

// Once all blocks have finished the step.
INLINE void signal_edge(Team team, local Shared *shared, Message message, ulong slots, bool sends, uint peer) {
    global Edge *edge = edge_in(team, inbox_of(shared, peer), team.rank);
    const ulong after = slots + message.slots, tag = tag_of(team, shared->program.signature, message.note, slots);
    // Credit needs no fence: what the step has read, it has used before a barrier.
    if (sends) fence_system();
    store_flag(sends ? &edge->headers[slots % SLOTS].tag : &edge->credit, sends ? tag : after);
    flush_stores();
    if (!(shared->program.woken >> peer & 1)) return;
    // Either the peer sees the flag after it has closed its gate, or this sees what it wants.
    fence_sequential();
    global Gate *gate = gate_of(team, peer, !sends, team.rank);
    if ((long)(after - load_flag(&gate->wanted)) >= 0) open_gate(gate);
}
