//! States, attributes and addresses (V1 to V6).

use super::{LEN, carries};
use crate::backend::Errno;
use crate::backend::verbs::QpState::{
    Error, Init, ReadyToReceive, ReadyToSend, Reset, SendQueueDrained,
};
use crate::backend::verbs::{
    Access, AsyncEvent, GidKind, LinkLayer, Operation, PeerAddress, QpAttributes, QpState, Route,
    Status, Work,
};
use crate::conformance::rig::{Check, End, Rig, Tuning, refusal, require};
use crate::{Backend, Verbs};

cases! { Nic:
    Mistaken [V1] states_advance_without_skipping;
    Legal [V1] a_drained_send_queue_resumes;
    Legal [V1 V42] a_reset_queue_pair_connects_again;
    Mistaken [V2] each_move_takes_exactly_its_attributes;
    Legal [V3 V37] a_target_serves_from_ready_to_receive;
    Legal [V3 V30] a_target_that_connects_late_gets_the_message;
    Mistaken [V3 V30] an_unready_target_does_not_answer;
    Legal [V4] sequence_numbers_have_24_bits;
    Mistaken [V4] a_sender_that_is_ahead_exhausts_its_retries;
    Mistaken [V4] a_sender_that_is_behind_succeeds_and_delivers_nothing;
    Mistaken [V5] unequal_mtus_break_only_long_writes;
    Mistaken [V6] roce_resolves_the_route_at_ready_to_receive;
    Mistaken [V6 V30] a_wrong_queue_pair_number_shows_only_as_retries;
}

/// The attributes of a sound move to `state`.
fn move_to(tuning: &Tuning, state: QpState) -> QpAttributes {
    match state {
        Init => tuning.init,
        ReadyToReceive => tuning.rtr,
        ReadyToSend => tuning.rts,
        _ => QpAttributes::to_state(state),
    }
}

const STATES: [QpState; 5] = [Reset, Init, ReadyToReceive, ReadyToSend, Error];

fn start_in<B: Backend>(end: &End<B>, tuning: &Tuning, state: QpState) -> Check {
    for step in STATES {
        end.modify(&move_to(tuning, step))?;
        if step == state {
            break;
        }
    }
    Ok(())
}

fn states_advance_without_skipping<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = (rig.end()?, rig.end()?);
    let tuning = near.towards(&far);
    rig.expect("a new queue pair's state", near.state()?, Reset);
    for (from, to) in STATES.into_iter().flat_map(|from| STATES.map(|to| (from, to))) {
        start_in(&near, &tuning, from)?;
        let allowed = match (from, to) {
            (Reset, Error) => false,
            (_, Reset | Error) | (Reset | Init, Init) => true,
            (Init, ReadyToReceive) | (ReadyToReceive | ReadyToSend, ReadyToSend) => true,
            _ => false,
        };
        let moved = if from == to { near.move_to(to) } else { near.modify(&move_to(&tuning, to)) };
        let expected = if allowed { (None, to) } else { (Some(Errno::EINVAL.into()), from) };
        rig.expect(format_args!("{from} to {to}"), (refusal(moved), near.state()?), expected);
    }
    Ok(())
}

fn a_drained_send_queue_resumes<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    near.move_to(SendQueueDrained)?;
    rig.expect("the state", near.state()?, SendQueueDrained);
    carries(rig, &far, &near)?;
    near.move_to(ReadyToSend)?;
    carries(rig, &near, &far)
}

fn a_reset_queue_pair_connects_again<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    carries(rig, &near, &far)?;
    far.recv(1, &[rig.area(LEN, 1)?.sge()])?;
    near.move_to(Reset)?;
    far.move_to(Reset)?;
    far.is_quiet("for a receive that a reset dropped")?;
    near.join(&far)?;
    carries(rig, &near, &far)
}

fn each_move_takes_exactly_its_attributes<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = (rig.end()?, rig.end()?);
    let Tuning { init, rtr, rts } = near.towards(&far);
    macro_rules! refuses {
        ($state:ident, $sound:ident without $($needed:ident)*, with $($surplus:ident: $other:ident)*) => {
            $(let moved = near.modify(&QpAttributes { $needed: None, ..$sound });
            rig.refused(concat!(stringify!($sound without $needed)), moved, Errno::EINVAL);)*
            $(let moved = near.modify(&QpAttributes { $surplus: $other.$surplus, ..$sound });
            rig.refused(concat!(stringify!($sound with $surplus)), moved, Errno::EINVAL);)*
            rig.expect("the state after refused moves", near.state()?, $state);
        };
    }
    refuses!(Reset, init without pkey_index port access, with mtu_bytes: rtr timeout: rts);
    near.modify(&init)?;
    near.modify(&init)?;
    refuses!(Init, rtr without peer mtu_bytes peer_qp recv_psn max_dest_rd_atomic min_rnr_timer,
        with port: init send_psn: rts);
    near.modify(&QpAttributes { access: init.access, pkey_index: init.pkey_index, ..rtr })?;
    refuses!(ReadyToReceive, rts without send_psn timeout retry_count rnr_retry max_rd_atomic,
        with pkey_index: init recv_psn: rtr);
    let optional = |attributes| QpAttributes {
        access: Some(Access::REMOTE_READ),
        min_rnr_timer: Some(1),
        ..attributes
    };
    near.modify(&optional(rts))?;
    near.modify(&optional(QpAttributes::to_state(ReadyToSend)))?;
    let fail = QpAttributes::to_state(Error);
    refuses!(ReadyToSend, fail without, with timeout: rts);
    Ok(())
}

