//! The cases in which a NIC reaches a GPU's memory (G1 to G16).

use super::gpu::with_mappings;
use super::rig::{Area, Check, Rig, require, skip};
use crate::backend::Span;
use crate::backend::gpu::{Condition, MemoryKind, WritesOrdering};
use crate::backend::verbs::{Access, Immediate, Operation, Status, Work};
use crate::{Backend, Gpu, Host, Verbs};

cases! { Gdr:
    Legal [G1 G14] a_peer_memory_module_carries_a_transfer;
    Legal [G2 G14] a_dmabuf_carries_a_transfer_after_it_is_closed;
    Mistaken [G1] gpu_memory_needs_a_module_for_plain_registration;
    Mistaken [G2] a_dmabufs_offset_and_address_share_a_page_offset;
    Mistaken [G3] a_region_does_not_reach_its_neighbour;
    Mistaken [G4] registration_is_limited_by_bar1;
    Mistaken [G7] freeing_registered_memory_is_not_refused;
    Legal [G8 G9 L1 L2] a_completion_and_then_a_launch_needs_no_flush;
    Legal [G11 G12 G13 L12] a_flush_releases_waiting_work;
    Legal [G15] virtual_memory_registers_across_mappings;
    Mistaken [G15] pool_memory_does_not_register;
    Legal [G16] small_messages_land_in_gpu_memory;
    Legal [M6] a_staging_buffer_is_pinned_and_registered;
}

const LEN: u64 = 2 << 20;

/// Registers GPU memory by whichever route is open.
#[track_caller]
fn register<B: Backend>(rig: &Rig<B>, span: Span) -> Check<Area> {
    require(has_module(rig) || has_dmabuf(rig), "the NIC has no route to GPU memory")?;
    rig.register(span, MemoryKind::Gpu(rig.gpu()), Access::ALL_RIGHTS)
}

fn has_module<B: Backend>(rig: &Rig<B>) -> bool {
    rig.gpu_info().rdma_supported && rig.host.facts().peer_memory_module.is_some()
}

fn has_dmabuf<B: Backend>(rig: &Rig<B>) -> bool {
    rig.gpu_info().dmabuf_supported && rig.nic().takes_dmabuf()
}

/// Has the NIC read what a kernel wrote, and a kernel read what the NIC wrote.
fn crosses_both_ways<B: Backend>(rig: &Rig<B>, gpu: Area) -> Check {
    let ((near, far), stream, len) = (rig.pair()?, rig.stream()?, gpu.span.len);
    let (host, seen) = (rig.area(len, 1)?, rig.pinned(len)?);
    rig.produce(&stream, gpu.span, 2)?;
    rig.drain(&stream)?;
    near.perform(Operation::Read(gpu.remote()), host)??;
    rig.holds("what the NIC read", host.span, 2);
    rig.fill(host.span, 3);
    far.recv(1, &[gpu.sge()])?;
    near.post(2, Operation::Send, host)?;
    far.receives(1, len as u32)?;
    if rig.gpu_info().split_path {
        far.perform(Operation::Read(gpu.remote()), rig.area(1, 0)?)??;
    }
    rig.consume(&stream, seen, gpu.span)?;
    rig.drain(&stream)?;
    rig.holds("what the kernel read", seen, 3);
    near.completes(2, Work::Send)
}

fn a_peer_memory_module_carries_a_transfer<B: Backend>(rig: &Rig<B>) -> Check {
    require(has_module(rig), "no peer-memory module is loaded")?;
    let (_region, area) = rig.region(rig.nic().domain(), rig.device(LEN)?, Access::ALL_RIGHTS)?;
    crosses_both_ways(rig, area)
}

/// Exports `whole`, and registers `part` as the bytes at `offset`.
fn by_dmabuf<B: Backend>(
    rig: &Rig<B>,
    whole: Span,
    offset: u64,
    part: Span,
) -> Check<crate::backend::Result<<B::Verbs as Verbs>::Region>> {
    require(has_dmabuf(rig), "the GPU or the NIC takes no dma-buf")?;
    let dmabuf = rig.cuda.export_dmabuf(whole)?;
    let (domain, access) = (rig.nic().domain(), Access::ALL_RIGHTS);
    // SAFETY: the memory is the rig's, which outlives the region.
    let region = unsafe { rig.verbs.register_dmabuf(domain, &dmabuf, offset, part, access) };
    rig.cuda.close_dmabuf(dmabuf);
    Ok(region)
}

fn a_dmabuf_carries_a_transfer_after_it_is_closed<B: Backend>(rig: &Rig<B>) -> Check {
    let whole = rig.device(LEN)?;
    let span = whole.slice(70_000, 100_000);
    let region = by_dmabuf(rig, whole, 70_000, span)??;
    crosses_both_ways(rig, Area { span, keys: rig.verbs.keys(&region) })
}

fn gpu_memory_needs_a_module_for_plain_registration<B: Backend>(rig: &Rig<B>) -> Check {
    require(!has_module(rig), "a peer-memory module is loaded")?;
    let region = rig.region(rig.nic().domain(), rig.device(LEN)?, Access::ALL_RIGHTS);
    rig.fails("the registration", region);
    Ok(())
}

fn a_dmabufs_offset_and_address_share_a_page_offset<B: Backend>(rig: &Rig<B>) -> Check {
    let whole = rig.device(LEN)?;
    rig.fails("offset 0 at byte 512", by_dmabuf(rig, whole, 0, whole.slice(512, 4096))?);
    Ok(())
}

