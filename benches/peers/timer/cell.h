/* What a cell's name means, and what its call must give. */
#include "timer.h"

/* Inputs repeat after so many elements. */
enum { TILE = 1021 };

struct Cell {
    /* Without its buffers. */
    struct Call call;
    /* This rank's, in floats. */
    size_t inputs, outputs;
};

/* Reads NAME:BYTES, or all-reduce:BYTES:TYPE:OP. BYTES is the size of a rank's larger buffer. */
bool read_cell(const char *text, int rank, int ranks, struct Cell *cell);

float input_at(const struct Call *call, size_t index);
float output_at(const struct Call *call, size_t index);
