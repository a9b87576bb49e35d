//! Memory, registrations and objects that are used too long, or freed too early or never.

use std::sync::Arc;

use gdrkit::backend::Errno;
use gdrkit::backend::gpu::{Condition, Kernel, StreamKind};
use gdrkit::backend::verbs::{Access, QpAttributes, QpState, Status};
use gdrkit::prelude::*;
use gdrkit_sim::{Defect, Fault, FindingKind};
use rstest::rstest;

use crate::lab::*;

fn send_through_a_cache(lab: &Lab, drops_entry_on_free: bool) {
    let (qp, stream) = (lab.connect(), lab.stream());
    let (mut cache, inbox) = (None::<(Region, Mem)>, lab.on_host(LEN));
    for round in [1, 2] {
        if !lab.is_a() {
            lab.receive(&qp, &[inbox.sge()]);
            lab.complete(1);
            assert!(lab.holds(inbox.span, if drops_entry_on_free { round } else { 1 }));
            continue;
        }
        let span = lab.gpu.alloc(0, LEN).unwrap();
        lab.launch_fill(&stream, span, round);
        lab.sync(&stream);
        cache.take_if(|(_, cached)| cached.span.address() != span.address());
        let keys = cache.get_or_insert_with(|| lab.register(span)).1.keys;
        lab.send(&qp, Mem { span, keys });
        lab.complete(1);
        cache.take_if(|_| drops_entry_on_free);
        unsafe { lab.gpu.free(span.ptr) }.unwrap();
    }
}

#[test]
fn c08_stale_registration_over_a_reused_address() {
    let finding =
        caught(two(), FindingKind::StaleRegistration, |lab| send_through_a_cache(lab, false));
    says(
        &finding,
        &["the region was registered", "its memory was freed", "a new allocation took the address"],
    );
}

#[test]
fn c08_twin() {
    silent(two(), |lab| send_through_a_cache(lab, true));
}

#[derive(Clone, Copy, PartialEq)]
enum Confirms {
    Nothing,
    TheNotice,
    TheDrain,
}

fn abort_a_request(lab: &Lab, confirms: Confirms) {
    let (qp, pool) = (lab.connect(), lab.on_host(LEN));
    if lab.is_a() {
        lab.write(&qp, pool, lab.hear());
        lab.hear::<&str>();
        lab.complete((confirms == Confirms::TheDrain).into());
        lab.tell(());
        return lab.complete((confirms != Confirms::TheDrain).into());
    }
    let old = lab.host.begin_block(pool.span, &Arc::from("request 1"));
    lab.tell(pool.remote());
    lab.tell("abort");
    if confirms != Confirms::Nothing {
        lab.hear::<()>();
    }
    lab.host.end_block(old);
    lab.fill(lab.host.begin_block(pool.span, &Arc::from("request 2")), 2);
}

#[rstest]
fn c09_abort_releases_pages_that_a_peer_writes(
    #[values(Confirms::Nothing, Confirms::TheNotice)] confirms: Confirms,
) {
    let finding = caught(two(), FindingKind::DataRace, |lab| abort_a_request(lab, confirms));
    says(
        &finding,
        &["an RDMA write", "of request 1 was made", "it was released", "of request 2 was made"],
    );
}

#[test]
fn c09_twin() {
    silent(two(), |lab| abort_a_request(lab, Confirms::TheDrain));
}

fn outlive_a_scope(lab: &Lab, copies_out: bool) {
    let (arena, kept, stream) = (lab.on_gpu(LEN).span, lab.on_gpu(LEN).span, lab.stream());
    let x = lab.host.begin_block(arena, &Arc::from("workspace `train`, cycle 1"));
    lab.launch_fill(&stream, x, 1);
    lab.copy(&stream, kept, x);
    lab.sync(&stream);
    lab.host.end_block(x);
    let y = lab.host.begin_block(arena, &Arc::from("workspace `train`, cycle 2"));
    lab.launch_fill(&stream, y, 2);
    lab.launch_read(&stream, if copies_out { kept } else { x });
}

#[test]
fn c10_workspace_buffer_used_after_its_scope() {
    let finding = caught(one(), FindingKind::UseAfterScope, |lab| outlive_a_scope(lab, false));
    says(&finding, &["consume", "`train`, cycle 1", "it was released", "cycle 2"]);
}

#[test]
fn c10_twin() {
    silent(one(), |lab| outlive_a_scope(lab, true));
}

/// Registers and sends slices of a large pool, and returns the first refusal.
fn register_slices(lab: &Lab, slices: u64, deregisters: bool) -> Option<String> {
    let (qp, pool, target) =
        (lab.loopback(), lab.own(lab.gpu.alloc(0, 1 << 30).unwrap()), lab.on_host(16 << 20));
    for slice in (0..slices).map(|index| pool.slice(index << 24, 1 << 24)) {
        let region = match unsafe { lab.verbs.register(&lab.domain, slice, Access::LOCAL_WRITE) } {
            Ok(region) => region,
            Err(error) => return Some(error.to_string()),
        };
        lab.write(&qp, Mem { span: slice, keys: lab.verbs.keys(&region) }, target.remote());
        lab.complete(1);
        if !deregisters {
            std::mem::forget(region);
        }
    }
    None
}

