//! Registration and teardown (V38 to V42).

use super::LEN;
use crate::backend::gpu::MemoryKind;
use crate::backend::host::Memlock;
use crate::backend::verbs::{Access, Completion, Operation, QpConfig, SendFlags, Status, Work};
use crate::backend::{Errno, Ptr};
use crate::conformance::rig::{Check, End, Rig, skip};
use crate::{Backend, Host, Verbs};

cases! { Nic:
    Mistaken [V38] remote_writes_need_the_local_right;
    Legal [V38 L8] overlapping_regions_keep_their_own_rights;
    Mistaken [V39] each_region_is_charged_to_the_memlock_limit;
    Mistaken [V39] an_unmapped_range_is_refused;
    Mistaken [V40] a_deregistered_key_stops_working;
    Mistaken [M7] a_region_keeps_the_pages_of_freed_memory;
    Mistaken [V41] parents_refuse_destruction;
    Legal [V41 V42 L9] destroying_a_queue_pair_drops_its_requests;
    Legal [V42] mlx5_removes_a_destroyed_queue_pairs_completions;
}

fn remote_writes_need_the_local_right<B: Backend>(rig: &Rig<B>) -> Check {
    let span = rig.alloc(MemoryKind::Host, LEN)?;
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        let region = rig.region(rig.nic().domain(), span, access);
        rig.refused(format_args!("{access:?} alone"), region, Errno::EINVAL);
    }
    rig.region(rig.nic().domain(), span, Access::REMOTE_READ)?;
    Ok(())
}

fn overlapping_regions_keep_their_own_rights<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), back) = (rig.pair()?, rig.area(LEN, 1)?);
    let source = rig.area_with(LEN, 2, Access::empty())?;
    let writable = rig.area_with(LEN, 3, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    let readable = rig.register(writable.span, MemoryKind::Host, Access::REMOTE_READ)?;
    rig.confirm("each region has its own key", readable.keys.remote != writable.keys.remote);
    near.perform(Operation::Write(writable.remote()), source)??;
    near.perform(Operation::Read(readable.remote()), back)??;
    rig.holds("what was written by one key and read by the other", back.span, 2);
    Ok(())
}

fn each_region_is_charged_to_the_memlock_limit<B: Backend>(rig: &Rig<B>) -> Check {
    let limit = match rig.host.facts().memlock {
        Memlock::Bytes(limit) if limit <= 1 << 30 => limit,
        _ => return Err(skip("locked memory has no limit of 1 GiB or less")),
    };
    let span = rig.alloc(MemoryKind::Host, limit / 5 * 3)?;
    let register = || rig.region(rig.nic().domain(), span, Access::LOCAL_WRITE);
    let first = register()?;
    rig.refused("the same pages again", register(), Errno::ENOMEM);
    drop(first);
    register()?;
    Ok(())
}

fn an_unmapped_range_is_refused<B: Backend>(rig: &Rig<B>) -> Check {
    let nowhere = Ptr::from_address(4096).span(4096);
    let region = rig.region(rig.nic().domain(), nowhere, Access::LOCAL_WRITE);
    rig.refused("the second page of the address space", region, Errno::EFAULT);
    Ok(())
}

fn a_deregistered_key_stops_working<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), source, span) = (rig.pair()?, rig.area(8, 1)?, rig.area(8, 2)?.span);
    let (region, target) = rig.region(rig.nic().domain(), span, Access::ALL_RIGHTS)?;
    // The send finds no receive, which holds the write behind it until the region is gone.
    near.post_with(1, Operation::Send, &[], SendFlags::empty())?;
    near.post(2, Operation::Write(target.remote()), source)?;
    rig.verbs.deregister(region)?;
    far.recv(3, &[])?;
    rig.expect("the write", near.next()?, (2, Err(Status::RemoteAccess)));
    rig.holds("the deregistered memory", span, 2);
    Ok(())
}

fn parents_refuse_destruction<B: Backend>(rig: &Rig<B>) -> Check {
    let (verbs, device, busy) = (rig.verbs, rig.nic().device(), Errno::EBUSY);
    let (domain, notifier) = (verbs.create_domain(device)?, verbs.create_notifier(device)?);
    let cq = verbs.create_cq(device, 8, Some((&notifier, 0)))?;
    let _qp = verbs.create_qp(&domain, &QpConfig::new(&cq, 2))?;
    rig.refused("a channel with a queue", verbs.destroy_notifier(notifier), busy);
    rig.refused("a completion queue with a queue pair", verbs.destroy_cq(cq), busy);
    rig.refused("a domain with a queue pair", verbs.destroy_domain(domain), busy);
    let domain = verbs.create_domain(device)?;
    let _region = rig.region(&domain, rig.alloc(MemoryKind::Host, 8)?, Access::empty())?;
    rig.refused("a domain with a region", verbs.destroy_domain(domain), busy);
    Ok(verbs.destroy_domain(verbs.create_domain(device)?)?)
}

/// Destroys the queue pair, and counts what its completion queue then holds.
fn completions_left<B: Backend>(rig: &Rig<B>, end: End<B>) -> Check<usize> {
    drop(end.qp);
    let count = rig.verbs.poll(&end.cq, &mut [Completion::EMPTY; 8])?;
    rig.verbs.destroy_cq(end.cq)?;
    Ok(count)
}

fn destroying_a_queue_pair_drops_its_requests<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), source, target) = (rig.pair()?, rig.area(8, 1)?, rig.area(8, 2)?);
    near.post(1, Operation::Send, source)?;
    near.recv(2, &[target.sge()])?;
    near.is_quiet("while the target has no receive")?;
    rig.expect("completions", completions_left(rig, near)?, 0);
    rig.fill(source.span, 3);
    rig.fill(target.span, 3);
    Ok(())
}

fn mlx5_removes_a_destroyed_queue_pairs_completions<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, far) = rig.pair()?;
    far.recv(1, &[])?;
    near.post_with(2, Operation::Send, &[], SendFlags::SIGNALED)?;
    near.completes(2, Work::Send)?;
    near.is_quiet("after the only send")?;
    rig.expect_family("completions left", completions_left(rig, far)?, 1, 0);
    Ok(())
}

fn a_region_keeps_the_pages_of_freed_memory<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, _far), back) = (rig.pair()?, rig.area(LEN, 1)?);
    let span = rig.host.alloc(LEN)?;
    rig.fill(span, 2);
    let (_region, old) = rig.region(rig.nic().domain(), span, Access::ALL_RIGHTS)?;
    // SAFETY: only the NIC reads it from now on, through the pages that the region has pinned.
    unsafe { rig.host.free(span)? };
    let new = rig.area(LEN, 3)?;
    rig.note("the address came back", new.span.address() == span.address());
    near.perform(Operation::Read(old.remote()), back)??;
    rig.holds("what the old key reads", back.span, 2);
    Ok(())
}
