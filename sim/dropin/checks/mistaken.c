// Programs that exit 0 although each has a mistake, which must get a finding:  mistaken SCENARIO
#include "peer.h"

static const struct options PLAIN;

static void deregister_under_write(void) {
    struct peer peer = fork_pair(PLAIN);
    if (peer.child) {
        post(&peer, IBV_WR_RDMA_WRITE, 0, 4096);
        CHECK(!ibv_dereg_mr(peer.mr));
    }
    join(&peer);
}

// The writes are in full flow, and none may land afterwards.
static void deregister_the_target(void) {
    struct peer peer = fork_pair(PLAIN);
    if (peer.child) {
        enum ibv_wc_status status;
        memset(peer.buffer, 1, 4096);
        do post(&peer, IBV_WR_RDMA_WRITE, 0, 4096);
        while (!(status = next_completion(&peer).status));
        CHECK(status == IBV_WC_REM_ACCESS_ERR);
    } else {
        usleep(50000);
        CHECK(!ibv_dereg_mr(peer.mr));
        memset(peer.buffer, 0, 4096);
        struct ibv_async_event event = next_event(&peer);
        CHECK(event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == peer.qp);
        CHECK(!memchr(peer.buffer, 1, 4096));
    }
    join(&peer);
}

static void overrun_the_queue(void) {
    struct peer peer = fork_pair((struct options){.cq_entries = 4});
    if (peer.child) {
        for (int request = 0; request < 32; request++) post(&peer, IBV_WR_RDMA_WRITE, 0, 8);
        struct ibv_async_event event = next_event(&peer);
        CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == peer.cq);
    }
    join(&peer);
}

static void write_past_the_end(void) {
    struct peer peer = fork_pair(PLAIN);
    if (peer.child) {
        post(&peer, IBV_WR_RDMA_WRITE, 0, 8);
        complete(&peer, 1);
        peer.far.buffer += BYTES - 4;
        post(&peer, IBV_WR_RDMA_WRITE, 0, 8);
        CHECK(next_completion(&peer).status == IBV_WC_REM_ACCESS_ERR);
    }
    join(&peer);
}

static void unmap_under_receive(void) {
    struct peer peer = fork_pair(PLAIN);
    if (!peer.child) {
        post_receive(&peer, 0, 8);
        munmap(peer.buffer, 4096);
    }
    meet(&peer);
    if (peer.child) post(&peer, IBV_WR_SEND, 0, 8);
    complete(&peer, 1);
    join(&peer);
}

// The NIC keeps the old pages, so it leaves alone what takes their place.
static void unmap_the_target(void) {
    struct peer peer = fork_pair(PLAIN);
    for (int round = 1; round <= 2; round++) {
        if (peer.child) {
            peer.buffer[0] = round;
            post(&peer, IBV_WR_RDMA_WRITE, 0, 1);
            complete(&peer, 1);
        }
        meet(&peer);
        if (!peer.child && round == 1) {
            CHECK(!munmap(peer.buffer, BYTES));
            int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
            CHECK(mmap(peer.buffer, BYTES, PROT_READ | PROT_WRITE, flags, -1, 0) == peer.buffer);
        }
        meet(&peer);
    }
    CHECK(peer.child || peer.buffer[0] == 0);
    join(&peer);
}

static void disagree_on_psn(void) {
    struct peer peer = fork_pair((struct options){.first_psn = 5});
    join(&peer);
}

static void move_backwards(void) {
    struct peer peer = fork_pair(PLAIN);
    CHECK(ibv_modify_qp(peer.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, IBV_QP_STATE) == EINVAL);
    join(&peer);
}

static void post_after_destroying(void) {
    struct peer peer = fork_pair(PLAIN);
    struct ibv_recv_wr *refused, request = {0};
    CHECK(!ibv_destroy_qp(peer.qp));
    CHECK(ibv_post_recv(peer.qp, &request, &refused) == EINVAL && refused == &request);
    join(&peer);
}

static void destroy_a_busy_domain(void) {
    CHECK(ibv_dealloc_pd(open_nic(PLAIN).pd) == EBUSY);
}

int main(int argc, char **argv) {
    const struct scenario all[] = {
        SCENARIO(deregister_under_write), SCENARIO(deregister_the_target),
        SCENARIO(overrun_the_queue), SCENARIO(write_past_the_end), SCENARIO(unmap_under_receive),
        SCENARIO(disagree_on_psn), SCENARIO(move_backwards), SCENARIO(post_after_destroying),
        SCENARIO(unmap_the_target), SCENARIO(destroy_a_busy_domain), {0}};
    return run_scenario(all, argc, argv);
}
