//! What a post call takes and refuses (V7 to V15).

use super::LEN;
use crate::backend::Errno;
use crate::backend::verbs::{
    Family, Immediate, LocalKey, Operation, Payload, PostError, QpState, Remote, SendFlags,
    SendRequest, Sge, Status, Work,
};
use crate::conformance::rig::{Check, End, QUIET, Rig, refusal};
use crate::{Backend, Host, HostExt, Pattern, Verbs};

cases! { Nic:
    Mistaken [V7] posting_too_early_is_refused;
    Legal [V7 V32] posting_to_a_failed_queue_pair_flushes;
    Mistaken [V8] a_list_stops_at_the_first_refusal;
    Legal [V9] sizes_are_rounded_up;
    Mistaken [V9] full_queues_refuse_requests;
    Legal [V10 V11 L3] only_signaled_requests_complete;
    Legal [V10] a_queue_pair_can_signal_everything;
    Mistaken [V10] unsignaled_requests_keep_their_slots_on_mlx5;
    Legal [V12 L3] an_inline_source_is_free_on_return;
    Mistaken [V12 V13] oversized_requests_are_refused;
    Legal [V13] entries_form_one_stream_of_bytes;
    Legal [V14 L7] empty_messages_need_no_key;
    Mistaken [V15] four_gibibytes_are_refused_and_not_cut_short;
}

/// Expects the refusal that each family gives.
fn refused_by_family<B: Backend, T>(rig: &Rig<B>, what: &str, posted: Result<T, PostError>) {
    let codes = [Errno::EINVAL, Errno::ENOMEM].map(|errno| Some(errno.into()));
    rig.expect_family(what, refusal(posted), codes[0], codes[1]);
}

fn posting_too_early_is_refused<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far, area) = (rig.end()?, rig.end()?, rig.area(LEN, 1)?);
    let tuning = near.towards(&far);
    rig.refused("a receive in RESET", near.recv(1, &[area.sge()]), Errno::EINVAL);
    refused_by_family(rig, "a send in RESET", near.post(2, Operation::Send, area));
    near.modify(&tuning.init)?;
    near.recv(3, &[area.sge()])?;
    refused_by_family(rig, "a send in INIT", near.post(4, Operation::Send, area));
    near.modify(&tuning.rtr)?;
    refused_by_family(rig, "a send in RTR", near.post(5, Operation::Send, area));
    near.is_quiet("for a refused request")
}

fn posting_to_a_failed_queue_pair_flushes<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), area) = (rig.pair()?, rig.area(LEN, 1)?);
    near.move_to(QpState::Error)?;
    near.post_with(1, Operation::Send, &[area.sge()], SendFlags::empty())?;
    rig.expect("the send", near.next()?, (1, Err(Status::Flushed)));
    near.recv(2, &[area.sge()])?;
    // Soft-RoCE's library does not tell the kernel of a receive, so only a flush that is under
    // way, or the next one, finds it.
    rig.host.sleep(QUIET);
    let at_once =
        near.poll()?.map(|done| (done.id, done.outcome.map_err(|failure| failure.status)));
    let flushed = Some((2, Err(Status::Flushed)));
    let allowed = rig.by_family(&[None, flushed], &[flushed]);
    rig.expect_any("the receive", at_once, &allowed);
    if at_once.is_none() {
        near.move_to(QpState::Error)?;
        rig.expect("the receive, after another move", near.next()?, (2, Err(Status::Flushed)));
    }
    Ok(())
}

fn a_list_stops_at_the_first_refusal<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), source, target) = (rig.pair()?, rig.area(8, 1)?, rig.area(8, 2)?);
    let too_many = vec![source.sge(); near.capacity().send_sges as usize + 1];
    let write = |id, sges| SendRequest::signaled(id, Operation::Write(target.remote()), sges);
    let one = &too_many[..1];
    let posted =
        near.post_list(&[write(1, one), write(2, one), write(3, &too_many), write(4, one)]);
    rig.expect("requests posted", posted.err().map(|refused| refused.posted), Some(2));
    near.completes(1, Work::Write)?;
    near.completes(2, Work::Write)?;
    near.is_quiet("after the refused request")
}

