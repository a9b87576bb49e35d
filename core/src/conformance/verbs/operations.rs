//! What each operation does, and in which order (V16 to V26).

use super::LEN;
use crate::backend::Errno;
use crate::backend::verbs::{Access, Immediate, Operation, SendFlags, Status, Work};
use crate::conformance::rig::{Area, Check, Rig, refusal, require};
use crate::{Backend, Verbs};

cases! { Nic:
    Legal [V16] a_send_takes_the_oldest_receive;
    Legal [V17 V23 L5] writes_and_reads_pass_the_target_by;
    Legal [V18] a_write_with_immediate_uses_a_receive_but_not_its_buffer;
    Legal [V19 L6] reads_beyond_the_limit_wait_their_turn;
    Mistaken [V19] a_target_that_allows_no_reads_refuses_them;
    Legal [V20] atomics_return_the_old_value;
    Mistaken [V20] a_misaligned_atomic_fails;
    Mistaken [V20] a_short_atomic_buffer_is_refused_or_overrun;
    Legal [V21 L6] atomics_through_one_nic_are_indivisible;
    Legal [V22] a_queue_completes_in_posting_order;
    Legal [V23 L4] one_receive_shows_the_earlier_writes;
    Legal [V24 V25 L5] a_flag_lands_after_its_data;
    Legal [V26 L5] a_fence_waits_for_an_earlier_read;
    Legal [V15 V28] a_long_message_arrives_whole;
}

const IMMEDIATE: Immediate = Immediate::new(0x0102_0304);

fn a_send_takes_the_oldest_receive<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source) = (rig.pair()?, rig.area(LEN, 1)?);
    let (large, small) = (rig.area(LEN, 2)?, rig.area(100, 3)?);
    far.recv(1, &[large.sge()])?;
    far.recv(2, &[small.sge()])?;
    near.post(3, Operation::Send, source.part(0, 31))?;
    near.post(4, Operation::SendWithImmediate(IMMEDIATE), source.part(0, 100))?;
    far.receives(1, 31)?;
    far.completes(2, Work::Received { len: 100, immediate: Some(IMMEDIATE) })?;
    rig.holds("the first message", large.span.slice(0, 31), 1);
    rig.holds("the rest of its receive", large.span.slice(248, LEN - 248), 2);
    rig.holds("the second message", small.span, 1);
    near.completes(3, Work::Send)?;
    near.completes(4, Work::Send)
}

fn writes_and_reads_pass_the_target_by<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    let (source, target, back) = (rig.area(LEN, 1)?, rig.area(LEN, 2)?, rig.area(LEN, 3)?);
    far.recv(1, &[])?;
    near.post(2, Operation::Write(target.remote()), source)?;
    near.post(3, Operation::Read(target.remote()), back)?;
    near.completes(2, Work::Write)?;
    near.completes(3, Work::Read)?;
    rig.holds("what was read back", back.span, 1);
    far.is_quiet("at the target")
}

fn a_write_with_immediate_uses_a_receive_but_not_its_buffer<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    let (source, target, unused) = (rig.area(LEN, 1)?, rig.area(LEN, 2)?, rig.area(8, 3)?);
    near.post(1, Operation::WriteWithImmediate(target.remote(), IMMEDIATE), source)?;
    near.is_quiet("while there is no receive")?;
    far.recv(2, &[unused.sge()])?;
    far.completes(2, Work::ReceivedWrite { len: LEN as u32, immediate: IMMEDIATE })?;
    rig.holds("the target", target.span, 1);
    rig.holds("the receive's own buffer", unused.span, 3);
    near.completes(1, Work::Write)
}

