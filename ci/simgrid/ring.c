/* A ring all-reduce's messages in SimGrid's SMPI:  ring BYTES
 *
 * This is SimGrid's fastest way: the buffers are shared, so no byte is moved or summed. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int me, ranks;
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int piece_bytes = atoll(argv[1]) / ranks;
    int next = (me + 1) % ranks, previous = (me + ranks - 1) % ranks;
    char *pieces = SMPI_SHARED_MALLOC(2 * (size_t)piece_bytes);

    for (int steps_left = 2 * (ranks - 1); steps_left > 0; steps_left--)
        MPI_Sendrecv(pieces, piece_bytes, MPI_BYTE, next, 0, pieces + piece_bytes, piece_bytes,
                     MPI_BYTE, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);

    if (me == 0)
        printf("%f\n", MPI_Wtime() * 1e6);
    MPI_Finalize();
    return 0;
}