fn a_region_does_not_reach_its_neighbour<B: Backend>(rig: &Rig<B>) -> Check {
    let (near, _far) = rig.pair()?;
    let area = register(rig, rig.device(LEN)?.slice(0, 512))?;
    let write = near.perform(Operation::Write(area.remote().offset(512)), rig.area(8, 1)?)?;
    rig.expect("a write to the rest of its page", write, Err(Status::RemoteAccess));
    Ok(())
}

fn registration_is_limited_by_bar1<B: Backend>(rig: &Rig<B>) -> Check {
    let free_bytes = rig.cuda.memory_use(rig.gpu())?.free_bytes;
    let bar1 = rig.host.facts().gpus.get(rig.gpu()).and_then(|gpu| gpu.bar1_bytes);
    let bar1 = bar1.filter(|&bytes| bytes < free_bytes / 2);
    let bar1 = bar1.ok_or_else(|| skip("BAR1 is not much smaller than the GPU's memory"))?;
    register(rig, rig.device(LEN)?)?;
    let too_much = register(rig, rig.device(bar1 + LEN)?);
    rig.confirm("more than BAR1 is refused", too_much.is_err());
    Ok(())
}

fn a_completion_and_then_a_launch_needs_no_flush<B: Backend>(rig: &Rig<B>) -> Check {
    crosses_both_ways(rig, register(rig, rig.device(LEN)?)?)
}

fn a_flush_releases_waiting_work<B: Backend>(rig: &Rig<B>) -> Check {
    let ((near, far), stream, info) = (rig.pair()?, rig.stream()?, rig.gpu_info());
    let (target, source) = (register(rig, rig.device(LEN)?)?, rig.area(LEN, 0)?);
    let (seen, scrap, immediate) = (rig.pinned(LEN)?, rig.area(1, 0)?, Immediate::new(0));
    let read = || Ok(far.perform(Operation::Read(target.remote()), scrap)?.map(drop)?);
    let call = || Ok(rig.cuda.flush_remote_writes(rig.gpu())?);
    let (native, one_path) = (info.writes_ordering >= WritesOrdering::Owner, !info.split_path);
    let flushes: [(&str, bool, bool, &dyn Fn() -> Check); 4] = [
        ("an RDMA read", true, false, &read),
        ("the driver's call", one_path && info.can_flush, false, &call),
        ("the wait itself", one_path && info.can_flush_in_wait, true, &|| Ok(())),
        ("the GPU's own ordering", one_path && native, false, &|| Ok(())),
    ];
    for (seed, (name, _, in_wait, flush)) in (1..).zip(flushes).filter(|(_, flush)| flush.1) {
        let gate = rig.gate()?;
        rig.wait_value(&stream, gate, Condition::Equal(1), in_wait)?;
        rig.consume(&stream, seen, target.span)?;
        rig.fill(source.span, seed);
        far.recv(1, &[])?;
        near.post(2, Operation::WriteWithImmediate(target.remote(), immediate), source)?;
        far.completes(1, Work::ReceivedWrite { len: LEN as u32, immediate })?;
        flush()?;
        rig.open(gate);
        rig.drain(&stream)?;
        rig.holds(format_args!("what waiting work saw after {name}"), seen, seed);
        near.completes(2, Work::Write)?;
    }
    Ok(())
}

fn virtual_memory_registers_across_mappings<B: Backend>(rig: &Rig<B>) -> Check {
    register(rig, rig.device(LEN)?)?;
    with_mappings(rig, 2, |span| {
        // SAFETY: the registration is dropped before the memory is unmapped.
        let registration =
            unsafe { rig.nic().register(span, MemoryKind::Gpu(rig.gpu()), Access::ALL_RIGHTS)? };
        crosses_both_ways(rig, Area { span, keys: registration.keys() })
    })
}

fn pool_memory_does_not_register<B: Backend>(rig: &Rig<B>) -> Check {
    let stream = rig.stream()?;
    let span = rig.cuda.alloc_async(&stream, LEN)?;
    rig.drain(&stream)?;
    rig.fails("the registration", rig.region(rig.nic().domain(), span, Access::ALL_RIGHTS));
    // SAFETY: nothing uses it.
    Ok(unsafe { rig.cuda.free_async(&stream, span.ptr) }?)
}

fn small_messages_land_in_gpu_memory<B: Backend>(rig: &Rig<B>) -> Check {
    let area = register(rig, rig.device(LEN)?)?;
    crosses_both_ways(rig, area.part(0, 8))?;
    let ((near, _far), stream, word) = (rig.pair()?, rig.stream()?, area.part(64, 8));
    near.perform(Operation::Read(rig.area(8, 4)?.remote()), word)??;
    if rig.gpu_info().split_path {
        near.perform(Operation::Read(word.remote()), rig.area(1, 0)?)??;
    }
    rig.gpu_holds("a small read", &stream, word.span, 4)
}

fn a_staging_buffer_is_pinned_and_registered<B: Backend>(rig: &Rig<B>) -> Check {
    crosses_both_ways(rig, rig.register(rig.pinned(LEN)?, MemoryKind::Pinned, Access::ALL_RIGHTS)?)
}

fn freeing_registered_memory_is_not_refused<B: Backend>(rig: &Rig<B>) -> Check {
    register(rig, rig.device(LEN)?)?;
    let span = rig.cuda.alloc(rig.gpu(), LEN)?;
    register(rig, span)?;
    // SAFETY: no request names it, and no peer has its key.
    Ok(unsafe { rig.cuda.free(span.ptr) }?)
}
