//! Queues that overflow or run dry, lengths, counters and peers that die.

use std::time::Duration;

use gdrkit::Time;
use gdrkit::backend::Errno;
use gdrkit::backend::verbs::*;
use gdrkit::prelude::*;
use gdrkit_sim::{Fault, FindingKind, When};
use rstest::rstest;

use crate::lab::{Lab, SLOW, caught, one, says, silent, two};

fn share_a_completion_queue(lab: &Lab, entries: u32) {
    let (cq, x) = (lab.verbs.create_cq(&lab.device, entries, None).unwrap(), lab.on_host(128));
    let qps = [(); 2].map(|()| lab.connect_with(lab.new_qp(&cq, 8), |_, _| ()));
    let target = lab.swap(x.remote());
    if lab.is_a() {
        (0..16).for_each(|index| {
            lab.write(&qps[index as usize / 8], x.part(0, 8), target.offset(index * 8))
        });
        lab.host.sleep(10 * SLOW);
        let polled = lab.verbs.poll(&cq, &mut [Completion::EMPTY; 16]);
        assert_eq!(polled.ok(), (entries >= 16).then_some(16));
    }
}

#[test]
fn c14_completion_queue_overrun() {
    let finding = caught(two(), FindingKind::CqOverrun, |lab| share_a_completion_queue(lab, 8));
    says(&finding, &["made for 8 entries", "from queue pair"]);
}

#[test]
fn c14_twin() {
    silent(two(), |lab| share_a_completion_queue(lab, 16));
}

/// Posts writes to a queue of 16, and returns the number of the first that is refused, and why.
fn post_writes(lab: &Lab, count: u64, signal_every: u64, polls: bool) -> Option<(u64, String)> {
    let (qp, x) = (lab.connect_with(lab.new_qp(&lab.cq, 16), |_, _| ()), lab.on_host(8));
    let target = lab.swap(x.remote());
    for number in (1..=count).filter(|_| lab.is_a()) {
        let signals = number % signal_every == 0;
        let flags = if signals { SendFlags::SIGNALED } else { SendFlags::empty() };
        if let Err(refusal) = lab.try_post(&qp, Operation::Write(target), &[x.sge()], flags) {
            assert!(refusal.error.is(Errno::ENOMEM));
            return Some((number, refusal.to_string()));
        }
        lab.complete((signals && polls).into());
    }
    None
}

#[test]
fn c15_send_queue_fills_with_unsignaled_requests() {
    let finding = caught(two(), FindingKind::UnsignaledOverflow, |lab| {
        let refusal = post_writes(lab, 17, 32, true);
        assert!(
            !lab.is_a()
                || refusal.is_some_and(
                    |(number, why)| number == 17 && why.contains("polling cannot help")
                )
        );
    });
    says(&finding, &["all 16 slots"]);
}

#[test]
fn c15_acknowledgement_was_left_out_of_the_depth() {
    let (number, why) =
        two().run(|rank| post_writes(&Lab::new(rank), 17, 1, false)).remove(0).unwrap();
    assert!(number == 17 && why.contains("poll their completions first"), "{why}");
}

#[test]
fn c15_twin() {
    silent(two(), |lab| assert_eq!(post_writes(lab, 24, 8, true), None));
}

#[test]
fn c16_receiver_not_ready_without_retries() {
    let finding = caught(two(), FindingKind::FailedRequest, |lab| {
        let qp = lab.connect_with(lab.new_qp(&lab.cq, 4), |_, send| send.rnr_retry = Some(0));
        if lab.is_a() {
            lab.send(&qp, lab.on_host(8));
            assert_eq!(lab.next(), Err(Status::RnrRetryExceeded));
        }
    });
    says(&finding, &["had no receive posted", "RNR_RETRY_EXC_ERR"]);
}

fn reconnect(lab: &Lab, reposts_after: Option<Duration>) {
    let (qp, x) = (lab.connect(), lab.on_host(8));
    lab.receive(&qp, &[x.sge()]);
    lab.verbs.modify_qp(&qp, &QpAttributes::to_state(QpState::Reset)).unwrap();
    lab.bring_up(&qp, lab.swap((lab.address(), lab.verbs.qp_number(&qp))), |_, _| ());
    lab.swap(());
    match (lab.is_a(), reposts_after) {
        (true, _) => lab.send(&qp, x),
        (false, Some(delay)) => {
            lab.host.sleep(delay);
            lab.receive(&qp, &[x.sge()]);
        }
        (false, None) => {}
    }
    lab.complete(1);
}

#[test]
fn c16_receives_are_not_reposted_after_a_reset() {
    let finding = caught(two(), FindingKind::Deadlock, |lab| reconnect(lab, None));
    says(&finding, &["is repeated because the peer has no receive posted", "turns a message away"]);
}

#[rstest]
fn c16_twin(#[values(Duration::ZERO, 5 * SLOW)] delay: Duration) {
    silent(two(), |lab| reconnect(lab, Some(delay)));
}

/// Writes `len` bytes in requests of at most `piece`.
fn write_a_lot(lab: &Lab, len: u64, piece: u64) -> Result<(), String> {
    let (qp, source, target) = (lab.loopback(), lab.on_host(len), lab.on_host(len));
    lab.fill(source.span, 1);
    for offset in (0..len).step_by(piece as usize) {
        let (write, sge) = (
            Operation::Write(target.remote().offset(offset)),
            source.part(offset, piece.min(len - offset)).sge(),
        );
        lab.try_post(&qp, write, &[sge], SendFlags::SIGNALED)
            .map_err(|refusal| refusal.to_string())?;
        lab.next().map_err(|status| status.to_string())?;
    }
    assert!(lab.holds(target.span, 1));
    Ok(())
}

