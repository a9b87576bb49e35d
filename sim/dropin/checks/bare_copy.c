// What the kernel gives without any NIC, between two processes:
//   bare_copy bandwidth   MB/s (2^20, as perftest has it) of process_vm_writev at 64 KiB
//   bare_copy latency     the median one-way microseconds of a 1-byte ping-pong with it
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { BYTES = 64 << 10, ROUNDS = 5000 };
static _Alignas(4096) char source[BYTES], target[BYTES];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void copy(pid_t to, size_t len) {
    struct iovec local = {source, len}, remote = {target, len};
    if (process_vm_writev(to, &local, 1, &remote, 1, 0) != (ssize_t)len) {
        perror("process_vm_writev");
        exit(1);
    }
}

static void await(char value) {
    while (*(volatile char *)target != value) {}
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    int latency = argc > 1 && !strcmp(argv[1], "latency");
    alarm(20);
    prctl(PR_SET_PTRACER, getpid());
    pid_t parent = getpid(), child = fork();
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (int round = 1; latency && round <= ROUNDS; round++) {
            await(source[0] = round);
            copy(parent, 1);
        }
        pause();
    }
    memset(source, 1, BYTES);
    static double times[ROUNDS];
    double start = now();
    for (int round = 1; round <= ROUNDS; round++) {
        source[0] = round;
        if (latency) {
            start = now();
            copy(child, 1);
            await(round);
            times[round - 1] = (now() - start) / 2 * 1e6;
        } else {
            copy(child, BYTES);
        }
    }
    double rate = (double)BYTES * ROUNDS / (now() - start) / (1 << 20);
    qsort(times, ROUNDS, sizeof *times, ascending);
    printf("%.2f\n", latency ? times[ROUNDS / 2] : rate);
}
