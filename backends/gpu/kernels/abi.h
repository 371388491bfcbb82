// The structures of backends/api/src/abi.rs, which explains them.

enum { MAX_RANKS = 16, SLOTS = 16, PIECE_SLOTS = 4, RING_SLOTS = 19, CHANNELS = 33, ITEM_BYTES = 16 };
enum { SHORT_BUFFERS = 2, TABLE_WORDS = 34, PROGRAM_WORDS = 28, MAX_SERVING_BLOCKS = 16 };
enum { SCATTER, GATHER, COMBINE };
enum { GREETS = 1, HEARS = 2, ALL = 4, DIRECT = 8, WHOLE = 16, REDUCES = 32 };
enum { SHORT = 1, SENT_TABLE = 2, RECEIVED_TABLE = 4, WINDOW_TABLE = 8, SCALE_IS_ADDRESS = 16 };
enum { RUN, WAIT, ARM, ENTER };

// The blocks of a kernel are never this many steps apart, since a ring would fill first.
enum { ARRIVALS = 60 };

typedef struct {
    ushort from, to;
    uchar action, flags;
    ushort lag;
} Step;

typedef struct {
    ulong signature, description[2], input, output, scale;
    ulong bytes, sent_stride, received_stride, limit, ring, slot, offer[3], ticket;
    uint length, next;
    ushort flags;
    uchar type, op, channel, prologue;
    ushort looped, greeted, heard, to_pinned, from_pinned, from_device, woken;
    uint host_calls;
    Step steps[8];
} Program;

typedef struct {
    uchar rank, size, holds_queue, emulates_f32, mode, channels, teams, are_short_transfers;
} Context;

typedef struct {
    Context context;
    Program program;
} ShortArguments;

typedef struct {
    Context context;
    uint first_step, end_step;
    ulong condition, words, inlined[INLINE_WORDS];
} GeneralArguments;

typedef struct {
    ulong tag, number, signature, note, scale, offer[3];
} Header;

typedef struct {
    Header headers[SLOTS];
    ulong credit, padding[15];
} Edge;

typedef struct {
    ulong calls, slots[2 * MAX_RANKS], has_kernel, has_host;
    // Twice the number of programs that all blocks have ended, plus 1 if the last of them failed.
    ulong verdict;
    // Twice the number of the last call that has announced its direct step, plus 1 if the communicator had failed.
    ulong announced;
    // How many of the current program's steps the first block has waited for, if it polls host memory for the others.
    ulong awaited;
    // Whether the current program's direct step has moved the data.
    uint was_direct;
    // How many kernels have locked the channel.
    uint owners;
    // How many blocks have come to the direct step, and how many have ended the program.
    uint announcing, ended;
    // By step: how many blocks have finished it.
    uint arrivals[ARRIVALS];
} ChannelState;

typedef struct {
    ulong failed;
    ChannelState channels[CHANNELS];
} State;

typedef struct {
    ulong wanted;
    uint closed, differs;
    ulong notes[2];
} Gate;

typedef struct {
    ulong finished, entered;
    uint stopped, host_calls;
    ulong replay_ticket;
    uint replay_host_calls, overlapped;
    ulong call, step, signature, description[2];
} Report;

typedef struct __attribute__((aligned(128))) {
    uint aborted, released;
    ulong is_direct;
    Report reports[CHANNELS];
    Gate gates[2][2 * MAX_RANKS];
} Control;

typedef struct __attribute__((aligned(128))) {
    ulong posted, command[3], finished, proceeds;
} MailboxLine;

typedef struct {
    ulong runs, is_closed;
    MailboxLine lines[MAX_SERVING_BLOCKS];
} Mailbox;

_Static_assert(sizeof(Program) == 224, "as in abi.rs");
_Static_assert(sizeof(GeneralArguments) == 32 + 8 * INLINE_WORDS, "as in abi.rs");
_Static_assert(sizeof(Edge) == 1152, "as in abi.rs");
_Static_assert(sizeof(State) == 18488, "as in abi.rs");
_Static_assert(sizeof(Control) == 4736, "as in abi.rs");
_Static_assert(sizeof(Mailbox) == 2176, "as in abi.rs");

INLINE ulong mix_digest(ulong digest, ulong value) {
    const ulong product = ((digest ^ value) + 1) * 0x9e3779b97f4a7c15;
    return product ^ product >> 32;
}
