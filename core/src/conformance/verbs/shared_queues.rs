//! Shared receive queues (Q1 to Q6).

use super::LEN;
use crate::backend::Errno;
use crate::backend::verbs::{
    Access, AsyncEvent, Operation, PostError, QpState, RecvRequest, SendFlags, Sge, Status, Work,
};
use crate::conformance::rig::{Check, End, Rig, require};
use crate::nic::Srq;
use crate::{Backend, Verbs};

cases! { Nic:
    Legal [Q1] queue_pairs_take_shared_receives_in_turn;
    Legal [Q1 V29] an_empty_shared_queue_makes_the_sender_wait;
    Mistaken [Q2] a_sharing_queue_pair_has_no_receives_of_its_own;
    Mistaken [Q3] a_shared_queue_has_limits;
    Legal [Q4] the_limit_raises_one_event;
    Legal [Q5] a_failed_queue_pair_leaves_shared_receives_alone;
    Mistaken [Q6] shared_receives_use_the_shared_queues_domain;
    Mistaken [Q6 V41] a_shared_queue_in_use_refuses_destruction;
}

fn shared_queue<B: Backend>(rig: &Rig<B>, domain: &<B::Verbs as Verbs>::Domain) -> Check<Srq<B>> {
    require(rig.nic().info().max_srq_depth > 0, "the NIC has no shared receive queues")?;
    Ok(rig.verbs.create_srq(domain, 10, 1)?)
}

/// A requester, and a target that receives from `srq`.
fn sharing<'a, B: Backend>(rig: &'a Rig<B>, srq: &Srq<B>) -> Check<(End<'a, B>, End<'a, B>)> {
    let far = rig.end_with(rig.nic().create_cq(64)?, Some(srq), false)?;
    Ok((rig.requester_of(&far)?, far))
}

#[track_caller]
fn offer<B: Backend>(rig: &Rig<B>, srq: &Srq<B>, id: u64, sges: &[Sge]) -> Result<(), PostError> {
    // SAFETY: the memory is the rig's, which outlives the queue.
    unsafe { rig.verbs.post_srq_recv(srq, &[RecvRequest { id, sges }]) }
}

/// Expects an empty send to take the receive `id`.
#[track_caller]
fn takes<B: Backend>((near, far): &(End<B>, End<B>), id: u64) -> Check {
    near.post_with(0, Operation::Send, &[], SendFlags::SIGNALED)?;
    far.receives(id, 0)?;
    near.completes(0, Work::Send)
}

fn queue_pairs_take_shared_receives_in_turn<B: Backend>(rig: &Rig<B>) -> Check {
    let srq = shared_queue(rig, rig.nic().domain())?;
    let pairs = [sharing(rig, &srq)?, sharing(rig, &srq)?];
    let targets = [rig.area(LEN, 10)?, rig.area(LEN, 11)?, rig.area(LEN, 12)?];
    for (id, target) in (0..).zip(targets) {
        offer(rig, &srq, id, &[target.sge()])?;
    }
    for (id, (near, far)) in (0..).zip([&pairs[1], &pairs[0], &pairs[1]]) {
        near.perform(Operation::Send, rig.area(LEN, id)?)??;
        far.receives(id, LEN as u32)?;
        rig.holds(format_args!("message {id}"), targets[id as usize].span, id);
    }
    Ok(())
}

fn an_empty_shared_queue_makes_the_sender_wait<B: Backend>(rig: &Rig<B>) -> Check {
    let srq = shared_queue(rig, rig.nic().domain())?;
    let (near, far) = sharing(rig, &srq)?;
    near.post_with(1, Operation::Send, &[], SendFlags::SIGNALED)?;
    near.is_quiet("while the shared queue is empty")?;
    offer(rig, &srq, 2, &[])?;
    far.receives(2, 0)?;
    near.completes(1, Work::Send)
}