#[test]
fn c17_message_longer_than_the_port_allows() {
    let finding = caught(one(), FindingKind::FailedRequest, |lab| {
        assert!(write_a_lot(lab, (1 << 30) + 4, 1 << 40).unwrap_err().contains("LOC_LEN_ERR"));
    });
    says(&finding, &["1073741828 bytes exceed the port's limit of 1073741824"]);
}

#[test]
fn c17_message_longer_than_32_bits() {
    let refusal = one()
        .run(|rank| write_a_lot(&Lab::new(rank), (4 << 30) + 16, 1 << 40))
        .remove(0)
        .unwrap_err();
    assert!(refusal.contains("4294967312 bytes do not fit"), "{refusal}");
}

#[test]
fn c17_twin() {
    silent(one(), |lab| write_a_lot(lab, (4 << 30) + 16, 1 << 30).unwrap());
}

fn send_nothing(lab: &Lab, entries: usize) {
    let (qp, empty) = (lab.loopback(), lab.on_host(8).part(0, 0));
    lab.receive(&qp, &[]);
    lab.try_post(&qp, Operation::Send, &[empty.sge()][..entries], SendFlags::empty()).unwrap();
    assert_eq!(lab.next(), Ok(Work::Received { len: 0, immediate: None }));
    let refusal =
        unsafe { lab.verbs.register(&lab.domain, empty.span, Access::empty()) }.err().unwrap();
    assert!(refusal.is(Errno::EINVAL));
}

#[test]
fn c18_zero_length() {
    says(
        &caught(one(), FindingKind::EmptyEntry, |lab| send_nothing(lab, 1)),
        &["2 GiB", "post an empty list"],
    );
}

#[test]
fn c18_twin() {
    silent(one(), |lab| send_nothing(lab, 0));
}

fn delivered(lab: &Lab, immediate: Immediate) -> Immediate {
    let qp = lab.loopback();
    lab.receive(&qp, &[]);
    lab.try_post(&qp, Operation::SendWithImmediate(immediate), &[], SendFlags::empty()).unwrap();
    let Ok(Work::Received { immediate: Some(immediate), .. }) = lab.next() else {
        panic!("no immediate came")
    };
    immediate
}

#[test]
fn c19_immediate_in_the_wrong_byte_order() {
    let slots =
        one().run(|rank| delivered(&Lab::new(rank), Immediate::from_raw(1u32.to_le())).value());
    assert_eq!(slots, [16_777_216]);
}

#[test]
fn c19_twin() {
    silent(one(), |lab| {
        let immediate = delivered(lab, Immediate::new(0x0102_0304));
        assert_eq!(
            (immediate.value(), immediate.to_raw().to_ne_bytes()),
            (0x0102_0304, [1, 2, 3, 4])
        );
    });
}

/// Sends 32 messages through a ring of 4, waiting for it to be free after each lap.
fn run_a_ring_past_32_bits(lab: &Lab, in_flight: fn(u32, u32) -> i64) {
    let (qp, x) = (lab.loopback(), lab.on_host(16));
    let (mut posted, mut done) = (u32::MAX - 7, u32::MAX - 7);
    for _ in 0..8 {
        for _ in 0..4 {
            lab.write(&qp, x.part(0, 8), x.remote().offset(8));
            posted = posted.wrapping_add(1);
        }
        // Widened, the difference is hugely negative once `posted` has wrapped, and nothing is reaped.
        while in_flight(posted, done) > 0 {
            lab.complete(1);
            done = done.wrapping_add(1);
        }
        lab.host.poll_until(Time::NEVER, || (posted == done).then_some(()));
    }
}

#[test]
fn c20_counter_wraps_around() {
    let widened = |posted, done| i64::from(posted) - i64::from(done);
    let finding = caught(one(), FindingKind::Deadlock, |lab| run_a_ring_past_32_bits(lab, widened));
    says(&finding, &["no work is in flight", "thread `main` of rank 0 waits in idle", file!()]);
}

#[test]
fn c20_twin() {
    silent(one(), |lab| {
        run_a_ring_past_32_bits(lab, |posted, done| posted.wrapping_sub(done).into())
    });
}

/// B waits for a message, which A sends after a while. Returns whether it came.
fn wait_for_a_peer(lab: &Lab, patience: Time) -> bool {
    let (qp, x) = (lab.connect(), lab.on_host(8));
    if lab.is_a() {
        lab.host.sleep(20 * SLOW);
        lab.send(&qp, x);
        return lab.next().is_ok();
    }
    lab.receive(&qp, &[x.sge()]);
    let has_come = || lab.verbs.poll(&lab.cq, &mut [Completion::EMPTY]).unwrap() == 1;
    if patience == Time::NEVER {
        while !has_come() {}
        return true;
    }
    lab.host.poll_until(patience, || has_come().then_some(())).is_some()
}

#[test]
fn c21_endless_wait_after_a_peer_dies() {
    let outcome = two()
        .fault(Fault::Kill { rank: 0 }, When::call(0, "post_send", 1))
        .try_run(|rank| wait_for_a_peer(&Lab::new(rank), Time::NEVER));
    says(
        outcome.finding(FindingKind::Deadlock),
        &["rank 1 waits in poll", "1 receives that no message has reached", "Kill { rank: 0 }"],
    );
}

#[rstest]
fn c21_twin(#[values(false, true)] link_is_cut: bool) {
    let cut = Fault::LinkDown { node: 0, nic: usize::from(!link_is_cut) };
    silent(two().fault(cut, When::call(0, "post_send", 1)), |lab| {
        assert_eq!(wait_for_a_peer(lab, Time::ZERO + 1000 * SLOW), !link_is_cut);
    });
}
