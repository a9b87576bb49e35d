//! Patterns that look racy and are not. A false alarm is as bad as a miss.

use std::sync::Arc;

use gdrkit::Time;
use gdrkit::backend::gpu::{Kernel, StreamKind};
use gdrkit::backend::verbs::{
    Access, Immediate, Operation, QpAttributes, QpState, Remote, SendFlags, SendRequest, Status,
};
use gdrkit::prelude::*;
use gdrkit_sim::Sim;
use rstest::rstest;

use crate::lab::*;
use crate::races::{Flush, kernel_reads_a_remote_write, payload_then_flag};

#[rstest]
fn l01_launch_after_a_completion_also_from_another_thread(#[values(false, true)] by_read: bool) {
    silent(one(), |lab| {
        let (qp, source, x) = (lab.loopback(), lab.on_host(LEN), lab.on_gpu(LEN));
        let (backend, out) = (lab.rank.backend().clone(), lab.on_host(LEN).span);
        let (arrived, arrivals) = gdrkit::sync::queue(lab.host);
        let consumer = lab.host.spawn("consumer", move || {
            let stream = backend.gpu().create_stream(0, StreamKind::NonBlocking).unwrap();
            unsafe {
                backend.gpu().copy_async(&stream, out.ptr, arrivals.recv(Time::NEVER).unwrap())
            }
            .unwrap();
            backend.gpu().synchronize_stream(&stream).unwrap();
        });
        lab.fill(source.span, 1);
        if by_read {
            lab.read(&qp, x, source.remote());
        } else {
            lab.receive(&qp, &[x.sge()]);
            lab.post(&qp, Operation::Send, source, SendFlags::empty());
        }
        lab.complete(1);
        arrived.send(x.span).unwrap();
        consumer.unwrap().join();
        assert!(lab.holds(out, 1));
    });
}

#[test]
fn l02_post_after_a_query_or_from_a_host_function() {
    silent(one(), |lab| {
        let (x, out, stream) = (lab.on_gpu(LEN), lab.on_host(LEN), lab.stream());
        let qp = Arc::new(lab.new_qp(&lab.cq, 4));
        lab.bring_up(&qp, (lab.address(), lab.verbs.qp_number(&qp)), |_, _| ());
        lab.launch_fill(&stream, x.span, 1);
        lab.host.poll_until(Time::NEVER, || lab.gpu.query_stream(&stream).unwrap().then_some(()));
        lab.write(&qp, x, out.remote());
        lab.complete(1);

        lab.launch_fill(&stream, x.span, 2);
        let (backend, shared) = (lab.rank.backend().clone(), Arc::clone(&qp));
        let post = move || unsafe {
            backend
                .verbs()
                .post_send(
                    &shared,
                    &[SendRequest::signaled(0, Operation::Write(out.remote()), &[x.sge()])],
                )
                .unwrap();
        };
        lab.gpu.host_function(&stream, Box::new(post)).unwrap();
        lab.complete(1);
        assert!(lab.holds(out.span, 2));
    });
}

#[test]
fn l03_reuse_after_a_later_completion_or_an_inline_post() {
    silent(one(), |lab| {
        let (qp, x, out) = (lab.loopback(), lab.on_host(192), lab.on_host(192));
        lab.fill(x.span, 1);
        lab.post(&qp, Operation::Write(out.remote()), x.part(0, 64), SendFlags::INLINE);
        lab.fill(x.span.slice(0, 64), 2);
        lab.post(
            &qp,
            Operation::Write(out.remote().offset(64)),
            x.part(64, 64),
            SendFlags::empty(),
        );
        lab.write(&qp, x.part(128, 64), out.remote().offset(128));
        lab.complete(1);
        lab.fill(x.span, 3);
        assert!(lab.holds(out.span, 1));
    });
}