fn a_target_serves_from_ready_to_receive<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = (rig.end()?, rig.end()?);
    near.connect(&near.towards(&far))?;
    start_in(&far, &far.towards(&near), ReadyToReceive)?;
    carries(rig, &near, &far)?;
    let established = AsyncEvent::CommunicationEstablished { qp: far.number() };
    let raised = rig.events()?.contains(&established);
    rig.expect_family("the first packet raises an event", raised, false, true);
    Ok(())
}

fn a_target_that_connects_late_gets_the_message<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = (rig.end()?, rig.end()?);
    let (source, target) = (rig.area(LEN, 1)?, rig.area(LEN, 2)?);
    let tuning = far.towards(&near);
    near.connect(&near.towards(&far))?;
    far.modify(&tuning.init)?;
    far.recv(1, &[target.sge()])?;
    near.post(2, Operation::Send, source)?;
    near.is_quiet("while the target is in INIT")?;
    far.modify(&tuning.rtr)?;
    far.receives(1, LEN as u32)?;
    rig.holds("the message", target.span, 1);
    near.completes(2, Work::Send)
}

/// Expects a write to end so, and to leave its target as it was.
fn write_is_lost<B: Backend>(rig: &Rig<B>, near: &End<B>, outcome: Result<Work, Status>) -> Check {
    let (source, target) = (rig.area(64, 1)?, rig.area(64, 2)?);
    rig.expect("the write", near.perform(Operation::Write(target.remote()), source)?, outcome);
    rig.holds("the untouched target", target.span, 2);
    Ok(())
}

fn an_unready_target_does_not_answer<B: Backend>(rig: &Rig<B>) -> Check {
    for state in [Reset, Init, Error] {
        let (near, far) = (rig.end()?, rig.end()?);
        let mut tuning = near.towards(&far);
        tuning.impatient();
        near.connect(&tuning)?;
        start_in(&far, &far.towards(&near), state)?;
        write_is_lost(rig, &near, Err(Status::RetryExceeded))?;
    }
    Ok(())
}

fn sequence_numbers_have_24_bits<B: Backend>(rig: &Rig<B>) -> Check {
    // The first message crosses the end of the numbers.
    let (near, far) = rig.tuned_pair(|near, far| {
        (near.rts.send_psn, far.rtr.recv_psn) = (Some(0x5ff_fffe), Some(0xff_fffe));
    })?;
    carries(rig, &near, &far)?;
    carries(rig, &near, &far)
}

fn a_sender_that_is_ahead_exhausts_its_retries<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, _far) = rig.tuned_pair(|near, _| {
        near.impatient();
        near.rts.send_psn = Some(100);
    })?;
    write_is_lost(rig, &near, Err(Status::RetryExceeded))
}

fn a_sender_that_is_behind_succeeds_and_delivers_nothing<B: Backend>(rig: &Rig<B>) -> Check {
    // Only the sender starts again, so its next packet bears a number that the target has seen.
    let (near, far) = rig.pair()?;
    near.perform(Operation::Write(rig.area(8, 1)?.remote()), rig.area(8, 2)?)??;
    near.move_to(Reset)?;
    near.connect(&near.towards(&far))?;
    write_is_lost(rig, &near, Ok(Work::Write))
}

fn unequal_mtus_break_only_long_writes<B: Backend>(rig: &Rig<B>) -> Check {
    let (source, target) = (rig.area(LEN, 1)?, rig.area(LEN, 2)?);
    for mtus in [(512, 256), (256, 512)] {
        let (near, _far) = rig.tuned_pair(|near, far| {
            (near.rtr.mtu_bytes, far.rtr.mtu_bytes) = (Some(mtus.0), Some(mtus.1));
        })?;
        let write = |len| near.perform(Operation::Write(target.remote()), source.part(0, len));
        rig.expect(format_args!("one packet at {mtus:?}"), write(256)?, Ok(Work::Write));
        let refused = Err(Status::RemoteInvalidRequest);
        rig.expect(format_args!("several packets at {mtus:?}"), write(LEN)?, refused);
    }
    Ok(())
}

fn roce_resolves_the_route_at_ready_to_receive<B: Backend>(rig: &Rig<B>) -> Check {
    let nic = rig.nic();
    require(nic.port_info().link_layer == LinkLayer::Ethernet, "the port is not RoCE")?;
    let gids = rig.verbs.query_gids(nic.device(), nic.port())?;
    rig.note("the GID table", format_args!("{}", crate::nic::GidTable(gids.clone())));
    rig.confirm("no GID is InfiniBand's", gids.iter().all(|gid| gid.kind != GidKind::InfiniBand));
    let (near, far) = (rig.end()?, rig.end()?);
    let Tuning { init, rtr, .. } = near.towards(&far);
    let peer = rtr.peer.unwrap_or_default();
    let with = |route| QpAttributes { peer: Some(PeerAddress { route, ..peer }), ..rtr };
    near.modify(&init)?;
    rig.refused("an address with no route", near.modify(&with(None)), Errno::EINVAL);
    let unused = (0..=u8::MAX).rfind(|&index| gids.iter().all(|gid| gid.index != index));
    let source_gid_index = unused.unwrap_or(u8::MAX);
    let route = Route { source_gid_index, ..peer.route.unwrap_or_default() };
    rig.fails("an unused source GID", near.modify(&with(Some(route))));
    rig.expect("the state", near.state()?, Init);
    Ok(())
}

fn a_wrong_queue_pair_number_shows_only_as_retries<B: Backend>(rig: &Rig<B>) -> Check {
    // Any other number might be another program's.
    let unconnected = rig.end()?;
    let (near, _far) = rig.tuned_pair(|near, _| {
        near.impatient();
        near.rtr.peer_qp = Some(unconnected.number());
    })?;
    write_is_lost(rig, &near, Err(Status::RetryExceeded))
}
