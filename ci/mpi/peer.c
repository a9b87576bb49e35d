/* Open MPI's side of ci/check-mpi.
 *
 *   peer results INPUTS OUTPUTS LARGEST   writes random inputs and their results, in the form that
 *                                         hw/examples/collectives_on_files.rs reads and writes
 *   peer time [BYTES ITERATIONS]...       prints the microseconds of each float sum all-reduce
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define WORLD MPI_COMM_WORLD

static int rank, ranks;

static void save(const char *folder, const char *name, const void *bytes, size_t length) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.%d", folder, name, rank);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes, 1, length, file) != length || fclose(file)) {
        perror(path);
        MPI_Abort(WORLD, 2);
    }
}

/* Floats are a few eighths, so that their sums and products are exact in any order. */
static void fill(void *data, size_t count, MPI_Datatype type, size_t size) {
    for (size_t i = 0; i < count; i++) {
        double value = (random() % 31 + 1) / (random() % 2 ? 8.0 : -8.0);
        if (type == MPI_FLOAT) ((float *)data)[i] = value;
        else if (type == MPI_DOUBLE) ((double *)data)[i] = value;
        else for (size_t byte = 0; byte < size; byte++) ((char *)data)[i * size + byte] = random();
    }
}

/* `count` is the elements of one share. */
static void run(char **folders, const char *operation, const char *type_name, MPI_Datatype type,
                const char *op_name, MPI_Op op, int count) {
    int size, root = ranks - 1, shares_in = 1, shares_out = 1;
    MPI_Type_size(type, &size);
    size_t share = (size_t)count * size;
    char *in = malloc(share * ranks + 1), *out = malloc(share * ranks + 1);
    fill(in, (size_t)count * ranks, type, size);
    if (!strcmp(operation, "all_reduce")) {
        MPI_Allreduce(in, out, count, type, op, WORLD);
    } else if (!strcmp(operation, "reduce_scatter")) {
        MPI_Reduce_scatter_block(in, out, count, type, op, WORLD);
        shares_in = ranks;
    } else if (!strcmp(operation, "reduce")) {
        MPI_Reduce(in, out, count, type, op, root, WORLD);
        shares_out = rank == root;
    } else if (!strcmp(operation, "all_gather")) {
        MPI_Allgather(in, count, type, out, count, type, WORLD);
        shares_out = ranks;
    } else if (!strcmp(operation, "broadcast")) {
        MPI_Bcast(memcpy(out, in, share), count, type, root, WORLD);
    } else if (!strcmp(operation, "all_to_all")) {
        MPI_Alltoall(in, count, type, out, count, type, WORLD);
        shares_in = shares_out = ranks;
    } else {
        MPI_Sendrecv(in, count, type, (rank + 1) % ranks, 0, out, count, type,
                     (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
    }
    char name[256];
    snprintf(name, sizeof name, "%s-%s-%s-%d", operation, type_name, op_name, count);
    save(folders[0], name, in, share * shares_in);
    if (shares_out) save(folders[1], name, out, share * shares_out);
    free(in);
    free(out);
}

static void results(char **folders, int largest) {
    const char *operations[] = {"all_reduce", "reduce_scatter", "reduce", "all_gather",
                                "broadcast", "all_to_all", "sendrecv"};
    const char *type_names[] = {"int8", "uint8", "int32", "uint32", "int64", "uint64", "float", "double"};
    MPI_Datatype types[] = {MPI_INT8_T, MPI_UINT8_T, MPI_INT32_T, MPI_UINT32_T,
                            MPI_INT64_T, MPI_UINT64_T, MPI_FLOAT, MPI_DOUBLE};
    const char *op_names[] = {"sum", "prod", "min", "max"};
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX};
    srandom(rank + 1);
    for (size_t o = 0; o < LENGTH(operations); o++) {
        for (size_t t = 0; t < LENGTH(types) && strstr(operations[o], "reduce"); t++)
            for (size_t r = 0; r < LENGTH(ops); r++)
                run(folders, operations[o], type_names[t], types[t], op_names[r], ops[r], 1001);
        int counts[] = {0, 1, largest / 16, largest};
        for (size_t c = 0; c < LENGTH(counts); c++)
            run(folders, operations[o], "float", MPI_FLOAT, "sum", MPI_SUM, counts[c]);
    }
}

/* As `gdrkit bench`: out of place, back to back after a warm-up, the mean over the ranks. */
static void time_all_reduce(int iterations, size_t bytes) {
    size_t count = bytes / sizeof(float);
    float *in = malloc(bytes), *out = malloc(bytes);
    for (size_t i = 0; i < count; i++) in[i] = out[i] = i % 31;
    double start = 0, seconds;
    for (int i = -2; i < iterations; i++) {
        if (i == 0) start = MPI_Wtime();
        MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, WORLD);
    }
    seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    if (rank == 0) printf("%f\n", seconds * 1e6 / ranks / iterations);
    free(in);
    free(out);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (argc == 5 && !strcmp(argv[1], "results")) {
        results(argv + 2, atoi(argv[4]));
    } else if (argc > 3 && !strcmp(argv[1], "time")) {
        for (int i = 2; i + 1 < argc; i += 2) time_all_reduce(atoi(argv[i + 1]), atoll(argv[i]));
    } else {
        fprintf(stderr, "usage: peer results INPUTS OUTPUTS LARGEST | peer time [BYTES ITERATIONS]...\n");
        MPI_Abort(WORLD, 2);
    }
    return MPI_Finalize();
}