#[rstest]
fn l04_writes_then_one_message(
    #[values(Access::ALL_RIGHTS, Access::all())] access: Access,
    #[values(false, true)] by_send: bool,
) {
    silent(two(), |lab| {
        let (qp, x) = (lab.connect(), lab.expose(lab.on_host(3 * LEN).span, access));
        let target = lab.swap(x.remote());
        if !lab.is_a() {
            lab.receive(&qp, &[]);
            lab.complete(1);
            return assert!(lab.holds(x.span, 4));
        }
        lab.fill(x.span, 4);
        for offset in [0, LEN, 2 * LEN] {
            lab.post(
                &qp,
                Operation::Write(target.offset(offset)),
                x.part(offset, LEN),
                SendFlags::empty(),
            );
        }
        let signal = if by_send {
            Operation::Send
        } else {
            Operation::WriteWithImmediate(target, Immediate::new(0))
        };
        lab.try_post(&qp, signal, &[], SendFlags::SIGNALED).unwrap();
        lab.complete(1);
    });
}

#[test]
fn l05_order_within_one_queue_pair() {
    silent(two(), |lab| payload_then_flag(lab, true, false));
    silent(one(), |lab| {
        let (qp, [x, far, back, onward]) = (lab.loopback(), [(); 4].map(|()| lab.on_host(LEN)));
        lab.fill(x.span, 5);
        lab.write(&qp, x, far.remote());
        lab.read(&qp, back, far.remote());
        lab.post(&qp, Operation::Write(onward.remote()), back, SendFlags::FENCE);
        lab.post(&qp, Operation::Write(far.remote()), x, SendFlags::SIGNALED);
        lab.complete(3);
        assert!(lab.holds(onward.span, 5));
    });
}

#[test]
fn l06_concurrent_readers_disjoint_writers_and_atomics() {
    silent(one(), |lab| {
        let (qps, stream) = ([lab.loopback(), lab.loopback()], lab.stream());
        let (shared, out, words) = (lab.on_host(7), lab.on_host(28), lab.on_host(24));
        lab.fill(shared.span, 6);
        lab.copy(&stream, out.span.slice(14, 7), shared.span);
        for (qp, index) in qps.iter().zip(0..) {
            lab.write(qp, shared, out.remote().offset(7 * index));
            lab.post(
                qp,
                Operation::FetchAdd { word: words.remote(), add: 1 },
                words.part(8 + 8 * index, 8),
                SendFlags::SIGNALED,
            );
        }
        unsafe { lab.host.copy(out.span.ptr.offset(21), shared.span) };
        lab.await_flag(words.span.ptr, 2);
        lab.complete(4);
        lab.sync(&stream);
        assert!(lab.holds(out.span, 6));
    });
}

#[test]
fn l07_early_and_late_receives_and_empty_operations() {
    silent(one(), |lab| {
        let (qp, x) = (lab.new_qp(&lab.cq, 8), lab.on_host(24));
        lab.verbs.modify_qp(&qp, &QpAttributes::to_init(1, Access::ALL_RIGHTS)).unwrap();
        lab.receive(&qp, &[x.part(0, 8).sge()]);
        lab.bring_up(&qp, (lab.address(), lab.verbs.qp_number(&qp)), |_, send| {
            send.rnr_retry = Some(6)
        });
        (0..2).for_each(|_| lab.send(&qp, x.part(16, 8)));
        lab.host.sleep(SLOW);
        lab.receive(&qp, &[x.part(8, 8).sge()]);
        for operation in [Operation::Write, Operation::Read] {
            lab.try_post(&qp, operation(Remote::default()), &[], SendFlags::SIGNALED).unwrap();
        }
        lab.complete(6);
    });
}

#[test]
fn l08_overlapping_regions_and_padding() {
    silent(one(), |lab| {
        let (qp, stream, padded, out) =
            (lab.loopback(), lab.stream(), lab.on_gpu(2 * LEN), lab.on_gpu(2 * LEN));
        let again = lab.expose(padded.span, Access::empty());
        lab.launch_fill(&stream, padded.span.slice(0, 100), 8);
        lab.sync(&stream);
        lab.write(&qp, again.part(0, LEN), out.remote());
        lab.launch_fill(&stream, padded.span.slice(LEN, LEN), 9);
        lab.complete(1);
        assert!(lab.gpu_holds(out.span.slice(0, 100), 8));
    });
}

