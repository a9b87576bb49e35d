//! A faulty program for each finding that the field bugs do not show.

use gdrkit::Time;
use gdrkit::backend::Ptr;
use gdrkit::backend::gpu::{Condition, EventKind, UserKernel};
use gdrkit::backend::verbs::{Access, Operation, QpAttributes, QpState, SendFlags};
use gdrkit::prelude::*;
use gdrkit_sim::FindingKind::{self, *};
use rstest::rstest;
use strum::VariantArray;

use crate::lab::*;

fn sends_what_a_read_has_yet_to_fetch(lab: &Lab) {
    let (qp, [far, near, onward]) = (lab.loopback(), [(); 3].map(|()| lab.on_host(LEN)));
    lab.read(&qp, near, far.remote());
    lab.write(&qp, near, onward.remote());
    lab.complete(2);
}

fn posts_after_a_plain_memset(lab: &Lab) {
    let (qp, x, out) = (lab.loopback(), lab.on_gpu(LEN), lab.on_host(LEN));
    unsafe { lab.gpu.memset(x.span, 1) }.unwrap();
    lab.write(&qp, x, out.remote());
    lab.complete(1);
}

fn polls_the_last_word_of_a_write(lab: &Lab) {
    let (qp, x, out) = (lab.loopback(), lab.on_host(LEN), lab.on_host(LEN));
    lab.raise(x.span.ptr.offset(LEN - 8), 1);
    lab.write(&qp, x, out.remote());
    lab.await_flag(out.span.ptr.offset(LEN - 8), 1);
    lab.holds(out.span, 0);
}

fn flags_data_under_relaxed_ordering(lab: &Lab) {
    let (qp, x, out) =
        (lab.loopback(), lab.on_host(64), lab.expose(lab.on_host(72).span, Access::all()));
    lab.write(&qp, x, out.remote());
    lab.write_flag(&qp, out.remote().offset(64), 1);
    lab.await_flag(out.span.ptr.offset(64), 1);
    lab.holds(out.span.slice(0, 64), 0);
}

fn keeps_a_view_open_over_a_post(lab: &Lab) {
    let (qp, x, out) = (lab.loopback(), lab.on_host(64), lab.on_host(64));
    let mut view = unsafe { lab.host.view_mut(x.span) };
    lab.write(&qp, x, out.remote());
    view[0] = 1;
    drop(view);
    lab.complete(1);
}

fn reads_a_flushed_receive(lab: &Lab) {
    let (qp, x) = (lab.loopback(), lab.on_host(LEN));
    lab.receive(&qp, &[x.sge()]);
    lab.verbs.modify_qp(&qp, &QpAttributes::to_state(QpState::Error)).unwrap();
    lab.next().unwrap_err();
    lab.holds(x.span, 0);
}

fn compares_a_kernel_without_a_model(lab: &Lab) {
    let (x, stream) = (lab.on_gpu(LEN).span, lab.stream());
    unsafe { lab.gpu.launch(&stream, UserKernel::new("gemm", |_| Ok(())).writes(x)) }.unwrap();
    lab.sync(&stream);
    lab.gpu_holds(x, 0);
}

fn uses_a_pointer_whose_address_was_reused(lab: &Lab) {
    let old = lab.gpu.alloc(0, LEN).unwrap();
    unsafe { lab.gpu.free(old.ptr) }.unwrap();
    assert_eq!(lab.on_gpu(LEN).span.address(), old.address());
    lab.launch_fill(&lab.stream(), old, 1);
}

fn uses_pool_memory_on_another_stream(lab: &Lab) {
    let x = lab.own(lab.gpu.alloc_async(&lab.stream(), LEN).unwrap());
    lab.launch_fill(&lab.stream(), x, 1);
}

fn frees_under_a_copy(lab: &Lab) {
    let (stream, x) = (lab.stream(), lab.gpu.alloc(0, LEN).unwrap());
    lab.launch_fill(&stream, x, 1);
    unsafe { lab.gpu.free(x.ptr) }.unwrap();
}

