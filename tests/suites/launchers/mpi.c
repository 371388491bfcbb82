/* The steps of rank.c that use MPI. Each returns 0 if all is well. */
#include <mpi.h>
#include <stddef.h>

int mpi_load(void) { return 0; }

int mpi_init(void) { return MPI_Init(NULL, NULL); }

/* A rank that has lost its launcher may think that it is alone. */
int mpi_sum(void) {
    int sum = 1, size;
    return MPI_Comm_size(MPI_COMM_WORLD, &size) ||
           MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD) || sum != size || size < 2;
}

int mpi_end(void) { return MPI_Finalize(); }
