//! Completion channels and asynchronous events (V35 to V37).

use std::time::Duration;

use crate::backend::verbs::{AsyncEvent, Operation, QpState, SendFlags, Status, Work};
use crate::conformance::rig::{Check, End, PATIENCE, QUIET, Rig, require};
use crate::{Backend, Host, Verbs};

cases! { Nic:
    Mistaken [V35 V37] an_overfilled_completion_queue_raises_an_event;
    Mistaken [V36] arming_buys_one_event_for_a_later_completion;
    Mistaken [V36] solicited_only_fires_for_solicited_receives_and_failures;
    Mistaken [V37] a_fault_that_no_receive_carries_raises_an_event;
}

/// The number that events of the cases' queue carry.
const QUEUE: u64 = 0x1234_5678_9abc;

fn an_overfilled_completion_queue_raises_an_event<B: Backend>(rig: &Rig<B>) -> Check {
    let far = rig.end_with(rig.nic().create_cq(3)?, None, false)?;
    let near = rig.requester_of(&far)?;
    let room = rig.verbs.cq_capacity(&far.cq).into();
    require(room < 16, "the smallest completion queue is too large")?;
    // mlx5 has one more slot than it reports.
    for id in 0..room + 2 {
        far.recv(id, &[])?;
    }
    for id in 0..room + 2 {
        if id == room {
            rig.expect("events while it is just full", rig.events()?, Vec::new());
        }
        near.post_with(id, Operation::Send, &[], SendFlags::SIGNALED)?;
        if id < room {
            near.completes(id, Work::Send)?;
        }
    }
    rig.wait_event(AsyncEvent::CqError)?;
    rig.note("later events", rig.events()?.len());
    rig.note("the queue pair's state", far.state()?);
    rig.note("a poll works", far.poll().is_ok());
    Ok(())
}

/// A target whose completions go to a channel, and its requester.
struct Watched<'a, B: Backend> {
    rig: &'a Rig<'a, B>,
    near: End<'a, B>,
    far: End<'a, B>,
    notifier: <B::Verbs as Verbs>::Notifier,
}

impl<'a, B: Backend> Watched<'a, B> {
    fn new(rig: &'a Rig<'a, B>) -> Check<Self> {
        let notifier = rig.verbs.create_notifier(rig.nic().device())?;
        let cq = rig.verbs.create_cq(rig.nic().device(), 64, Some((&notifier, QUEUE)))?;
        let far = rig.end_with(cq, None, false)?;
        Ok(Self { rig, near: rig.requester_of(&far)?, far, notifier })
    }

    /// Returns once the target has had a completion, which it takes.
    fn send(&self, flags: SendFlags) -> Check {
        self.far.recv(1, &[])?;
        self.near.post_with(2, Operation::Send, &[], flags | SendFlags::SIGNALED)?;
        self.near.completes(2, Work::Send)?;
        self.far.receives(1, 0)
    }

    fn event(&self, within: Duration) -> Check<Option<u64>> {
        let (verbs, deadline) = (self.rig.verbs, self.rig.host.now() + within);
        let event = verbs.wait_cq_event(&self.notifier, deadline)?;
        verbs.ack_cq_events(&self.far.cq, event.is_some().into());
        Ok(event)
    }

    fn fires(&self, when: &str, expected: bool) -> Check {
        let event = self.event(if expected { PATIENCE } else { QUIET })?;
        self.rig.expect(format_args!("the event {when}"), event, expected.then_some(QUEUE));
        Ok(())
    }
}

fn arming_buys_one_event_for_a_later_completion<B: Backend>(rig: &Rig<B>) -> Check {
    let watched = Watched::new(rig)?;
    watched.send(SendFlags::empty())?;
    watched.fires("before arming", false)?;
    rig.verbs.arm(&watched.far.cq, false)?;
    watched.fires("after arming, for an earlier completion", false)?;
    watched.send(SendFlags::empty())?;
    watched.fires("for a completion that is already polled", true)?;
    watched.send(SendFlags::empty())?;
    watched.fires("without arming again", false)
}

fn solicited_only_fires_for_solicited_receives_and_failures<B: Backend>(rig: &Rig<B>) -> Check {
    let watched = Watched::new(rig)?;
    rig.verbs.arm(&watched.far.cq, true)?;
    watched.send(SendFlags::empty())?;
    watched.fires("for a plain send", false)?;
    watched.send(SendFlags::SOLICITED)?;
    watched.fires("for a solicited send", true)?;
    rig.verbs.arm(&watched.far.cq, true)?;
    watched.far.recv(3, &[])?;
    watched.far.move_to(QpState::Error)?;
    rig.expect("the receive", watched.far.outcome()?, Err(Status::Flushed));
    let fired = watched.event(QUIET)?;
    rig.expect_family("the event for a flushed receive", fired, None, Some(QUEUE));
    Ok(())
}

fn a_fault_that_no_receive_carries_raises_an_event<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), area) = (rig.pair()?, rig.area(8, 1)?);
    let write = near.perform(Operation::Write(area.remote().offset(8)), area)?;
    rig.expect("the write", write, Err(Status::RemoteAccess));
    let raised = rig.events()?.contains(&AsyncEvent::QpAccessError { qp: far.number() });
    // Soft-RoCE gained the event in 2026.
    rig.expect_any(
        "the target raises an access error",
        raised,
        &rig.by_family(&[false, true], &[true]),
    );
    rig.expect("events for a second reader", rig.events()?, Vec::new());
    Ok(())
}
