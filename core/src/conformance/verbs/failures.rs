//! Timers, and the status of each fault (V29 to V34, V38).

use std::time::Duration;

use super::{LEN, carries};
use crate::backend::verbs::Status::{
    self, Flushed, LocalAccess, LocalLength, LocalOperation, LocalProtection, RemoteAccess,
    RemoteInvalidRequest, RemoteOperation, RetryExceeded, RnrRetryExceeded,
};
use crate::backend::verbs::{
    Access, Family, Immediate, Operation, QpState, Remote, SendFlags, Sge, Work,
};
use crate::conformance::rig::{Area, Check, End, Rig};
use crate::{Backend, Host, HostExt, Verbs};

cases! { Nic:
    Mistaken [V29] a_missing_receive_fails_only_the_sender;
    Mistaken [V29] the_target_sets_the_wait_for_a_receive;
    Legal [V29 L7] a_late_receive_is_in_time;
    Mistaken [V30] a_lost_peer_exhausts_the_retries;
    Mistaken [V30] a_timeout_of_zero_waits_for_ever;
    Mistaken [V30] seven_retries_are_endless_on_soft_roce;
    Mistaken [V31 V32] a_receive_that_is_too_small_fails_both_sides;
    Mistaken [V31 V32] an_unprotected_receive_fails_both_sides;
    Mistaken [V31 V38] a_remote_access_needs_key_range_right_and_domain;
    Mistaken [V31] a_refused_write_with_immediate_fails_its_receive;
    Mistaken [V31 V38] a_remote_access_needs_the_queue_pairs_right;
    Mistaken [V19 V31] a_bad_local_key_fails_the_requester;
    Mistaken [V10 V32 V34] the_first_failure_flushes_the_rest;
    Legal [V32 V34 L9] moving_to_error_flushes_both_queues;
}

/// A key that was valid, and that no region has now.
fn stale<B: Backend>(rig: &Rig<B>, area: Area) -> Check<Area> {
    Ok(rig.region(rig.nic().domain(), area.span, Access::ALL_RIGHTS)?.1)
}

/// Expects a failure with one of these statuses.
fn ends_in<B: Backend>(
    rig: &Rig<B>,
    what: &str,
    end: &End<B>,
    rxe: &[Status],
    mlx5: &[Status],
) -> Check {
    let allowed: Vec<_> = rig.by_family(rxe, mlx5).into_iter().map(Err).collect();
    rig.expect_any(what, end.outcome()?, &allowed);
    // A completion can come a moment before the state changes.
    rig.wait("error state", || Ok((end.state()? == QpState::Error).then_some(())))
}

fn a_missing_receive_fails_only_the_sender<B: Backend>(rig: &Rig<B>) -> Check {
    let area = rig.area(8, 1)?;
    for operation in [
        Operation::Send,
        Operation::WriteWithImmediate(rig.area(8, 2)?.remote(), Immediate::new(1)),
    ] {
        let (near, far) = rig.tuned_pair(|near, _| near.rts.rnr_retry = Some(0))?;
        near.post(1, operation, area)?;
        ends_in(rig, "the request", &near, &[RnrRetryExceeded], &[RnrRetryExceeded])?;
        rig.expect("the target's state", far.state()?, QpState::ReadyToSend);
    }
    Ok(())
}

fn the_target_sets_the_wait_for_a_receive<B: Backend>(rig: &Rig<B>) -> Check {
    const WAIT_OF_26: Duration = Duration::from_micros(81_920);
    let (near, _far) = rig.tuned_pair(|near, far| {
        near.rts.rnr_retry = Some(3);
        (near.rtr.min_rnr_timer, far.rtr.min_rnr_timer) = (Some(1), Some(26));
    })?;
    let (area, start) = (rig.area(8, 1)?, rig.host.now());
    rig.expect("the send", near.perform(Operation::Send, area)?, Err(RnrRetryExceeded));
    let waits = (rig.host.now() - start).div_duration_f64(WAIT_OF_26);
    rig.confirm(format_args!("{waits:.2} waits cover three repeats"), waits > 2.9);
    Ok(())
}

fn a_late_receive_is_in_time<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source, target) = (rig.pair()?, rig.area(LEN, 1)?, rig.area(LEN, 2)?);
    near.post(1, Operation::Send, source)?;
    near.is_quiet("after many more than seven repeats")?;
    far.recv(2, &[target.sge()])?;
    far.receives(2, LEN as u32)?;
    rig.holds("the message", target.span, 1);
    near.completes(1, Work::Send)
}

