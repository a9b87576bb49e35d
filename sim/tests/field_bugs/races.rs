//! Missing order between CPUs, streams and NICs.

use std::sync::Arc;

use gdrkit::backend::gpu::Kernel;
use gdrkit::backend::verbs::{Operation, SendFlags};
use gdrkit::prelude::*;
use gdrkit_sim::{FindingKind, Sim};
use rstest::rstest;

use crate::lab::*;

#[derive(Clone, Copy)]
enum Awaited {
    Nothing,
    AnotherStream,
    Stream,
    Event,
}

fn send_after_kernel(lab: &Lab, awaited: Awaited) {
    let (qp, x, stream) = (lab.connect(), lab.on_gpu(LEN), lab.stream());
    if !lab.is_a() {
        lab.receive(&qp, &[x.sge()]);
        lab.complete(1);
        let is_right = lab.gpu_holds(x.span, 1);
        return assert!(is_right || matches!(awaited, Awaited::Nothing | Awaited::AnotherStream));
    }
    lab.launch_fill(&stream, x.span, 1);
    match awaited {
        Awaited::Nothing => {}
        Awaited::AnotherStream => lab.sync(&lab.stream()),
        Awaited::Stream => lab.sync(&stream),
        Awaited::Event => lab.gpu.synchronize_event(&lab.record(&stream)).unwrap(),
    }
    lab.send(&qp, x);
    lab.complete(1);
}

#[rstest]
fn c01_send_starts_before_the_kernel_has_finished(
    #[values(Awaited::Nothing, Awaited::AnotherStream)] awaited: Awaited,
) {
    let finding = caught(two(), FindingKind::DataRace, |lab| send_after_kernel(lab, awaited));
    says(&finding, &["fill kernel", "a send", "a wait for stream 1 of rank 0"]);
    assert!(finding.evidence[..2].iter().all(|access| access.site.unwrap().file() == file!()));
}

#[rstest]
fn c01_twin(#[values(Awaited::Stream, Awaited::Event)] awaited: Awaited) {
    silent(two(), |lab| send_after_kernel(lab, awaited));
}

#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    AtOnce,
    AfterPoll,
    Inline,
    AfterLaterSignal,
}

fn two_messages_from_one_buffer(lab: &Lab, reuse: Reuse) {
    let (qp, x) = (lab.connect(), lab.on_host(192));
    if !lab.is_a() {
        (0..3).for_each(|slot| lab.receive(&qp, &[x.part(slot * 64, 64).sge()]));
        lab.complete(3);
        return assert!(
            reuse == Reuse::AtOnce
                || lab.holds(x.span.slice(0, 64), 1) && lab.holds(x.span.slice(128, 64), 2)
        );
    }
    let (message, other) = (x.part(0, 64), x.part(64, 64));
    lab.fill(message.span, 1);
    let flags = match reuse {
        Reuse::Inline => SendFlags::INLINE,
        Reuse::AfterLaterSignal => SendFlags::empty(),
        _ => SendFlags::SIGNALED,
    };
    lab.post(&qp, Operation::Send, message, flags);
    lab.send(&qp, other);
    let early = usize::from(matches!(reuse, Reuse::AfterPoll | Reuse::AfterLaterSignal));
    lab.complete(early);
    lab.fill(message.span, 2);
    lab.send(&qp, message);
    lab.complete(2 + usize::from(flags == SendFlags::SIGNALED) - early);
}

#[test]
fn c02_send_buffer_rewritten_before_its_completion() {
    let finding = caught(two(), FindingKind::BufferInFlight, |lab| {
        two_messages_from_one_buffer(lab, Reuse::AtOnce)
    });
    says(&finding, &["in a send", "thread `main` of rank 0", "poll"]);
}

