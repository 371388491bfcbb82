// What a kernel tells the host: whom it waits for, and how its call has ended.

// A wait polls its own flag this often, about 100 microseconds, between two looks at the host's memory.
enum { PATIENCE = 256 };

// One block's view of a channel.
typedef struct {
    global State *state;
    global Control *controls;
    uint rank, size, channel;
    // This block's index among those that work on the channel, and their number.
    uint member, members;
    bool holds_queue;
    // How many calls have finished.
    ulong calls;
} Team;

INLINE global ChannelState *state_of(Team team) { return &team.state->channels[team.channel]; }
INLINE global Control *control_of(Team team) { return &team.controls[team.rank]; }
INLINE global Report *report_of(Team team) { return &control_of(team)->reports[team.channel]; }
INLINE bool is_aborted(Team team) { return load_flag32(&control_of(team)->aborted); }

// The gate at which `rank` waits for a message of `peer`, or for its credit.
INLINE global Gate *gate_of(Team team, uint rank, bool is_for_credit, uint peer) {
    return &team.controls[rank].gates[team.channel != 0][is_for_credit * MAX_RANKS + peer];
}

INLINE void close_gate(Team team, global Gate *gate, ulong signature, ulong shape, ulong count, uint step) {
    global Report *report = report_of(team);
    store_flag(&report->step, step);
    store_flag(&report->signature, signature);
    store_flag(&report->description[0], shape);
    store_flag(&report->description[1], count);
    // The host takes the rest for this call's once it sees its number.
    fence_system();
    store_flag(&report->call, team.calls + 1);
    fence_system();
    store_flag32(&gate->closed, 1);
    flush_stores();
}

INLINE void open_gate(global Gate *gate) {
    store_flag32(&gate->closed, 0);
    flush_stores();
}

// Counts this block, after all its threads' work. The last block then sees that of all the others.
INLINE bool is_last_member(Team team, global uint *counter) {
    return team.members == 1 || count_block(counter, team.members) == team.members - 1;
}

// A rank that has failed gets its buffers back once no peer says that it is in a direct step. It waits a while before
// it looks. Returns false if the communicator has failed already.
//
// The first block does this for all, since accesses to one word of the host's memory take turns.
INLINE bool announce_direct(Team team) {
    global ChannelState *state = state_of(team);
    ulong announced;
    if (team.members == 1 || count_block(&state->announcing, team.members) == 0) {
        store_flag(&control_of(team)->is_direct, 1);
        flush_stores();
        announced = 2 * (team.calls + 1) + is_aborted(team);
        store_flag(&state->announced, announced);
        flush_stores();
    } else {
        do announced = load_flag(&state->announced);
        while ((announced ^ 2 * (team.calls + 1)) > 1);
    }
    return announced % 2 == 0;
}

INLINE void end_direct(Team team) {
    fence_system();
    store_flag(&control_of(team)->is_direct, 0);
    flush_stores();
}

// For one thread of a program's first launch, which has one block. If another kernel or the host is in a call of the
// channel, nothing has ordered the two, so both fail.
INLINE void lock_channel(Team team) {
    global ChannelState *state = state_of(team);
    const bool is_first = count_block(&state->owners, 0) == 0;
    // The host has no atomics here. Either it sees this flag, or this sees its own.
    store_flag(&state->has_kernel, 1);
    fence_sequential();
    if (is_first && !load_flag(&state->has_host)) return;
    store_flag32(&report_of(team)->overlapped, 1);
    fence_system();
    store_flag(&team.state->failed, 1);
    flush_stores();
}

INLINE void unlock_channel(Team team) {
    fence_system();
    store_flag(&state_of(team)->has_kernel, 0);
    count_block(&state_of(team)->owners, 2);
}

// For one thread, once no block uses the call's buffers. Later work in the queue must not take them for a result.
INLINE void stop(Team team) {
    fence_system();
    store_flag32(&report_of(team)->stopped, 1);
    flush_stores();
}

INLINE void hold_queue(Team team) {
    while (team.holds_queue && !load_flag32(&control_of(team)->released)) pause();
}

// This is a kernel's last access for the channel: the host may then free all that it has used.
INLINE void hand_in(Team team, ulong ticket) {
    if (!ORDERS_REPLAYS) unlock_channel(team);
    if (ticket == 0) return;
    fence_system();
    store_flag(&report_of(team)->finished, ticket);
    flush_stores();
}