fn a_lost_peer_exhausts_the_retries<B: Backend>(rig: &Rig<B>) -> Check {
    const TIMEOUT_OF_14: Duration = Duration::from_nanos(4096 << 14);
    let (near, far) = rig.tuned_pair(|near, _| {
        (near.rts.timeout, near.rts.retry_count) = (Some(14), Some(3));
    })?;
    let area = rig.area(8, 1)?;
    near.recv(1, &[])?;
    drop(far);
    near.is_quiet("at a side that only has receives")?;
    let start = rig.host.now();
    rig.expect("the send", near.perform(Operation::Send, area)?, Err(RetryExceeded));
    let timeouts = (rig.host.now() - start).div_duration_f64(TIMEOUT_OF_14);
    rig.confirm(format_args!("{timeouts:.2} timeouts cover three repeats"), timeouts > 2.9);
    rig.note("timeouts that passed with three repeats", timeouts.round());
    rig.expect("the receive", near.next()?, (1, Err(Flushed)));
    Ok(())
}

fn a_timeout_of_zero_waits_for_ever<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.tuned_pair(|near, _| {
        (near.rts.timeout, near.rts.retry_count) = (Some(0), Some(0));
    })?;
    drop(far);
    near.post(1, Operation::Send, rig.area(8, 1)?)?;
    near.is_quiet("with no timeout")
}

fn a_receive_that_is_too_small_fails_both_sides<B: Backend>(rig: &Rig<B>) -> Check {
    let (source, target) = (rig.area(LEN, 1)?, rig.area(LEN, 2)?);
    for len in [100, LEN] {
        let (near, far) = rig.pair()?;
        far.recv(1, &[target.part(0, len - 1).sge()])?;
        far.recv(2, &[target.sge()])?;
        near.post(3, Operation::Send, source.part(0, len))?;
        ends_in(rig, "the send", &near, &[RemoteOperation], &[RemoteInvalidRequest])?;
        ends_in(rig, "the receive", &far, &[LocalOperation], &[LocalLength])?;
        rig.expect("the next receive", far.next()?, (2, Err(Flushed)));
    }
    Ok(())
}

fn an_unprotected_receive_fails_both_sides<B: Backend>(rig: &Rig<B>) -> Check {
    let (source, target) = (rig.area(200, 1)?, rig.area(200, 2)?);
    let beyond = Sge { span: target.span.ptr.offset(8).span(200), ..target.sge() };
    let read_only = rig.area_with(200, 3, Access::empty())?.sge();
    let faults = [("key", stale(rig, target)?.sge()), ("range", beyond), ("right", read_only)];
    for (fault, sge) in faults {
        let (near, far) = rig.pair()?;
        far.recv(1, &[sge])?;
        near.post(2, Operation::Send, source)?;
        ends_in(
            rig,
            &format!("the send to a bad {fault}"),
            &near,
            &[RemoteOperation],
            &[RemoteOperation],
        )?;
        ends_in(
            rig,
            &format!("the receive with a bad {fault}"),
            &far,
            &[LocalOperation],
            &[LocalProtection],
        )?;
    }
    Ok(())
}

/// An operation on 8 bytes, and the right that it needs.
type OneSided = (Access, fn(Remote) -> Operation);

fn one_sided<B: Backend>(rig: &Rig<B>) -> Vec<OneSided> {
    let mut operations: Vec<OneSided> =
        vec![(Access::REMOTE_WRITE, Operation::Write), (Access::REMOTE_READ, Operation::Read)];
    if rig.nic().info().atomics {
        operations.push((Access::REMOTE_ATOMIC, |word| Operation::FetchAdd { word, add: 1 }));
    }
    operations
}

fn a_remote_access_needs_key_range_right_and_domain<B: Backend>(rig: &Rig<B>) -> Check {
    let (local, target) = (rig.area(8, 1)?, rig.area(100, 2)?);
    let other_domain = rig.verbs.create_domain(rig.nic().device())?;
    let (_region, foreign) = rig.region(&other_domain, target.span, Access::ALL_RIGHTS)?;
    for (right, operation) in one_sided(rig) {
        let (_region, barred) =
            rig.region(rig.nic().domain(), target.span, Access::ALL_RIGHTS - right)?;
        for (fault, remote) in [
            ("key", stale(rig, target)?.remote()),
            ("range", target.remote().offset(96)),
            ("right", barred.remote()),
            ("domain", foreign.remote()),
        ] {
            let ((near, far), what) = (rig.pair()?, format!("{right:?} with a bad {fault}"));
            far.recv(1, &[])?;
            near.post(2, operation(remote), local)?;
            ends_in(rig, &what, &near, &[RemoteAccess], &[RemoteAccess])?;
            ends_in(rig, &format!("a receive after {what}"), &far, &[Flushed], &[Flushed])?;
        }
    }
    rig.holds("the protected target", target.span, 2);
    Ok(())
}

