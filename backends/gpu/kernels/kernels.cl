// The kernels that run a communicator's calls, for CUDA and for Level Zero. After a change, run build.sh.

#define INLINE static inline __attribute__((always_inline))
#define OUTLINED static __attribute__((noinline))

#ifdef __NVPTX__
#include "target_ptx.h"
#else
#include "target_spirv.h"
#endif

#include "abi.h"
#include "arithmetic.h"
#include "data.h"
#include "waiting.h"

#include "short.h"
#include "steps.h"
#include "transfer.h"

// Runs one collective of the short protocol.
kernel void oxccl_short(POINTERS(18), ShortArguments arguments) {
    local ulong inboxes[MAX_RANKS];
    const Context context = arguments.context;
    global State *state = AT(State, POINTER(18, MAX_RANKS));
    Team team = {
        state, AT(Control, POINTER(18, MAX_RANKS + 1)), context.rank, context.size, 0, BLOCK, BLOCKS,
        context.holds_queue, 0,
    };
    if (!ORDERS_REPLAYS) {
        if (THREAD == 0) lock_channel(team);
        synchronize();
    }
    team.calls = load_flag(&state->channels[0].calls);
    const bool had_failed = load_flag(&state->failed);
    const Short call = SHORT_OF(arguments.program, context);
    if (THREAD < context.size) inboxes[THREAD] = POINTER(18, THREAD);
    synchronize();

    scatter_short(team, call, inboxes, had_failed);
    bool has_failed = !finish_short(team, call, inboxes, had_failed);
    if (THREAD != 0) return;
    if (has_failed) store_flag(&state->failed, 1);
    if (!is_last_member(team, &state_of(team)->ended)) return;
    if (team.members > 1) has_failed = load_flag(&state->failed);
    state_of(team)->calls = team.calls + 1;
    if (has_failed) stop(team), hold_queue(team);
    hand_in(team, arguments.program.ticket);
}

// How a block's work on a program has ended.
typedef enum { FINISHED, BLOCKED, FAILED } Outcome;

// Closes this thread's gate, unless its edge is ready. It looks again afterwards, since a peer that came just before
// will not open the gate. Nor will the host, which may have aborted and gone.
INLINE void arm_gate(Team team, local Shared *shared, Message message, Cursor cursor) {
    const bool sends = THREAD >= MAX_RANKS;
    const uint peer = THREAD % MAX_RANKS;
#pragma unroll 1
    for (uint is_closed = 0; message.has_message && is_closed < 2; is_closed++) {
        if (poll_edge(team, shared, message, cursor, sends, peer, 2) || (is_closed && is_aborted(team))) {
            if (is_closed) open_gate(gate_of(team, team.rank, sends, peer));
            return;
        }
        report_difference(team, shared, message, cursor.slots, sends, peer);
        if (!is_closed) report_wait(team, shared, message, cursor.slots, sends, peer, cursor.step), fence_sequential();
    }
}

// Waits until the edges of a step are ready. A block that `yields` has other channels to serve meanwhile.
//
// Only the first block reports to the host, and looks for an abort: accesses to one word of its memory take turns.
INLINE Outcome await_step(Team team, local Shared *shared, Message message, Cursor cursor, bool yields, private ulong *inbox) {
    const bool sends = THREAD >= MAX_RANKS, is_first = team.member == 0;
    const uint peer = THREAD % MAX_RANKS;
    bool is_waiting = message.has_message, has_reported = false;
#pragma unroll 1
    for (;;) {
        if (is_waiting) {
            *inbox = poll_edge(team, shared, message, cursor, sends, peer, yields ? 2 : PATIENCE);
            is_waiting = *inbox == 0;
            // An earlier visit may have closed the gate.
            if (!is_waiting && (has_reported || yields)) open_gate(gate_of(team, team.rank, sends, peer));
        }
        if (!synchronize_any(is_waiting)) break;
        has_reported = is_waiting && is_first;
        if (has_reported) {
            report_difference(team, shared, message, cursor.slots, sends, peer);
            report_wait(team, shared, message, cursor.slots, sends, peer, cursor.step);
        }
        if (synchronize_any(THREAD == 0 && (is_first ? is_aborted(team) : load_flag(&team.state->failed)))) return FAILED;
        if (yields) return BLOCKED;
    }
    if (BLOCKS_RUN_TOGETHER && THREAD == 0 && is_first && team.members > 1 && shared->program.from_pinned)
        fence_device(), store_flag(&state_of(team)->awaited, cursor.step + 1ul);
    return FINISHED;
}