fn sizes_are_rounded_up<B: Backend>(rig: &Rig<B>) -> Check {
    let (got, asked) = (rig.end()?.capacity(), End::<B>::CAPACITY);
    let entries = rig.verbs.cq_capacity(&rig.nic().create_cq(100)?);
    rig.note(format_args!("asked for {asked:?}, got"), got);
    rig.note("a completion queue of 100 holds", entries);
    let enough = got.send_depth >= asked.send_depth
        && got.recv_depth >= asked.recv_depth
        && got.send_sges >= asked.send_sges
        && got.recv_sges >= asked.recv_sges
        && got.inline_bytes >= asked.inline_bytes;
    rig.confirm("each size is at least what was asked for", enough && entries >= 100);
    Ok(())
}

fn full_queues_refuse_requests<B: Backend>(rig: &Rig<B>) -> Check {
    // The target has no receive, so no send ever finishes.
    let ((near, _far), source, target) = (rig.pair()?, rig.area(8, 1)?, rig.area(8, 2)?);
    for id in 0..near.capacity().send_depth {
        near.post(id.into(), Operation::Send, source)?;
    }
    rig.refused("one more send", near.post(0, Operation::Send, source), Errno::ENOMEM);
    for id in 0..near.capacity().recv_depth {
        near.recv(id.into(), &[target.sge()])?;
    }
    rig.refused("one more receive", near.recv(0, &[target.sge()]), Errno::ENOMEM);
    Ok(())
}

fn only_signaled_requests_complete<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source) = (rig.pair()?, rig.area(LEN, 1)?);
    let (first, second) = (rig.area(LEN, 2)?, rig.area(LEN, 3)?);
    far.recv(1, &[first.sge()])?;
    far.recv(2, &[second.sge()])?;
    near.post_with(3, Operation::Send, &[source.sge()], SendFlags::empty())?;
    near.post(4, Operation::Send, rig.area(LEN, 4)?)?;
    near.completes(4, Work::Send)?;
    rig.fill(source.span, 5);
    far.receives(1, LEN as u32)?;
    far.receives(2, LEN as u32)?;
    rig.holds("the unsignaled message", first.span, 1);
    near.is_quiet("for the unsignaled send")
}

fn a_queue_pair_can_signal_everything<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = (rig.end_with(rig.nic().create_cq(8)?, None, true)?, rig.end()?);
    near.join(&far)?;
    let write = Operation::Write(rig.area(8, 1)?.remote());
    near.post_with(1, write, &[rig.area(8, 2)?.sge()], SendFlags::empty())?;
    near.completes(1, Work::Write)
}

fn unsignaled_requests_keep_their_slots_on_mlx5<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source, target) = (rig.pair()?, rig.area(8, 1)?, rig.area(8, 2)?);
    let depth = near.capacity().send_depth;
    far.recv(1, &[])?;
    for id in 1..=depth {
        let operation = match id == depth {
            true => Operation::WriteWithImmediate(target.remote(), Immediate::new(0)),
            false => Operation::Write(target.remote()),
        };
        near.post_with(id.into(), operation, &[source.sge()], SendFlags::empty())?;
    }
    far.outcome()??;
    near.is_quiet("for unsignaled writes")?;
    let mut one_more = None;
    let deadline = rig.host.now() + rig.patience_on(Family::Rxe);
    rig.host.poll_until(deadline, || {
        one_more = refusal(near.post(0, Operation::Write(target.remote()), source));
        one_more.is_none().then_some(())
    });
    rig.expect_family("one more write's refusal", one_more, None, Some(Errno::ENOMEM.into()));
    Ok(())
}