fn deregisters_under_a_request(lab: &Lab) {
    let (qp, (region, x)) = (lab.loopback(), lab.register(lab.on_host(LEN).span));
    lab.write(&qp, x, lab.on_host(LEN).remote());
    lab.verbs.deregister(region).unwrap();
}

fn frees_registered_memory(lab: &Lab) {
    let span = lab.host.alloc(LEN).unwrap();
    let _region = lab.register(span);
    unsafe { lab.host.free(span) }.unwrap();
}

fn loops_back(lab: &Lab, edit: impl Fn(&mut QpAttributes, &mut QpAttributes)) -> Qp {
    let qp = lab.new_qp(&lab.cq, 8);
    lab.bring_up(&qp, (lab.address(), lab.verbs.qp_number(&qp)), edit);
    qp
}

fn reads_more_than_the_target_allows(lab: &Lab) {
    let (qp, x, far) = (
        loops_back(lab, |receive, _| receive.max_dest_rd_atomic = Some(1)),
        lab.on_host(1 << 24),
        lab.on_host(1 << 24),
    );
    (0..2).for_each(|_| lab.read(&qp, x, far.remote()));
    lab.complete(2);
}

fn completion_channel(lab: &Lab, arms: bool) {
    let notifier = lab.verbs.create_notifier(&lab.device).unwrap();
    let cq = lab.verbs.create_cq(&lab.device, 8, Some((&notifier, 5))).unwrap();
    let (qp, x) = (lab.new_qp(&cq, 4), lab.on_host(16));
    lab.bring_up(&qp, (lab.address(), lab.verbs.qp_number(&qp)), |_, _| ());
    arms.then(|| lab.verbs.arm(&cq, false));
    lab.write(&qp, x.part(0, 8), x.remote().offset(8));
    assert_eq!(lab.verbs.wait_cq_event(&notifier, Time::NEVER), Ok(Some(5)));
}

fn orders_streams_through_a_word(lab: &Lab) {
    let flag = lab.on_host(8).span.ptr;
    unsafe { lab.gpu.wait_value(&lab.stream(), flag, Condition::Equal(1), false) }.unwrap();
    unsafe { lab.gpu.write_value(&lab.stream(), flag, 1) }.unwrap();
}

fn calls_cuda_in_a_host_function(lab: &Lab) {
    let backend = lab.rank.backend().clone();
    lab.gpu
        .host_function(&lab.stream(), Box::new(move || drop(backend.gpu().memory_use(0))))
        .unwrap();
}

fn runs_a_kernel_on_pageable_memory(lab: &Lab) {
    let (stream, span) = (lab.stream(), lab.host.alloc(LEN).unwrap());
    lab.launch_fill(&stream, span, 1);
    lab.gpu.synchronize_stream(&stream).unwrap_err();
}

