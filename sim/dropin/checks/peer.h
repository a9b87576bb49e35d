// Two processes with one connected queue pair each, for the scenarios.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                  \
    do {                                                                  \
        if (!(condition)) {                                               \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            _exit(3);                                                     \
        }                                                                 \
    } while (0)

enum { BYTES = 8 << 20, DEPTH = 64 };
enum { RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

struct address {
    uint64_t buffer;
    uint32_t rkey, qp;
    uint16_t lid;
    union ibv_gid gid;
};

struct peer {
    pid_t child;  // 0 in the child, which is the target
    int socket;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    unsigned char *buffer;
    struct address far;
};

struct options {
    int cq_entries, shared_receives, first_psn;
};

static inline void meet(struct peer *peer) {
    char byte = 0;
    CHECK(write(peer->socket, &byte, 1) == 1 && read(peer->socket, &byte, 1) == 1);
}

static inline struct peer open_nic(struct options options) {
    struct peer peer = {0};
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && (peer.context = ibv_open_device(devices[0])));
    ibv_free_device_list(devices);
    CHECK(peer.pd = ibv_alloc_pd(peer.context));
    CHECK(peer.cq = ibv_create_cq(peer.context, options.cq_entries ?: 2 * DEPTH, NULL, NULL, 0));
    peer.buffer = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(peer.mr = ibv_reg_mr(peer.pd, peer.buffer, BYTES, RIGHTS | IBV_ACCESS_LOCAL_WRITE));
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = DEPTH, .max_sge = 2}};
    CHECK(!options.shared_receives || (peer.srq = ibv_create_srq(peer.pd, &shared)));
    return peer;
}

static inline void connect_over(struct peer *peer, int socket, struct options options) {
    struct ibv_qp_init_attr init = {.send_cq = peer->cq, .recv_cq = peer->cq, .srq = peer->srq,
                                    .cap = {DEPTH, DEPTH, 2, 2, 64}, .qp_type = IBV_QPT_RC};
    CHECK(peer->qp = ibv_create_qp(peer->pd, &init));
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(peer->context, 1, &port));
    struct address own = {.buffer = (uintptr_t)peer->buffer, .rkey = peer->mr->rkey,
                          .qp = peer->qp->qp_num, .lid = port.lid};
    CHECK(!ibv_query_gid(peer->context, 1, 0, &own.gid));
    peer->socket = socket;
    CHECK(write(socket, &own, sizeof own) > 0 && read(socket, &peer->far, sizeof own) > 0);
    struct ibv_qp_attr to = {
        .port_num = 1, .qp_access_flags = RIGHTS, .path_mtu = port.active_mtu,
        .dest_qp_num = peer->far.qp, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
        .min_rnr_timer = 1, .timeout = 10, .retry_cnt = 6, .rnr_retry = 7,
        .sq_psn = options.first_psn,
        .ah_attr = {.grh.dgid = peer->far.gid, .dlid = peer->far.lid, .is_global = 1, .port_num = 1}};
    int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC};
    for (to.qp_state = IBV_QPS_INIT; to.qp_state <= IBV_QPS_RTS; to.qp_state++)
        CHECK(!ibv_modify_qp(peer->qp, &to, IBV_QP_STATE | masks[to.qp_state - IBV_QPS_INIT]));
    meet(peer);
}

// Returns twice: in this process on node 0, and in a child on node 1.
static inline struct peer fork_pair(struct options options) {
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    pid_t child = fork();
    alarm(30);
    setenv("GDRKIT_NODE", child ? "0" : "1", 1);
    close(sockets[!child]);
    struct peer peer = open_nic(options);
    peer.child = child;
    connect_over(&peer, sockets[!!child], options);
    return peer;
}

// Ends the child, and sees in the parent that it passed.
static inline void join(struct peer *peer) {
    int status;
    meet(peer);
    if (!peer->child) exit(0);
    CHECK(waitpid(peer->child, &status, 0) > 0 && status == 0);
}

// Splits the local bytes in two entries, where there are enough.
static inline int entries(struct peer *peer, size_t at, uint32_t len, struct ibv_sge *sges) {
    uint32_t first = len > 8 ? len / 3 : len;
    sges[0] = (struct ibv_sge){(uintptr_t)peer->buffer + at, first, peer->mr->lkey};
    sges[1] = (struct ibv_sge){sges[0].addr + first, len - first, peer->mr->lkey};
    return 1 + (first < len);
}

// A signaled request between the same place of both buffers. An atomic adds 1.
static inline void post(struct peer *peer, enum ibv_wr_opcode opcode, size_t at, uint32_t len) {
    struct ibv_sge sges[2];
    struct ibv_send_wr *refused, request = {.sg_list = sges, .num_sge = entries(peer, at, len, sges),
                                            .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
                                            .wr.rdma = {peer->far.buffer + at, peer->far.rkey}};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.wr.atomic.compare_add = 1;
        request.wr.atomic.rkey = peer->far.rkey;
    }
    CHECK(!ibv_post_send(peer->qp, &request, &refused));
}

static inline void post_receive(struct peer *peer, size_t at, uint32_t len) {
    struct ibv_sge sges[2];
    struct ibv_recv_wr *refused, request = {.sg_list = sges, .num_sge = entries(peer, at, len, sges)};
    CHECK(!(peer->srq ? ibv_post_srq_recv(peer->srq, &request, &refused)
                      : ibv_post_recv(peer->qp, &request, &refused)));
}

static inline struct ibv_wc next_completion(struct peer *peer) {
    struct ibv_wc completion;
    int count;
    while (!(count = ibv_poll_cq(peer->cq, 1, &completion))) {}
    CHECK(count == 1);
    return completion;
}

static inline void complete(struct peer *peer, int count) {
    while (count--) CHECK(next_completion(peer).status == IBV_WC_SUCCESS);
}

static inline struct ibv_async_event next_event(struct peer *peer) {
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(peer->context, &event));
    ibv_ack_async_event(&event);
    return event;
}

struct scenario {
    const char *name;
    void (*run)(void);
};

#define SCENARIO(name) {#name, name}

static inline int run_scenario(const struct scenario *all, int argc, char **argv) {
    while (all->name && (argc != 2 || strcmp(all->name, argv[1]))) all++;
    CHECK(all->name);
    alarm(30);
    all->run();
    return 0;
}
