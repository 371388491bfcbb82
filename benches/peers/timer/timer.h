/* What the timer asks of the interface that it times. rust.rs and arrays.py repeat these types. */
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A root is rank 0, and a broadcast is in place, as MPI's must be. The forms that end in _V get equal counts. */
enum Kind {
    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE, GATHER, SCATTER, BARRIER,
    ALL_GATHER_V, REDUCE_SCATTER_V, ALL_TO_ALL_V, GATHER_V, SCATTER_V,
    /* An all-reduce that is started, and then waited for. */
    REQUEST,
    /* PARTS all-reduces, one after another or started together. */
    BURST, GROUPED,
    /* Each even rank sends to the next, which answers. With tags, both receive from any rank. */
    ROUND_TRIP, TAGGED,
    /* Started together: a send to the next rank and a receive from the last, or one of each for every rank. */
    SHIFT, MESH,
    /* Each makes something and frees it: a window, a communicator for each half of the ranks, or one from an id. */
    WINDOW, SPLIT, JOIN,
    KINDS
};

enum { PARTS = 16, NOTE_BYTES = 4096 };

struct Call {
    enum Kind kind;
    int rank, ranks;
    /* In oneCCL's numbers. Only an all-reduce has others than a sum of floats. */
    int type, op;
    float *input, *output;
    /* The elements that one rank sends to one other in one call, and that again for each rank. */
    size_t count;
    const size_t *counts;
    /* An interface that is slow to enter times itself, and sets this. */
    double seconds;
};

enum Outcome { DONE, FAILED, UNSUPPORTED };

struct Interface {
    /* What rank 0 writes to the note, all can read as they join. */
    bool (*write_note)(void *note);
    bool (*join)(int rank, int ranks, const void *note);
    enum Outcome (*call)(struct Call *call);
    void (*leave)(void);
    /* Registered memory that lasts until the rank leaves. The function may be NULL. */
    void *(*window)(size_t bytes);
};

int run_timer(int argc, char **argv, const struct Interface *interface);

static inline enum Outcome outcome_of(int error) { return error ? FAILED : DONE; }

#ifdef __cplusplus
}
#endif