#[rstest]
#[case(MissingFence, sends_what_a_read_has_yet_to_fetch)]
#[case(MissingSyncMemops, posts_after_a_plain_memset)]
#[case(DataRace, polls_the_last_word_of_a_write)]
#[case(DataRace, flags_data_under_relaxed_ordering)]
#[case(BufferInFlight, keeps_a_view_open_over_a_post)]
#[case(UninitializedRead, |lab: &Lab| lab.launch_read(&lab.stream(), lab.on_gpu(LEN).span))]
#[case(UndefinedRead, reads_a_flushed_receive)]
#[case(UnknownContents, compares_a_kernel_without_a_model)]
#[case(UseAfterFree, uses_a_pointer_whose_address_was_reused)]
#[case(UseBeforeAlloc, uses_pool_memory_on_another_stream)]
#[case(FreeInUse, frees_under_a_copy)]
#[case(OutOfBounds, |lab: &Lab| lab.fill(lab.on_host(100).span.ptr.span(101), 1))]
#[case(OutOfBounds, |lab: &Lab| lab.fill(Ptr::from_address(8).span(1), 1))]
#[case(IllegalAddress, runs_a_kernel_on_pageable_memory)]
#[case(HostAccessToDevice, |lab: &Lab| lab.fill(lab.on_gpu(LEN).span, 1))]
#[case(InlineFromDevice, |lab: &Lab| drop(lab.try_post(&lab.loopback(), Operation::Send, &[lab.on_gpu(8).sge()], SendFlags::INLINE)))]
#[case(FreedWhileRegistered, frees_registered_memory)]
#[case(DeregisteredInFlight, deregisters_under_a_request)]
#[case(AtomicSize, |lab: &Lab| lab.post(&lab.loopback(), Operation::FetchAdd { word: lab.on_host(8).remote(), add: 1 }, lab.on_host(16), SendFlags::empty()))]
#[case(PsnMismatch, |lab: &Lab| drop(loops_back(lab, |_, send| send.send_psn = Some(7))))]
#[case(RdAtomicMismatch, reads_more_than_the_target_allows)]
#[case(UnackedEvents, |lab: &Lab| completion_channel(lab, true))]
#[case(LostWakeup, |lab: &Lab| completion_channel(lab, false))]
#[case(WaitOnUnrecordedEvent, |lab: &Lab| lab.gpu.wait_event(&lab.stream(), &lab.gpu.create_event(0, EventKind::Ordering).unwrap()).unwrap())]
#[case(HiddenStreamDependency, orders_streams_through_a_word)]
#[case(CudaCallInHostFn, calls_cuda_in_a_host_function)]
#[case(Leak, |lab: &Lab| drop(lab.gpu.alloc(0, LEN)))]
fn is_found_with_the_callers_line(#[case] kind: FindingKind, #[case] program: fn(&Lab)) {
    says(&caught(one(), kind, program), &[file!()]);
}

#[test]
fn the_senders_completion_is_doubted_only_on_request() {
    let program = |lab: &Lab| {
        let (qp, x) = (lab.connect(), lab.on_host(LEN));
        let target = lab.swap(x.remote());
        lab.is_a().then(|| (lab.write(&qp, x, target), lab.complete(1)));
        lab.swap(());
        lab.holds(x.span, 0);
    };
    caught(two().warn_remote_visibility(), RemoteVisibility, program);
    silent(two(), program);
}

#[test]
fn a_wait_that_is_taken_out_gives_a_finding() {
    let line = line!() + 4;
    let program = |lab: &Lab| {
        let (x, stream) = (lab.on_host(LEN).span, lab.stream());
        lab.launch_fill(&stream, x, 1);
        lab.sync(&stream);
        lab.holds(x, 1);
    };
    silent(one(), program);
    caught(one().skip_call(file!(), line), DataRace, program);
}

#[test]
fn the_manual_lists_every_finding() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/findings.md"))
            .unwrap();
    for kind in FindingKind::VARIANTS {
        assert!(
            manual.contains(&format!("| `{kind}` | {} |", kind.severity())),
            "{kind} is missing"
        );
    }
}

#[test]
fn unmapping_follows_only_the_work_on_its_own_addresses() {
    let unmap_under_a_kernel = |lab: &Lab, used: usize| unsafe {
        let (stream, physical) = (lab.stream(), lab.gpu.create_physical(0, 2 << 20).unwrap());
        let views = [(); 2].map(|()| lab.gpu.reserve(2 << 20).unwrap());
        for view in views {
            lab.gpu.map(view.ptr, &physical).unwrap();
            lab.gpu.set_access(view, 0).unwrap();
        }
        lab.launch_fill(&stream, views[used], 1);
        lab.host.sleep(SLOW);
        lab.gpu.unmap(views[0]).unwrap();
        lab.sync(&stream);
        lab.gpu.unmap(views[1]).unwrap();
    };
    caught(one(), FreeInUse, |lab| unmap_under_a_kernel(lab, 0));
    silent(one(), |lab| unmap_under_a_kernel(lab, 1));
}