#[rstest]
fn c02_twin(#[values(Reuse::AfterPoll, Reuse::Inline, Reuse::AfterLaterSignal)] reuse: Reuse) {
    silent(two(), |lab| two_messages_from_one_buffer(lab, reuse));
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flush {
    None,
    Driver,
    LoopbackRead,
    LaunchAfterwards,
}

pub fn kernel_reads_a_remote_write(lab: &Lab, flush: Flush) {
    let (qp, payload, copy) = (lab.connect(), lab.on_gpu(LEN), lab.on_host(LEN));
    let target = lab.swap(payload.remote());
    if lab.is_a() {
        lab.fill(copy.span, 3);
        lab.write_and_signal(&qp, copy, target);
        return lab.complete(1);
    }
    let (stream, words, loopback) = (lab.stream(), lab.on_host(16), lab.loopback());
    if flush != Flush::LaunchAfterwards {
        lab.launch_waiting_copy(&stream, words.span.ptr, copy.span, payload.span);
    }
    lab.receive(&qp, &[]);
    lab.complete(1);
    match flush {
        Flush::None => {}
        Flush::Driver => lab.gpu.flush_remote_writes(0).unwrap(),
        Flush::LoopbackRead => {
            lab.read(&loopback, words.part(8, 1), payload.remote());
            lab.complete(1);
        }
        Flush::LaunchAfterwards => lab.copy(&stream, copy.span, payload.span),
    }
    lab.raise(words.span.ptr, 1);
    lab.sync(&stream);
    assert!(lab.holds(copy.span, 3));
}

fn split_path() -> Sim {
    Sim::new(cluster(2).with_gpu(|gpu| (gpu.split_path, gpu.writes_ordering) = (true, 200)))
}

#[rstest]
#[case(two(), Flush::None, "a flush after the completion")]
#[case(split_path(), Flush::LaunchAfterwards, "separate paths")]
#[case(split_path(), Flush::Driver, "separate paths")]
fn c03_gpu_reads_received_data_without_a_flush(
    #[case] sim: Sim,
    #[case] flush: Flush,
    #[case] why: &str,
) {
    let finding =
        caught(sim, FindingKind::UnflushedGdrWrite, |lab| kernel_reads_a_remote_write(lab, flush));
    says(&finding, &["an RDMA write", "stream 1 of rank 1", why]);
}

#[rstest]
#[case(two(), Flush::Driver)]
#[case(two(), Flush::LoopbackRead)]
#[case(two(), Flush::LaunchAfterwards)]
#[case(split_path(), Flush::LoopbackRead)]
fn c03_twin(#[case] sim: Sim, #[case] flush: Flush) {
    silent(sim, |lab| kernel_reads_a_remote_write(lab, flush));
}

fn recycle_a_block(lab: &Lab, on_side_stream: bool, waits: bool) {
    let (pool, out, owner) = (lab.on_gpu(LEN).span, lab.on_host(LEN).span, Arc::from("the cache"));
    let (home, side) = (lab.stream(), lab.stream());
    let x = lab.host.begin_block(pool, &owner);
    lab.launch_fill(&home, x, 1);
    lab.follow(&side, &home);
    lab.copy(if on_side_stream { &side } else { &home }, out, x);
    if waits {
        lab.follow(&home, &side);
    }
    lab.gpu.end_block(&home, x);
    let y = lab.host.begin_block(pool, &owner);
    lab.launch_fill(&home, y, 2);
    lab.gpu.synchronize_gpu(0).unwrap();
    assert!(lab.holds(out, 1) || (on_side_stream && !waits));
}

#[test]
fn c04_allocator_hands_out_a_block_that_another_stream_uses() {
    let finding = caught(one(), FindingKind::DataRace, |lab| recycle_a_block(lab, true, false));
    says(&finding, &["copy_async, by stream 2", "fill kernel, by stream 1", "it was released"]);
    assert_eq!(finding.to_string().matches("of the cache was made").count(), 2);
}

#[rstest]
#[case(true, true)]
#[case(false, false)]
fn c04_twin(#[case] on_side_stream: bool, #[case] waits: bool) {
    silent(one(), |lab| recycle_a_block(lab, on_side_stream, waits));
}

pub fn payload_then_flag(lab: &Lab, same_qp: bool, polls_first: bool) {
    let (qps, payload, flag) = ([lab.connect(), lab.connect()], lab.on_host(LEN), lab.on_host(8));
    let (far_payload, far_flag) = lab.swap((payload.remote(), flag.remote()));
    if !lab.is_a() {
        lab.await_flag(flag.span.ptr, 1);
        return assert!(lab.holds(payload.span, 5) || !(same_qp || polls_first));
    }
    lab.fill(payload.span, 5);
    lab.write(&qps[0], payload, far_payload);
    lab.complete(polls_first.into());
    lab.write_flag(&qps[usize::from(!same_qp)], far_flag, 1);
    lab.complete(2 - usize::from(polls_first));
}

#[test]
fn c05_ordering_assumed_across_two_queue_pairs() {
    let finding = caught(two(), FindingKind::DataRace, |lab| payload_then_flag(lab, false, false));
    says(&finding, &["an RDMA write", "thread `main` of rank 1", "another queue pair"]);
}

#[rstest]
#[case(true, false)]
#[case(false, true)]
fn c05_twin(#[case] same_qp: bool, #[case] polls_first: bool) {
    silent(two(), |lab| payload_then_flag(lab, same_qp, polls_first));
}

#[derive(Clone, Copy, PartialEq)]
enum Credit {
    Never,
    AtLaunch,
    AfterKernel,
}

fn two_rounds_in_one_slot(lab: &Lab, credit: Credit) {
    let (qp, slot, source, stream) =
        (lab.connect(), lab.on_gpu(LEN), lab.on_host(LEN), lab.stream());
    let target = lab.swap(slot.remote());
    for _round in 0..2 {
        if lab.is_a() {
            lab.write_and_signal(&qp, source, target);
            lab.complete(1);
        } else {
            lab.receive(&qp, &[]);
            lab.complete(1);
            lab.launch_read(&stream, slot.span);
        }
        match (credit, lab.is_a()) {
            (Credit::Never, _) => {}
            (_, true) => lab.hear(),
            (Credit::AtLaunch, false) => lab.tell(()),
            (Credit::AfterKernel, false) => {
                lab.sync(&stream);
                lab.tell(());
            }
        }
    }
}

#[rstest]
fn c06_peer_overwrites_a_slot_that_is_still_read(
    #[values(Credit::Never, Credit::AtLaunch)] credit: Credit,
) {
    let finding = caught(two(), FindingKind::DataRace, |lab| two_rounds_in_one_slot(lab, credit));
    says(&finding, &["in consume, by stream 1 of rank 1", "for a request of rank 0"]);
}

#[test]
fn c06_twin() {
    silent(two(), |lab| two_rounds_in_one_slot(lab, Credit::AfterKernel));
}

fn stage_two_steps(lab: &Lab, waits: bool, second_offset: u64) {
    let (pinned, target, stream) = (lab.on_host(2 * LEN).span, lab.on_gpu(LEN).span, lab.stream());
    lab.fill(pinned.slice(0, LEN), 1);
    lab.run(&stream, Kernel::Busy(SLOW));
    lab.copy(&stream, target, pinned.slice(0, LEN));
    if waits {
        lab.gpu.synchronize_event(&lab.record(&stream)).unwrap();
    }
    lab.fill(pinned.slice(second_offset, LEN), 2);
    lab.sync(&stream);
    assert_eq!(lab.gpu_holds(target, 1), waits || second_offset == LEN);
}

#[test]
fn c07_pinned_buffer_rewritten_under_a_copy() {
    let finding = caught(one(), FindingKind::DataRace, |lab| stage_two_steps(lab, false, 0));
    says(&finding, &["in copy_async", "in fill, by thread `main`"]);
}

#[rstest]
#[case(true, 0)]
#[case(false, LEN)]
fn c07_twin(#[case] waits: bool, #[case] second_offset: u64) {
    silent(one(), |lab| stage_two_steps(lab, waits, second_offset));
}