fn a_refused_write_with_immediate_fails_its_receive<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), area) = (rig.pair()?, rig.area(8, 1)?);
    far.recv(1, &[])?;
    near.post(
        2,
        Operation::WriteWithImmediate(stale(rig, area)?.remote(), Immediate::new(1)),
        area,
    )?;
    ends_in(rig, "the write", &near, &[RemoteAccess], &[RemoteAccess])?;
    ends_in(rig, "the receive", &far, &[RemoteAccess], &[LocalAccess, LocalProtection])
}

fn a_remote_access_needs_the_queue_pairs_right<B: Backend>(rig: &Rig<B>) -> Check {
    let (local, target) = (rig.area(8, 1)?, rig.area(8, 2)?);
    for (right, operation) in one_sided(rig) {
        let (near, _far) =
            rig.tuned_pair(|_, far| far.init.access = Some(Access::ALL_RIGHTS - right))?;
        near.post(1, operation(target.remote()), local)?;
        let either = [RemoteInvalidRequest, RemoteAccess];
        ends_in(rig, &format!("{right:?}"), &near, &either[..1], &either)?;
    }
    Ok(())
}

fn a_bad_local_key_fails_the_requester<B: Backend>(rig: &Rig<B>) -> Check {
    let (local, target) = (rig.area(200, 1)?, rig.area(200, 2)?);
    let read_only = rig.area_with(200, 3, Access::empty())?.sge();
    let unknown = stale(rig, local)?.sge();
    let (write, read) = (Operation::Write(target.remote()), Operation::Read(target.remote()));
    for (what, operation, sge, rxe) in [
        ("a write from a bad key", write, unknown, Flushed),
        ("a read into a bad key", read, unknown, LocalProtection),
        ("a read into a read-only region", read, read_only, LocalProtection),
    ] {
        let (near, far) = rig.pair()?;
        near.post_with(1, operation, &[sge], SendFlags::SIGNALED)?;
        ends_in(rig, what, &near, &[rxe], &[LocalProtection])?;
        rig.expect("the target's state", far.state()?, QpState::ReadyToSend);
    }
    Ok(())
}

fn the_first_failure_flushes_the_rest<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source, target) = (rig.pair()?, rig.area(8, 1)?, rig.area(8, 2)?);
    carries(rig, &near, &far)?;
    let (good, bad) = (target.remote(), stale(rig, target)?.remote());
    for (id, remote) in (1..).zip([good, bad, good, good]) {
        near.post_with(id, Operation::Write(remote), &[source.sge()], SendFlags::empty())?;
    }
    let completions = [near.next()?, near.next()?, near.next()?];
    let expected = [(2, Err(RemoteAccess)), (3, Err(Flushed)), (4, Err(Flushed))];
    rig.expect("unsignaled writes, of which the second is bad", completions, expected);
    near.is_quiet("after the flushes")
}

fn moving_to_error_flushes_both_queues<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), source, target) = (rig.pair()?, rig.area(8, 1)?, rig.area(8, 2)?);
    near.post(1, Operation::Send, source)?;
    near.post_with(2, Operation::Send, &[source.sge()], SendFlags::empty())?;
    near.recv(3, &[target.sge()])?;
    near.move_to(QpState::Error)?;
    let mut completions = [near.next()?, near.next()?, near.next()?];
    completions.sort_by_key(|&(id, _)| id == 3);
    rig.expect("the completions", completions, [1, 2, 3].map(|id| (id, Err(Flushed))));
    rig.fill(target.span, 3);
    Ok(())
}

fn seven_retries_are_endless_on_soft_roce<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.tuned_pair(|near, _| {
        (near.rts.timeout, near.rts.retry_count) = (Some(12), Some(7));
    })?;
    drop(far);
    near.post(1, Operation::Send, rig.area(8, 1)?)?;
    // Eight timeouts take 134 ms, but a NIC may have a floor under its timer.
    let deadline = rig.host.now() + rig.patience_on(Family::Mlx5);
    let ended = rig.host.poll_until(deadline, || near.poll().transpose()).transpose()?;
    let status = ended.and_then(|done| done.outcome.err()).map(|failure| failure.status);
    rig.expect_family("the send's failure", status, None, Some(RetryExceeded));
    Ok(())
}