fn reads_beyond_the_limit_wait_their_turn<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), source) = (rig.pair()?, rig.area(LEN, 1)?);
    let copies: Vec<Area> = (2..10).map(|seed| rig.area(LEN, seed)).collect::<Check<_>>()?;
    for (id, &copy) in (0..).zip(&copies) {
        near.post(id, Operation::Read(source.remote()), copy)?;
    }
    for (id, copy) in (0..).zip(&copies) {
        near.completes(id, Work::Read)?;
        rig.holds(format_args!("read {id}"), copy.span, 1);
    }
    Ok(())
}

fn a_target_that_allows_no_reads_refuses_them<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, _far) = rig.tuned_pair(|_, far| far.rtr.max_dest_rd_atomic = Some(0))?;
    let read = near.perform(Operation::Read(rig.area(8, 1)?.remote()), rig.area(8, 2)?)?;
    rig.expect("the read", read, Err(Status::RemoteInvalidRequest));
    Ok(())
}

/// Two registered words, the first holding `value`.
fn atomic_word<B: Backend>(rig: &Rig<B>, value: u64) -> Check<Area> {
    require(rig.nic().info().atomics, "the NIC has no atomics")?;
    let words = rig.area(16, 1)?;
    rig.write(words.span, &value.to_ne_bytes());
    Ok(words)
}

fn atomics_return_the_old_value<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), old) = (rig.pair()?, rig.area(8, 2)?);
    let word = atomic_word(rig, 0xffff_ffff)?.remote();
    let swap =
        |expected, swap| (Operation::CompareSwap { word, expected, swap }, Work::CompareSwap);
    let add = |add| (Operation::FetchAdd { word, add }, Work::FetchAdd);
    for ((operation, work), before) in [
        (add(1), 0xffff_ffff),
        (swap(0, 7), 1 << 32),
        (swap(1 << 32, u64::MAX), 1 << 32),
        (add(3), u64::MAX),
        (add(0), 2),
    ] {
        let outcome = (near.perform(operation, old)?, rig.word(old.span));
        rig.expect(format_args!("{operation:?}"), outcome, (Ok(work), before));
    }
    Ok(())
}

fn a_misaligned_atomic_fails<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), old) = (rig.pair()?, rig.area(8, 2)?);
    let word = atomic_word(rig, 0)?.remote().offset(4);
    let outcome = match refusal(near.post(1, Operation::FetchAdd { word, add: 1 }, old)) {
        Some(cause) => Err(cause),
        None => Ok(near.outcome()?),
    };
    let (at_post, at_target) = (Err(Errno::EINVAL.into()), Ok(Err(Status::RemoteInvalidRequest)));
    rig.expect_family("the post, and then the request", outcome, at_post, at_target);
    Ok(())
}

fn atomics_through_one_nic_are_indivisible<B: Backend>(rig: &Rig<B>) -> Check {
    const EACH: u64 = 16;
    let (pairs, word) = ([rig.pair()?, rig.pair()?], atomic_word(rig, 0)?.remote());
    let olds = rig.area(2 * EACH * 8, 2)?;
    for id in 0..2 * EACH {
        let add = Operation::FetchAdd { word, add: 1 };
        pairs[id as usize % 2].0.post(id, add, olds.part(8 * id, 8))?;
    }
    let mut seen = Vec::new();
    for id in 0..2 * EACH {
        pairs[id as usize % 2].0.completes(id, Work::FetchAdd)?;
        seen.push(rig.word(olds.span.slice(8 * id, 8)));
    }
    seen.sort_unstable();
    rig.expect("the old values", seen, (0..2 * EACH).collect());
    Ok(())
}

fn a_queue_completes_in_posting_order<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), long) = (rig.pair()?, rig.area(16 * LEN, 1)?);
    let mut expected = Vec::new();
    for round in 0..4 {
        let (copy, target) = (rig.area(long.span.len, 2)?, rig.area(8, 3)?);
        far.recv(round, &[rig.area(8, 4)?.sge()])?;
        for (operation, local, work) in [
            (Operation::Read(long.remote()), copy, Work::Read),
            (Operation::Write(target.remote()), long.part(0, 8), Work::Write),
            (Operation::Send, long.part(0, 8), Work::Send),
        ] {
            near.post(expected.len() as u64, operation, local)?;
            expected.push(work);
        }
    }
    (0..).zip(expected).try_for_each(|(id, work)| near.completes(id, work))?;
    (0..4).try_for_each(|round| far.receives(round, 8))
}