fn a_sharing_queue_pair_has_no_receives_of_its_own<B: Backend>(rig: &Rig<B>) -> Check {
    let (_near, far) = sharing(rig, &shared_queue(rig, rig.nic().domain())?)?;
    rig.fails("its own receive", far.recv(1, &[]));
    Ok(())
}

fn a_shared_queue_has_limits<B: Backend>(rig: &Rig<B>) -> Check {
    let (srq, sge) = (shared_queue(rig, rig.nic().domain())?, rig.area(8, 1)?.sge());
    let depth = rig.verbs.srq_capacity(&srq);
    rig.note("a queue of 10 holds", depth);
    rig.confirm("it holds what was asked for", depth >= 10);
    rig.refused("too many entries", offer(rig, &srq, 0, &[sge; 64]), Errno::EINVAL);
    (0..depth).try_for_each(|id| offer(rig, &srq, id.into(), &[sge]))?;
    rig.refused("one more receive", offer(rig, &srq, 0, &[sge]), Errno::ENOMEM);
    rig.refused("a limit above the depth", rig.verbs.arm_srq(&srq, 2 * depth), Errno::EINVAL);
    Ok(())
}

fn the_limit_raises_one_event<B: Backend>(rig: &Rig<B>) -> Check {
    let srq = shared_queue(rig, rig.nic().domain())?;
    let pair = sharing(rig, &srq)?;
    (0..5).try_for_each(|id| offer(rig, &srq, id, &[]))?;
    rig.verbs.arm_srq(&srq, 3)?;
    takes(&pair, 0)?;
    takes(&pair, 1)?;
    rig.expect("events at the limit", rig.events()?, Vec::new());
    takes(&pair, 2)?;
    rig.wait_event(AsyncEvent::SrqLimitReached)?;
    takes(&pair, 3)?;
    rig.expect("events without arming again", rig.events()?, Vec::new());
    Ok(())
}

fn a_failed_queue_pair_leaves_shared_receives_alone<B: Backend>(rig: &Rig<B>) -> Check {
    let srq = shared_queue(rig, rig.nic().domain())?;
    let ((_near, failed), healthy) = (sharing(rig, &srq)?, sharing(rig, &srq)?);
    offer(rig, &srq, 1, &[])?;
    failed.move_to(QpState::Error)?;
    rig.wait_event(AsyncEvent::LastReceiveReached { qp: failed.number() })?;
    failed.is_quiet("for a shared receive")?;
    takes(&healthy, 1)
}

fn shared_receives_use_the_shared_queues_domain<B: Backend>(rig: &Rig<B>) -> Check {
    let (domain, span) = (rig.verbs.create_domain(rig.nic().device())?, rig.area(LEN, 1)?.span);
    let (_region, target) = rig.region(&domain, span, Access::LOCAL_WRITE)?;
    let srq = shared_queue(rig, &domain)?;
    let (near, far) = sharing(rig, &srq)?;
    offer(rig, &srq, 1, &[target.sge()])?;
    let sent = near.perform(Operation::Send, rig.area(LEN, 2)?)?;
    // Soft-RoCE looks for the key in the queue pair's domain.
    rig.expect_family("the send", sent, Err(Status::RemoteOperation), Ok(Work::Send));
    if far.outcome()?.is_ok() {
        rig.holds("the message", span, 2);
    }
    Ok(())
}

fn a_shared_queue_in_use_refuses_destruction<B: Backend>(rig: &Rig<B>) -> Check {
    let domain = rig.verbs.create_domain(rig.nic().device())?;
    let (used, unused) = (shared_queue(rig, &domain)?, shared_queue(rig, &domain)?);
    let _pair = sharing(rig, &used)?;
    rig.refused("one with a queue pair", rig.verbs.destroy_srq(used), Errno::EBUSY);
    rig.refused("its domain", rig.verbs.destroy_domain(domain), Errno::EBUSY);
    offer(rig, &unused, 1, &[])?;
    Ok(rig.verbs.destroy_srq(unused)?)
}
