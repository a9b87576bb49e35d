//! The cases that need only a NIC. `near` is the requester, and `far` its target.

mod connection;
mod events;
mod failures;
mod operations;
mod posting;
mod registration;
mod shared_queues;

use super::Case;
use super::rig::{Check, End, Rig};
use crate::Backend;
use crate::backend::verbs::{Operation, Work};

/// The length of most buffers: several packets, and not a whole number of them.
const LEN: u64 = 5000;

pub(super) fn cases<B: Backend>() -> Vec<Case<B>> {
    let files = [
        connection::cases(),
        posting::cases(),
        operations::cases(),
        failures::cases(),
        events::cases(),
        registration::cases(),
        shared_queues::cases(),
    ];
    files.into_iter().flatten().collect()
}

/// Expects a send to cross a connection whose queues are empty.
fn carries<B: Backend>(rig: &Rig<B>, near: &End<B>, far: &End<B>) -> Check {
    let (source, target) = (rig.area(LEN, 1)?, rig.area(LEN, 2)?);
    far.recv(7, &[target.sge()])?;
    near.post(8, Operation::Send, source)?;
    far.receives(7, LEN as u32)?;
    rig.holds("the message", target.span, 1);
    near.completes(8, Work::Send)
}