fn one_receive_shows_the_earlier_writes<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source) = (rig.pair()?, rig.area(4 * LEN, 1)?);
    for access in [Access::ALL_RIGHTS, Access::all()] {
        let target = rig.area_with(4 * LEN, 2, access)?;
        far.recv(1, &[])?;
        for at in (0..4).map(|part| part * LEN) {
            let write = Operation::Write(target.remote().offset(at));
            near.post_with(2, write, &[source.part(at, LEN).sge()], SendFlags::empty())?;
        }
        near.post_with(3, Operation::Send, &[], SendFlags::SIGNALED)?;
        far.receives(1, 0)?;
        rig.holds(format_args!("writes into a region with {access:?}"), target.span, 1);
        near.completes(3, Work::Send)?;
    }
    Ok(())
}

fn a_flag_lands_after_its_data<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    let (source, target) = (rig.area(16 * LEN, 0)?, rig.area(16 * LEN, 0)?);
    let (value, flag) = (rig.area(8, 0)?, rig.area(8, 0)?);
    rig.note("one write's bytes land in order", rig.verbs.writes_land_in_order(&far.qp));
    for round in 1..=8u64 {
        rig.fill(source.span, round);
        rig.write(value.span, &round.to_ne_bytes());
        near.post_with(0, Operation::Write(target.remote()), &[source.sge()], SendFlags::empty())?;
        near.post(round, Operation::Write(flag.remote()), value)?;
        rig.wait_flag(flag.span, round)?;
        rig.holds(format_args!("round {round}"), target.span, round);
        near.completes(round, Work::Write)?;
    }
    Ok(())
}

fn a_fence_waits_for_an_earlier_read<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    let (source, relay, target) = (rig.area(LEN, 1)?, rig.area(LEN, 2)?, rig.area(LEN, 3)?);
    far.recv(1, &[target.sge()])?;
    near.post_with(2, Operation::Read(source.remote()), &[relay.sge()], SendFlags::empty())?;
    near.post_with(3, Operation::Send, &[relay.sge()], SendFlags::FENCE | SendFlags::SIGNALED)?;
    far.receives(1, LEN as u32)?;
    rig.holds("what was read and sent on", target.span, 1);
    near.completes(3, Work::Send)
}

fn a_long_message_arrives_whole<B: Backend>(rig: &Rig<B>) -> Check {
    let len = (1 << 20) + 3;
    let ((near, _far), source) = (rig.pair()?, rig.area(len, 1)?);
    let (target, back) = (rig.area(len + 1, 2)?.part(1, len), rig.area(len, 3)?);
    for (operation, local) in
        [(Operation::Write(target.remote()), source), (Operation::Read(target.remote()), back)]
    {
        near.perform(operation, local)??;
    }
    rig.holds("what was written and read back", back.span, 1);
    Ok(())
}

fn a_short_atomic_buffer_is_refused_or_overrun<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), old) = (rig.pair()?, rig.area(8, 2)?);
    let word = atomic_word(rig, u64::MAX)?.remote();
    let posted = near.post(1, Operation::FetchAdd { word, add: 1 }, old.part(0, 4));
    let outcome = match refusal(posted) {
        Some(cause) => Err(cause),
        None => Ok((near.outcome()?, rig.word(old.span))),
    };
    let (refused, overrun) = (Err(Errno::EINVAL.into()), Ok((Ok(Work::FetchAdd), u64::MAX)));
    rig.expect_family("the post, and then all 8 bytes", outcome, refused, overrun);
    Ok(())
}