#[test]
fn c11_registrations_leak_until_bar1_runs_out() {
    let sim = one().defect(Defect::Bar1(256 << 20));
    let refusal = sim
        .try_run(|rank| register_slices(&Lab::new(rank), 64, false))
        .results
        .remove(0)
        .flatten()
        .unwrap();
    for part in
        ["BAR1", "234881024 of 234881024 bytes", &format!("14 live regions from {}", file!())]
    {
        assert!(refusal.contains(part), "{refusal}");
    }
    let finding =
        caught(sim, FindingKind::Leak, |lab| assert_eq!(register_slices(lab, 3, false), None));
    says(&finding, &["a memory region was made on rank 0 (and 2 more like it)", file!()]);
}

#[test]
fn c11_twin() {
    silent(one().defect(Defect::Bar1(256 << 20)), |lab| {
        assert_eq!(register_slices(lab, 16, true), None)
    });
}

fn fail_a_handshake(lab: &Lab) -> (Cq, Qp) {
    let cq = lab.verbs.create_cq(&lab.device, 8, None).unwrap();
    let qp = lab.new_qp(&cq, 4);
    lab.rank.inject(Fault::FailCall { rank: 0 });
    lab.verbs.modify_qp(&qp, &QpAttributes::to_init(1, Access::empty())).unwrap_err();
    (cq, qp)
}

#[test]
fn c12_teardown_in_the_wrong_order() {
    let finding = caught(one(), FindingKind::ResourceBusy, |lab| {
        let (cq, _qp) = fail_a_handshake(lab);
        assert!(lab.verbs.destroy_cq(cq).unwrap_err().is(Errno::EBUSY));
    });
    says(&finding, &["completion queue cannot be destroyed", "a live queue pair was made"]);
}

#[test]
fn c12_twin() {
    silent(one(), |lab| {
        let (cq, qp) = fail_a_handshake(lab);
        drop(qp);
        lab.verbs.destroy_cq(cq).unwrap();
        // Dropped handles are clean in any order.
        drop(fail_a_handshake(lab));
    });
}

fn deregister_an_advertised_region(lab: &Lab, revokes: bool) {
    let (qp, x) = (lab.connect(), lab.on_host(LEN));
    if !lab.is_a() {
        let (region, old) = lab.register(x.span);
        lab.tell(old.remote());
        if revokes {
            lab.swap("revoked");
        }
        lab.verbs.deregister(region).unwrap();
        return lab.tell(if revokes { x } else { old }.remote());
    }
    lab.hear::<gdrkit::backend::verbs::Remote>();
    if revokes {
        lab.tell(lab.hear::<&str>());
    }
    lab.write(&qp, x, lab.hear());
    let expected = if revokes {
        (None, QpState::ReadyToSend)
    } else {
        (Some(Status::RemoteAccess), QpState::Error)
    };
    assert_eq!((lab.next().err(), lab.verbs.qp_state(&qp).unwrap()), expected);
}

#[test]
fn c13_peer_keeps_a_remote_key_after_deregistration() {
    let finding =
        caught(two(), FindingKind::StaleKey, |lab| deregister_an_advertised_region(lab, false));
    says(&finding, &["it was deregistered", "REM_ACCESS_ERR", "rank 0 posted the request"]);
}

#[test]
fn c13_twin() {
    silent(two(), |lab| deregister_an_advertised_region(lab, true));
}

fn free_between_two_launches(lab: &Lab, launches_both_first: bool) {
    let (flag, unrelated) = (lab.on_host(8).span.ptr, lab.gpu.alloc(0, LEN).unwrap());
    let streams = [0, 1].map(|gpu| lab.gpu.create_stream(gpu, StreamKind::NonBlocking).unwrap());
    let launch_partner = || lab.run(&streams[1], Kernel::SetFlag { flag, value: 1 });
    lab.run(&streams[0], Kernel::WaitFlag { flag, condition: Condition::Equal(1) });
    launches_both_first.then(launch_partner);
    unsafe { lab.gpu.free(unrelated.ptr) }.unwrap();
    (!launches_both_first).then(launch_partner);
    lab.sync(&streams[1]);
}

#[test]
fn c23_deadlock_through_a_free_that_waits_for_the_device() {
    let finding = caught(one(), FindingKind::Deadlock, |lab| free_between_two_launches(lab, false));
    says(
        &finding,
        &[
            "waits in free for GPU work",
            "stream 1 of rank 0 waits in a kernel that waits for the word at",
        ],
    );
}

#[test]
fn c23_twin() {
    silent(one(), |lab| free_between_two_launches(lab, true));
}
