// A libibverbs whose one NIC completes each request at once, so that only the caller's work is timed.

#include <infiniband/verbs.h>
#include <sys/eventfd.h>

#undef ibv_get_device_list

enum { RING = 64 };
static struct ibv_wc ring[RING];
static unsigned head, tail;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    for (; wr; wr = wr->next) ring[head++ % RING] = (struct ibv_wc){.wr_id = wr->wr_id, .opcode = IBV_WC_RDMA_WRITE};
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    for (; wr; wr = wr->next) ring[head++ % RING] = (struct ibv_wc){.wr_id = wr->wr_id, .opcode = IBV_WC_RECV};
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out) {
    int count = 0;
    while (count < room && tail != head) out[count++] = ring[tail++ % RING];
    return count;
}

static struct ibv_device device = {.name = "stub0"}, *devices[] = {&device, NULL};
static struct ibv_context context = {.ops = {.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq}};
static struct ibv_pd pd = {.context = &context};
static struct ibv_cq cq = {.context = &context, .cqe = RING};
static struct ibv_qp qp = {.context = &context};

struct ibv_device **ibv_get_device_list(int *count) { *count = 1; return devices; }
void ibv_free_device_list(struct ibv_device **list) {}
struct ibv_context *ibv_open_device(struct ibv_device *d) { context.async_fd = eventfd(0, 0); return &context; }
int ibv_close_device(struct ibv_context *c) { return 0; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) { return &pd; }
int ibv_dealloc_pd(struct ibv_pd *p) { return 0; }
struct ibv_cq *ibv_create_cq(struct ibv_context *c, int n, void *own, struct ibv_comp_channel *ch, int v) { return &cq; }
int ibv_destroy_cq(struct ibv_cq *c) { return 0; }
struct ibv_qp *ibv_create_qp(struct ibv_pd *p, struct ibv_qp_init_attr *attributes) { return &qp; }
int ibv_destroy_qp(struct ibv_qp *q) { return 0; }

// The backend looks these up when it loads the library, and the benchmark never calls them.
#define UNUSED(name) void unused_##name(void) __asm__(#name); void unused_##name(void) { __builtin_trap(); }
UNUSED(ibv_query_device) UNUSED(ibv_query_port) UNUSED(_ibv_query_gid_ex) UNUSED(ibv_get_async_event)
UNUSED(ibv_ack_async_event) UNUSED(ibv_reg_mr_iova2) UNUSED(ibv_dereg_mr) UNUSED(ibv_create_comp_channel)
UNUSED(ibv_destroy_comp_channel) UNUSED(ibv_get_cq_event) UNUSED(ibv_ack_cq_events) UNUSED(ibv_create_srq)
UNUSED(ibv_modify_srq) UNUSED(ibv_destroy_srq) UNUSED(ibv_modify_qp) UNUSED(ibv_query_qp)