INLINE Outcome run_steps(Team team, local Shared *shared, Context context, uint end, bool yields, private Cursor *cursor) {
    local const Program *program = &shared->program;
    const Reduction reduction = {program->type, program->op, context.size, context.emulates_f32};
    const bool sends = THREAD >= MAX_RANKS;
    const uint peer = THREAD % MAX_RANKS;

#pragma unroll 1
    for (; cursor->step < end; cursor->step++) {
        const int looped = cursor->step - program->prologue;
        if (looped >= 0 && cursor->was_direct) break;
        const uint iteration = looped < 0 ? 0 : (uint)looped / program->looped;
        const Step step = program->steps[cursor->step - iteration * program->looped];
        if (iteration < step.lag) continue;

        Message message = {};
        ulong inbox = 0;
        if (THREAD < EDGES) message = message_of(team, shared, step, looped < 0 ? -1 : iteration - step.lag, sends, peer);
        // One block is enough for the empty messages around a direct step.
        const bool is_empty = step.flags & ALL && !(step.flags & DIRECT), is_direct = step.flags & DIRECT;
        if (is_empty && team.member != 0) {
            cursor->slots += message.has_message;
            continue;
        }
        const bool announces = is_direct && program->offer[0] && context.mode == RUN;
        const bool was_aborted = THREAD == EDGES && announces && !announce_direct(team);
        if (context.mode == ARM) return arm_gate(team, shared, message, *cursor), FINISHED;
        const Outcome outcome = await_step(team, shared, message, *cursor, yields, &inbox);
        if (outcome != FINISHED || context.mode != RUN) return outcome;

        bool is_declined = THREAD < EDGES && !locate(team, shared, step, message, cursor->slots, sends, peer, inbox);
        if (is_direct) {
            if (synchronize_any(was_aborted)) return FAILED;
            cursor->was_direct = !synchronize_any(is_declined) && program->offer[0];
        } else {
            synchronize();
        }
        if (is_direct ? cursor->was_direct : !is_empty) move_step(team, shared, step, reduction);

        if (!synchronize_any(message.has_message)) continue;
        global uint *arrivals = &state_of(team)->arrivals[cursor->step % ARRIVALS];
        if (team.members == 1 || is_empty || synchronize_any(THREAD == 0 && is_last_member(team, arrivals))) {
            // The next step gives a direct step's credit too, and may have done so already.
            if (message.has_message && (sends || !is_direct)) signal_edge(team, shared, message, cursor->slots, sends, peer);
            if (THREAD == EDGES && announces) end_direct(team);
        }
        if (message.has_message) cursor->slots += message.slots;
    }
    return FINISHED;
}

// In a group, a short collective goes on only once every peer has come to it, since it cannot yield after that.
INLINE Outcome run_short(Team team, local Shared *shared, Context context, bool yields, private Cursor *cursor) {
    const Short call = SHORT_OF(shared->program, context);
    local const ulong *inboxes = &shared->pointers[shared->program.to_pinned ? MAX_RANKS : 0];
    if (cursor->step == 0) scatter_short(team, call, inboxes, false);
    cursor->step = 1;
    if (yields) {
        bool is_missing = THREAD < team.size && THREAD != team.rank;
        if (is_missing) {
            const ulong first = load_flag(AT(ulong, short_address(team, call, inboxes, THREAD, team.rank, 0, 0)));
            global Gate *gate = gate_of(team, team.rank, false, THREAD);
            is_missing = (first ^ short_tag(team, call)) >> 32;
            if (is_missing) close_gate(team, gate, call.signature, call.shape, call.count, 0);
            else open_gate(gate);
        }
        if (synchronize_any(is_missing)) return synchronize_any(THREAD == 0 && is_aborted(team)) ? FAILED : BLOCKED;
    }
    return finish_short(team, call, inboxes, false) ? FINISHED : FAILED;
}

