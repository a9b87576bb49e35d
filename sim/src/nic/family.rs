//! Where device families answer the same mistake differently.

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::{Family, Status};

/// One family's answers. A pair of statuses is the requester's and the receive's (V31).
pub(super) struct Habits {
    pub early_send: Errno,
    pub oversized_send: Errno,
    pub checks_atomics_at_post: bool,
    pub frees_slots_when_polled: bool,
    pub retries_for_ever_at_7: bool,
    pub raises_qp_events: bool,
    pub destroy_removes_completions: bool,
    /// Whether a receive that is posted in the error state is flushed at once (V7).
    pub flushes_late_receives: bool,
    /// Whether a failure fires a queue that is armed for solicited completions (V36).
    pub failures_are_solicited: bool,
    /// Whether a shared receive's keys belong to its queue's domain, not the queue pair's (Q6).
    pub checks_in_shared_domain: bool,
    /// Whether a queue of `n` really holds one less than the power of two above `n` (V9).
    pub queues_keep_a_spare_slot: bool,
    pub receive_too_small: (Status, Status),
    pub receive_unprotected: (Status, Status),
    pub immediate_unprotected: Status,
    pub bad_source_key: Status,
}

const MLX5: Habits = Habits {
    early_send: Errno::ENOMEM,
    oversized_send: Errno::ENOMEM,
    checks_atomics_at_post: false,
    frees_slots_when_polled: true,
    retries_for_ever_at_7: false,
    raises_qp_events: true,
    destroy_removes_completions: true,
    flushes_late_receives: true,
    failures_are_solicited: true,
    checks_in_shared_domain: true,
    queues_keep_a_spare_slot: false,
    receive_too_small: (Status::RemoteInvalidRequest, Status::LocalLength),
    receive_unprotected: (Status::RemoteOperation, Status::LocalProtection),
    immediate_unprotected: Status::LocalAccess,
    bad_source_key: Status::LocalProtection,
};

const RXE: Habits = Habits {
    early_send: Errno::EINVAL,
    oversized_send: Errno::EINVAL,
    checks_atomics_at_post: true,
    frees_slots_when_polled: false,
    retries_for_ever_at_7: true,
    raises_qp_events: false,
    destroy_removes_completions: false,
    flushes_late_receives: false,
    failures_are_solicited: false,
    checks_in_shared_domain: false,
    queues_keep_a_spare_slot: true,
    receive_too_small: (Status::RemoteOperation, Status::LocalOperation),
    receive_unprotected: (Status::RemoteOperation, Status::LocalOperation),
    immediate_unprotected: Status::RemoteAccess,
    bad_source_key: Status::Flushed,
};

impl Habits {
    pub fn of(family: Family) -> &'static Self {
        match family {
            Family::Rxe => &RXE,
            Family::Mlx5 | Family::Other => &MLX5,
        }
    }

    /// The real depth of a send or receive queue.
    pub fn queue_depth(&self, requested: u32) -> u32 {
        match requested {
            0 => 0,
            _ if self.queues_keep_a_spare_slot => ring_capacity(requested),
            _ => requested.next_power_of_two(),
        }
    }
}

/// What a power-of-two ring with one spare slot holds, if it is to hold `requested` entries.
pub(super) fn ring_capacity(requested: u32) -> u32 {
    (requested + 1).next_power_of_two() - 1
}