fn an_inline_source_is_free_on_return<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    let len = near.capacity().inline_bytes;
    let [source, first, second] = [1, 2, 3].map(|seed| rig.area(len.into(), seed));
    let (source, first, second) = (source?, first?, second?);
    let keyless = Sge { key: LocalKey(0), ..source.sge() };
    near.post_with(1, Operation::Send, &[keyless], SendFlags::INLINE)?;
    rig.fill(source.span, 4);
    let bytes = Pattern::seeded(5).to_vec(len as usize);
    let (payload, flags) = (Payload::Inline(&bytes), SendFlags::SIGNALED);
    near.post_list(&[SendRequest { id: 2, operation: Operation::Send, payload, flags }])?;
    drop(bytes);
    // Only now can the sends land, so they were copied when they were posted.
    far.recv(3, &[first.sge()])?;
    far.recv(4, &[second.sge()])?;
    far.receives(3, len)?;
    far.receives(4, len)?;
    rig.holds("the first message", first.span, 1);
    rig.holds("the second message", second.span, 5);
    near.completes(2, Work::Send)
}

fn oversized_requests_are_refused<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), area) = (rig.pair()?, rig.area(LEN, 1)?);
    let (capacity, entries) =
        (near.capacity(), |count: u32| vec![area.part(0, 8).sge(); count as usize]);
    let long = [area.part(0, u64::from(capacity.inline_bytes) + 1).sge()];
    let send = |sges: &[Sge], flags| near.post_with(1, Operation::Send, sges, flags);
    refused_by_family(rig, "too many inline bytes", send(&long, SendFlags::INLINE));
    let many = entries(capacity.send_sges + 1);
    refused_by_family(rig, "too many entries in a send", send(&many, SendFlags::SIGNALED));
    let many = entries(capacity.recv_sges + 1);
    rig.refused("too many entries in a receive", near.recv(2, &many), Errno::EINVAL);
    Ok(())
}

fn entries_form_one_stream_of_bytes<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source, target) = (rig.pair()?, rig.area(LEN, 1)?, rig.area(LEN, 2)?);
    let gather = [(3000, 1500), (0, 1), (100, 999)].map(|(at, len)| source.part(at, len).sge());
    let scatter = [(4000, 700), (7, 1300), (2000, 500)].map(|(at, len)| target.part(at, len).sge());
    let stream = |sges: &[Sge]| sges.iter().flat_map(|sge| rig.read(sge.span)).collect::<Vec<u8>>();
    far.recv(1, &scatter)?;
    near.post_with(2, Operation::Send, &gather, SendFlags::SIGNALED)?;
    far.receives(1, 2500)?;
    near.completes(2, Work::Send)?;
    rig.confirm("a send keeps the order of both lists", stream(&scatter) == stream(&gather));
    near.post_with(3, Operation::Read(source.remote()), &scatter, SendFlags::SIGNALED)?;
    near.completes(3, Work::Read)?;
    let range = rig.read(source.span.slice(0, 2500));
    rig.confirm("a read scatters one range", stream(&scatter) == range);
    Ok(())
}

fn empty_messages_need_no_key<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    let (nowhere, immediate) = (Remote::default().offset(0xdead), Immediate::new(5));
    far.recv(1, &[])?;
    far.recv(2, &[])?;
    for (operation, work) in [
        (Operation::Send, Work::Send),
        (Operation::Write(nowhere), Work::Write),
        (Operation::WriteWithImmediate(nowhere, immediate), Work::Write),
        (Operation::Read(nowhere), Work::Read),
    ] {
        near.post_with(3, operation, &[], SendFlags::SIGNALED)?;
        rig.expect(format_args!("{operation:?}"), near.outcome()?, Ok(work));
    }
    far.receives(1, 0)?;
    far.completes(2, Work::ReceivedWrite { len: 0, immediate })
}

fn four_gibibytes_are_refused_and_not_cut_short<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), area) = (rig.pair()?, rig.area(8, 1)?);
    let limit = rig.nic().port_info().max_message_bytes;
    let allowed = rig.by_family(&[8 << 20, 1 << 31], &[1 << 30, 1 << 31]);
    rig.expect_any("the longest message", limit, &allowed);
    let huge = Sge { span: area.span.ptr.span((4 << 30) + 8), ..area.sge() };
    let posted = near.post_with(1, Operation::Send, &[huge], SendFlags::SIGNALED);
    rig.refused("the send", posted, Errno::EINVAL);
    Ok(())
}