// Waits for the earlier calls on the channel, which are in another queue or on the host. A graph has no ticket, so the
// host says which those are.
INLINE void enter(Team team, ulong ticket, uint host_calls) {
    global Report *report = report_of(team);
    const ulong earlier = ticket ? ticket - 1 : load_flag(&report->replay_ticket);
    if (!ticket) host_calls = load_flag32(&report->replay_host_calls);
    while ((long)(load_flag(&report->finished) - earlier) < 0 || (int)(load_flag32(&report->host_calls) - host_calls) < 0) {}
    if (!ticket) return fence_system();
    // Either the host sees that the kernels have begun, or they see that it has given the buffers back.
    store_flag(&report->entered, ticket);
    fence_sequential();
    if (is_aborted(team)) store_flag(&team.state->failed, 1);
}

// Runs the program at `index`, as far as it can. Returns the channel's next program, or `index` again if this one has
// to wait, or 0 if this block has finished with the channel. `ending` says whether it must then hand in the ticket.
INLINE uint visit(Team team, local Shared *shared, Context context, uint index, uint end_step, bool yields, local uint *step, local uchar *ending) {
    local Program *program = &shared->program;
    global ChannelState *state = state_of(team);
    team.calls = load_flag(&state->calls);
    const ulong verdict = THREAD == 0 ? load_flag(&state->verdict) : 0;
    Cursor cursor = {*step, *step > 0 && load_flag32(&state->was_direct), THREAD < EDGES ? load_flag(&state->slots[THREAD]) : 0};
    const bool had_failed = THREAD == 0 && load_flag(&team.state->failed);
    Outcome outcome = synchronize_any(had_failed) ? FAILED : FINISHED;
    if (outcome != FAILED && program->flags & SCALE_IS_ADDRESS) {
        if (THREAD == 0) program->scale = as_ulong2(load_unaligned(program->scale, lane_bits(program->type) / 8)).x;
        synchronize();
    }

    const bool reaches_end = end_step >= program->length;
    if (outcome != FAILED && program->flags & SHORT) outcome = run_short(team, shared, context, yields, &cursor);
    else if (outcome != FAILED) outcome = run_steps(team, shared, context, reaches_end ? program->length : end_step, yields, &cursor);
    if (THREAD == 0 && outcome == FAILED) store_flag(&team.state->failed, 1);
    if (context.mode != RUN) return 0;

    // The last block stores the counters, which the others have all read by then.
    synchronize();
    const bool is_last_thread = THREAD == 0 && is_last_member(team, &state->ended);
    if (team.members == 1 || synchronize_any(is_last_thread)) {
        if (THREAD < EDGES) store_flag(&state->slots[THREAD], cursor.slots);
        synchronize();
        if (THREAD == 0) {
            const bool has_failed = team.members == 1 ? outcome == FAILED : load_flag(&team.state->failed);
            store_flag(&state->calls, team.calls + (outcome == FINISHED && reaches_end));
            store_flag32(&state->was_direct, cursor.was_direct);
            store_flag(&state->awaited, 0);
            if (program->offer[0] && (has_failed || outcome == BLOCKED)) end_direct(team);
            if (has_failed) stop(team);
            if (has_failed || (outcome == FINISHED && !program->next)) *ending = 1 | has_failed << 1 | reaches_end << 2;
            // A peer must not see the next program's messages before the short protocol has cleared this one's.
            if (program->next) fence_system(), store_flag(&state->verdict, (verdict | 1) + 1 + has_failed);
        }
    }
    if (THREAD == 0) *step = outcome == BLOCKED ? cursor.step : 0;
    if (outcome == BLOCKED) return index;
    if (!program->next) return 0;

    // The next program may read this one's output.
    ulong next_verdict = verdict;
    while (THREAD == 0 && next_verdict == verdict) next_verdict = load_acquire(&state->verdict);
    return synchronize_any(next_verdict & 1) ? 0 : program->next;
}