#[rstest]
fn l09_teardown_with_work_posted(#[values(false, true)] drains: bool) {
    silent(one(), |lab| {
        let (qp, span) = (lab.new_qp(&lab.cq, 4), lab.host.alloc(3 * LEN).unwrap());
        lab.bring_up(&qp, (lab.address(), lab.verbs.qp_number(&qp)), |_, _| ());
        let (region, x) = lab.register(span);
        lab.receive(&qp, &[x.part(0, LEN).sge()]);
        lab.write(&qp, x.part(LEN, LEN), x.remote().offset(2 * LEN));
        if drains {
            lab.verbs.modify_qp(&qp, &QpAttributes::to_state(QpState::Error)).unwrap();
            assert!([lab.next(), lab.next()].contains(&Err(Status::Flushed)));
        }
        let _kept = drains.then_some(qp);
        drop(region);
        unsafe { lab.host.free(span) }.unwrap();
    });
}

#[test]
fn l10_the_legacy_stream_and_short_lived_events_and_streams() {
    silent(one(), |lab| {
        let (x, y) = (lab.on_gpu(LEN).span, lab.on_gpu(LEN).span);
        let [first, second] =
            [(); 2].map(|()| lab.gpu.create_stream(0, StreamKind::Blocking).unwrap());
        lab.launch_fill(&first, x, 1);
        drop(first);
        unsafe { lab.gpu.copy(y.ptr, x) }.unwrap();
        lab.launch_fill(&second, x, 2);

        let (event, third) = (lab.record(&second), lab.stream());
        lab.gpu.wait_event(&third, &event).unwrap();
        lab.gpu.record_event(&event, &third).unwrap();
        drop(event);
        lab.launch_fill(&third, x, 3);
        drop(third);
        assert!(lab.gpu_holds(y, 1));
        lab.gpu.synchronize_gpu(0).unwrap();
        assert!(lab.gpu_holds(x, 3));
    });
}

#[test]
fn l11_pageable_sources_and_sync_memops() {
    silent(one(), |lab| {
        let (qp, x, out, pageable) = (
            lab.loopback(),
            lab.on_gpu(2 * LEN),
            lab.on_host(2 * LEN),
            lab.host.alloc(LEN).unwrap(),
        );
        lab.fill(pageable, 1);
        unsafe { lab.gpu.copy(x.span.ptr, pageable) }.unwrap();
        lab.fill(pageable, 2);
        lab.gpu.set_sync_memops(x.span.ptr).unwrap();
        unsafe { lab.gpu.memset(x.span.slice(LEN, LEN), 1) }.unwrap();
        lab.write(&qp, x, out.remote());
        lab.complete(1);
        assert!(lab.holds(out.span, 1));
        unsafe { lab.host.free(pageable) }.unwrap();
    });
}

#[rstest]
#[case(0, Flush::Driver)]
#[case(100, Flush::None)]
#[case(200, Flush::None)]
fn l12_a_flush_or_a_gpu_that_needs_none(#[case] writes_ordering: u32, #[case] flush: Flush) {
    let sim = Sim::new(cluster(2).with_gpu(|gpu| gpu.writes_ordering = writes_ordering));
    silent(sim, |lab| kernel_reads_a_remote_write(lab, flush));
}

#[test]
fn l13_pool_memory_on_one_stream_and_a_released_mapping() {
    silent(one(), |lab| unsafe {
        let (stream, range) = (lab.stream(), lab.gpu.reserve(2 << 20).unwrap());
        lab.gpu.map(range.ptr, &lab.gpu.create_physical(0, range.len).unwrap()).unwrap();
        lab.gpu.set_access(range, 0).unwrap();
        for round in 1..4 {
            let pooled = lab.gpu.alloc_async(&stream, LEN).unwrap();
            lab.launch_fill(&stream, pooled, round);
            lab.run(&stream, Kernel::Copy { target: range.ptr, source: pooled });
            lab.gpu.free_async(&stream, pooled.ptr).unwrap();
        }
        lab.sync(&stream);
        assert!(lab.gpu_holds(range.slice(0, LEN), 3));
        lab.gpu.unmap(range).unwrap();
        lab.gpu.unreserve(range).unwrap();
    });
}