// Runs programs: those of one channel in order, and the channels side by side.
kernel void oxccl_general(POINTERS(34), GeneralArguments arguments) {
    local Shared shared;
    // By channel of the launch: its current program and step, and how this block must end it.
    local uint programs[CHANNELS], steps[CHANNELS];
    local uchar endings[CHANNELS], channels[CHANNELS];
    local ulong tickets[CHANNELS];

    const Context context = arguments.context;
    if (arguments.condition) {
        global MailboxLine *line = &AT(Mailbox, arguments.condition)->lines[BLOCK % MAX_SERVING_BLOCKS];
        if (!synchronize_any(THREAD == 0 && load_flag(&line->proceeds))) return;
    }
    Team team = {
        AT(State, POINTER(34, STATE)), AT(Control, POINTER(34, CONTROLS)), context.rank, context.size, 0, 0, 1,
        context.holds_queue, 0,
    };
    if (context.are_short_transfers) {
        private const Program *program = (private const Program *)&arguments.inlined[arguments.inlined[BLOCK]];
        team.channel = program->channel;
        if (try_transfer(team, &shared, program, POINTER(34, team.rank), POINTER(34, (team.channel - 1) / 2))) return;
    }

    const bool locks = !ORDERS_REPLAYS && arguments.first_step == 0 && (context.mode == WAIT || arguments.end_step == ~0u);
    global const ulong *words = AT(ulong, arguments.words);
    // A warp reads its words of the arguments one after another, so each gets few.
    const uint spread = THREADS / 64, word = THREAD % spread == 0 ? THREAD / spread : ~0u;
    if (word < 34) shared.pointers[word] = POINTER(34, word);
    const uint teams = context.teams, member = BLOCK / teams, first = BLOCK - member * teams;
    if (THREAD < context.channels) {
        programs[THREAD] = arguments.inlined[THREAD];
        if (words) programs[THREAD] = words[THREAD];
        steps[THREAD] = arguments.first_step;
        endings[THREAD] = 0, channels[THREAD] = CHANNELS;
    }
    team.member = member, team.members = BLOCKS / teams;

    uint unfinished = teams == 1 ? context.channels : 1;
#pragma unroll 1
    for (uint at = first; unfinished > 0; at = at + teams < context.channels ? at + teams : first) {
        synchronize();
        const uint index = programs[at];
        if (index == 0) continue;
        // A list ends with room for a table.
        if (word < PROGRAM_WORDS + TABLE_WORDS) {
            shared.words[word] = arguments.inlined[lesser(index + word, INLINE_WORDS - 1)];
            if (words) shared.words[word] = words[index + word];
        }
        synchronize();
        team.channel = shared.program.channel;
        if (!ORDERS_REPLAYS) {
            if (THREAD == 0 && locks && channels[at] == CHANNELS) lock_channel(team);
            synchronize();
        }
        uint next = 0;
        if (context.mode != ENTER) {
            const bool yields = teams < context.channels;
            next = visit(team, &shared, context, index, arguments.end_step, yields, &steps[at], &endings[at]);
        } else if (THREAD == 0) {
            enter(team, shared.program.ticket, shared.program.host_calls);
        }
        synchronize();
        if (THREAD == 0) programs[at] = next, channels[at] = team.channel, tickets[at] = shared.program.ticket;
        unfinished -= next == 0;
    }

    // Only now, since a failed channel waits here for the application.
#pragma unroll 1
    for (uint at = first; THREAD == 0 && at < context.channels; at += teams) {
        team.channel = channels[at];
        if (endings[at] & 2) hold_queue(team);
        if (endings[at] & 4) hand_in(team, tickets[at]);
    }
}

// Does the copies that the proxy thread posts, until it posts an empty one.
kernel void oxccl_serve(global Mailbox *mailbox, ulong unused) {
    local ulong command[3];
    global MailboxLine *line = &mailbox->lines[BLOCK];
    ulong finished = 0;
    if (THREAD == 0) finished = load_flag(&line->finished);
    if (THREAD == 0 && BLOCK == 0) {
        const ulong runs = load_flag(&mailbox->runs);
        fence_system();
        store_flag(&mailbox->runs, runs + 1);
        flush_stores();
    }
    for (bool goes_on = true; goes_on;) {
        bool is_closed = false;
        for (uint polls = 1; THREAD == 0 && !is_closed && load_acquire(&line->posted) == finished; polls++)
            is_closed = polls % PATIENCE == 0 && load_flag(&mailbox->is_closed);
        if (synchronize_any(is_closed)) return;
        if (THREAD < 3) command[THREAD] = load_flag(&line->command[THREAD]);
        synchronize();
        goes_on = command[2] != 0;
        move((Operands){&command[0], command, &command[1], 1, 1, command[2], false}, false, (Reduction){}, BLOCK, BLOCKS);
        synchronize();
        if (THREAD == 0) fence_system(), store_flag(&line->finished, ++finished), flush_stores();
    }
}
