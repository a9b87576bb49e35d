//! Plain, pool, virtual and pinned memory (M1 to M6, G2, G5, G15).

use super::LEN;
use crate::backend::gpu::MemoryKind;
use crate::backend::{CudaCode, Ptr, Result, Span};
use crate::conformance::rig::{Check, Rig, require};
use crate::{Backend, Gpu, Host};

cases! { Gpu:
    Mistaken [M1] impossible_allocations_are_refused;
    Mistaken [M2] free_takes_only_a_live_base_pointer;
    Legal [M3] small_allocations_lie_512_bytes_apart;
    Mistaken [M3] a_small_overrun_does_not_fault;
    Legal [G5] addresses_come_back_but_buffer_ids_do_not;
    Legal [G15] pointers_know_their_memory;
    Legal [M4 G15 L13] pool_memory_follows_its_stream;
    Legal [M5 G5 G6 G15 L13] virtual_memory_outlives_its_handle;
    Legal [M5] physical_memory_keeps_its_bytes_when_it_moves;
    Mistaken [M5] virtual_memory_goes_by_whole_grains;
    Fatal [M5] a_new_mapping_permits_nothing;
    Legal [M6] kernels_reach_host_memory_while_it_is_pinned;
    Mistaken [M6] memory_is_pinned_once_and_unpinned_by_its_base;
    Legal [S11] freeing_idle_memory_leaves_other_work_alone;
    Legal [G2] whole_pages_export_as_a_dmabuf;
    Mistaken [G2] a_dmabuf_needs_whole_mapped_pages;
    Legal [M10] a_gpu_reaches_its_peers_memory;
}

fn free<B: Backend>(rig: &Rig<B>, ptr: Ptr) -> Result<()> {
    // SAFETY: the cases free only their own idle memory, or what the driver must refuse.
    unsafe { rig.cuda.free(ptr) }
}

pub(super) fn grain<B: Backend>(rig: &Rig<B>) -> Check<u64> {
    let grain = rig.gpu_info().granularity_bytes;
    require(grain > 0, "the GPU has no virtual memory").map(|()| grain)
}

/// Runs `body` on `count` adjacent mappings of a grain each, whose handles are already released.
pub(in crate::conformance) fn with_mappings<B: Backend>(
    rig: &Rig<B>,
    count: u64,
    body: impl FnOnce(Span) -> Check,
) -> Check {
    let grain = grain(rig)?;
    let reserved = rig.cuda.reserve((count + 1) * grain)?;
    let mapped = reserved.slice(0, count * grain);
    for index in 0..count {
        let physical = rig.cuda.create_physical(rig.gpu(), grain)?;
        // SAFETY: the reservation is this call's.
        unsafe { rig.cuda.map(mapped.ptr.offset(index * grain), &physical)? };
    }
    rig.cuda.set_access(mapped, rig.gpu())?;
    body(mapped)?;
    rig.cuda.synchronize_gpu(rig.gpu())?;
    // SAFETY: the GPU is done with it.
    unsafe {
        rig.cuda.unmap(mapped)?;
        Ok(rig.cuda.unreserve(reserved)?)
    }
}

fn impossible_allocations_are_refused<B: Backend>(rig: &Rig<B>) -> Check {
    let (usage, gpus) = (rig.cuda.memory_use(rig.gpu())?, rig.cuda.devices()?.len());
    rig.expect("all of the memory", usage.total_bytes, rig.gpu_info().memory_bytes);
    rig.confirm("no more is free than there is", usage.free_bytes <= usage.total_bytes);
    let alloc = |gpu, len| rig.cuda.alloc(gpu, len);
    rig.refused("no bytes", alloc(rig.gpu(), 0), CudaCode::INVALID_VALUE);
    rig.refused("too many", alloc(rig.gpu(), usage.total_bytes + LEN), CudaCode::OUT_OF_MEMORY);
    rig.refused("no such GPU", alloc(gpus, LEN), CudaCode::INVALID_DEVICE);
    Ok(())
}

fn free_takes_only_a_live_base_pointer<B: Backend>(rig: &Rig<B>) -> Check {
    let span = rig.cuda.alloc(rig.gpu(), LEN)?;
    rig.refused("an interior pointer", free(rig, span.ptr.offset(512)), CudaCode::INVALID_VALUE);
    free(rig, span.ptr)?;
    rig.refused("a second free", free(rig, span.ptr), CudaCode::INVALID_VALUE);
    rig.refused("its buffer id", rig.cuda.buffer_id(span.ptr), CudaCode::INVALID_VALUE);
    Ok(())
}

fn small_allocations_lie_512_bytes_apart<B: Backend>(rig: &Rig<B>) -> Check {
    let spans = [rig.device(1)?, rig.device(100)?, rig.device(513)?, rig.device(8)?];
    let gaps = [1, 2, 3].map(|next| spans[next].address().abs_diff(spans[next - 1].address()));
    rig.expect("the gaps after 1, 100 and 513 bytes", gaps, [512, 512, 1024]);
    let range = rig.cuda.pointer_info(spans[1].ptr.offset(99))?.range;
    rig.expect("the range of 100 bytes", bounds(range), bounds(spans[1]));
    Ok(())
}

/// Only the simulator's pointers have tags, so spans compare by this.
fn bounds(span: Span) -> (u64, u64) {
    (span.address(), span.len)
}

fn addresses_come_back_but_buffer_ids_do_not<B: Backend>(rig: &Rig<B>) -> Check {
    let (mut addresses, mut ids) = (Vec::new(), Vec::new());
    for _ in 0..8 {
        let span = rig.cuda.alloc(rig.gpu(), LEN)?;
        let id = rig.cuda.buffer_id(span.ptr)?;
        rig.expect("the last byte's id", rig.cuda.buffer_id(span.ptr.offset(LEN - 1))?, id);
        rig.confirm(format_args!("id {id} is new"), !ids.contains(&id));
        ids.push(id);
        addresses.push(span.address());
        free(rig, span.ptr)?;
    }
    addresses.sort_unstable();
    addresses.dedup();
    rig.confirm("an address came back", addresses.len() < ids.len());
    Ok(())
}

fn pointers_know_their_memory<B: Backend>(rig: &Rig<B>) -> Check {
    for kind in [MemoryKind::Host, MemoryKind::Pinned, MemoryKind::Gpu(rig.gpu())] {
        let span = rig.alloc(kind, LEN)?;
        let info = rig.cuda.pointer_info(span.ptr.offset(100))?;
        let capable = matches!(kind, MemoryKind::Gpu(_)) && rig.gpu_info().rdma_supported;
        rig.expect("the kind and RDMA capability", (info.kind, info.rdma_capable), (kind, capable));
        if kind == MemoryKind::Host {
            rig.expect("pageable memory's length and id", (info.range.len, info.buffer_id), (0, 0));
        } else {
            rig.expect(format_args!("the range of {kind:?}"), bounds(info.range), bounds(span));
            rig.expect("the id", info.buffer_id, rig.cuda.buffer_id(span.ptr)?);
        }
    }
    Ok(())
}

fn pool_memory_follows_its_stream<B: Backend>(rig: &Rig<B>) -> Check {
    let (owner, other, seen) = (rig.stream()?, rig.stream()?, rig.pinned(LEN)?);
    let span = rig.cuda.alloc_async(&owner, LEN)?;
    let info = rig.cuda.pointer_info(span.ptr)?;
    let expected = (MemoryKind::Gpu(rig.gpu()), false);
    rig.expect("the kind and RDMA capability", (info.kind, info.rdma_capable), expected);
    rig.expect("the range", bounds(info.range), bounds(span));
    rig.produce(&owner, span, 1)?;
    rig.order(&owner, &other)?;
    rig.consume(&other, seen, span)?;
    rig.order(&other, &owner)?;
    // SAFETY: the event orders the other stream's use before this.
    unsafe { rig.cuda.free_async(&owner, span.ptr)? };
    rig.drain(&owner)?;
    rig.holds("what the other stream saw", seen, 1);
    Ok(())
}

fn virtual_memory_outlives_its_handle<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, grain) = (rig.stream()?, grain(rig)?);
    rig.note("the grain in bytes", grain);
    with_mappings(rig, 2, |span| {
        let across = span.slice(grain - LEN / 2, LEN);
        rig.produce(&stream, across, 1)?;
        rig.gpu_holds("a range over two mappings", &stream, across, 1)?;
        let second = span.slice(grain, grain);
        let info = rig.cuda.pointer_info(second.ptr.offset(100))?;
        let expected = (MemoryKind::Gpu(rig.gpu()), rig.gpu_info().rdma_supported);
        rig.expect("the kind and RDMA capability", (info.kind, info.rdma_capable), expected);
        rig.expect("the range", bounds(info.range), bounds(second));
        rig.confirm("each mapping has an id", rig.cuda.buffer_id(span.ptr)? != info.buffer_id);
        let set = rig.cuda.set_sync_memops(span.ptr);
        rig.refused("SYNC_MEMOPS", set, CudaCode::NOT_SUPPORTED);
        Ok(())
    })
}

fn physical_memory_keeps_its_bytes_when_it_moves<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, grain) = (rig.stream()?, grain(rig)?);
    let physical = rig.cuda.create_physical(rig.gpu(), grain)?;
    let reserved = rig.cuda.reserve(2 * grain)?;
    for offset in [0, grain] {
        let place = reserved.slice(offset, grain);
        // SAFETY: the reservation is this case's.
        unsafe { rig.cuda.map(place.ptr, &physical)? };
        rig.cuda.set_access(place, rig.gpu())?;
        if offset == 0 {
            rig.produce(&stream, place, 1)?;
        }
        rig.gpu_holds("the mapping", &stream, place.slice(0, LEN), 1)?;
        // SAFETY: the stream has finished.
        unsafe { rig.cuda.unmap(place)? };
    }
    // SAFETY: nothing is mapped in it.
    Ok(unsafe { rig.cuda.unreserve(reserved) }?)
}

fn virtual_memory_goes_by_whole_grains<B: Backend>(rig: &Rig<B>) -> Check {
    let (cuda, grain, invalid) = (rig.cuda, grain(rig)?, CudaCode::INVALID_VALUE);
    rig.refused("creating half a grain", cuda.create_physical(rig.gpu(), grain / 2), invalid);
    rig.refused("reserving half a grain", cuda.reserve(grain / 2), invalid);
    let (reserved, physical) =
        (cuda.reserve(6 * grain)?, cuda.create_physical(rig.gpu(), 2 * grain)?);
    let place = reserved.slice(0, 2 * grain);
    rig.fails("access to nothing", cuda.set_access(place, rig.gpu()));
    // SAFETY: the reservation is this case's, and nothing uses the memory.
    unsafe {
        rig.fails("mapping off the grain", cuda.map(place.ptr.offset(3 * grain + 4096), &physical));
        cuda.map(place.ptr, &physical)?;
        rig.fails("mapping over a mapping", cuda.map(place.ptr, &physical));
        rig.fails("unmapping half a mapping", cuda.unmap(place.slice(0, grain)));
        rig.fails("unreserving under a mapping", cuda.unreserve(reserved));
        cuda.unmap(place)?;
        Ok(cuda.unreserve(reserved)?)
    }
}

fn a_new_mapping_permits_nothing<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, grain) = (rig.stream()?, grain(rig)?);
    let (place, physical) = (rig.cuda.reserve(grain)?, rig.cuda.create_physical(rig.gpu(), grain)?);
    // SAFETY: the reservation is this case's.
    unsafe { rig.cuda.map(place.ptr, &physical)? };
    let written = rig.produce(&stream, place, 1);
    let written = written.and_then(|()| rig.cuda.synchronize_stream(&stream));
    rig.refused("a kernel's write", written, CudaCode::ILLEGAL_ADDRESS);
    Ok(())
}

fn pin<B: Backend>(rig: &Rig<B>, span: Span) -> Result<()> {
    // SAFETY: the memory is the rig's.
    unsafe { rig.cuda.pin(span) }
}

fn unpin<B: Backend>(rig: &Rig<B>, ptr: Ptr) -> Result<()> {
    // SAFETY: the cases wait for their streams first.
    unsafe { rig.cuda.unpin(ptr) }
}

fn kernels_reach_host_memory_while_it_is_pinned<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, span) = (rig.stream()?, rig.alloc(MemoryKind::Host, LEN)?);
    pin(rig, span)?;
    rig.expect("its kind", rig.cuda.pointer_info(span.ptr)?.kind, MemoryKind::Pinned);
    rig.produce(&stream, span, 1)?;
    rig.drain(&stream)?;
    unpin(rig, span.ptr)?;
    rig.expect("its kind afterwards", rig.cuda.pointer_info(span.ptr)?.kind, MemoryKind::Host);
    rig.holds("the kernel's output", span, 1);
    Ok(())
}

fn memory_is_pinned_once_and_unpinned_by_its_base<B: Backend>(rig: &Rig<B>) -> Check {
    let (span, again) =
        (rig.alloc(MemoryKind::Host, LEN)?, CudaCode::HOST_MEMORY_ALREADY_REGISTERED);
    pin(rig, span)?;
    rig.refused("pinning it again", pin(rig, span), again);
    rig.refused("pinning a part of it", pin(rig, span.slice(LEN / 2, LEN / 2)), again);
    rig.fails("unpinning by an interior pointer", unpin(rig, span.ptr.offset(LEN / 2)));
    unpin(rig, span.ptr)?;
    rig.refused("unpinning it again", unpin(rig, span.ptr), CudaCode::HOST_MEMORY_NOT_REGISTERED);
    Ok(())
}

fn freeing_idle_memory_leaves_other_work_alone<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, data, gate) = (rig.stream()?, rig.device(LEN)?, rig.gate()?);
    let (plain, pooled) = (rig.cuda.alloc(rig.gpu(), LEN)?, rig.cuda.alloc_async(&stream, LEN)?);
    rig.hold(&stream, gate)?;
    // SAFETY: nothing uses it.
    unsafe { rig.cuda.free_async(&stream, pooled.ptr)? };
    rig.is_held("the stream of a pool's free", &stream)?;
    rig.open(gate);
    rig.delay(&stream)?;
    rig.produce(&stream, data, 1)?;
    free(rig, plain.ptr)?;
    rig.note("the plain free waited for other work", rig.cuda.query_stream(&stream)?);
    rig.gpu_holds("the other work's output", &stream, data, 1)
}

fn page_bytes<B: Backend>(rig: &Rig<B>) -> Check<u64> {
    require(rig.gpu_info().dmabuf_supported, "the GPU's driver exports no dma-buf")?;
    Ok(rig.host.facts().page_bytes.unwrap_or(4096))
}

fn export<B: Backend>(rig: &Rig<B>, span: Span) -> Result<()> {
    rig.cuda.export_dmabuf(span).map(|dmabuf| rig.cuda.close_dmabuf(dmabuf))
}

fn whole_pages_export_as_a_dmabuf<B: Backend>(rig: &Rig<B>) -> Check {
    let (page, plain) = (page_bytes(rig)?, rig.device(4 << 20)?);
    export(rig, plain)?;
    export(rig, plain.slice(page, page))?;
    // Registering a small allocation exports the page around it.
    let small = [rig.device(100)?, rig.device(100)?][1];
    let first = Ptr { address: small.address() / page * page, ..small.ptr };
    export(rig, first.span(page))?;
    let odd = rig.device((4 << 20) + 100)?;
    let whole = odd.ptr.span(odd.len.next_multiple_of(page));
    export(rig, whole)?;
    with_mappings(rig, 2, |span| Ok(export(rig, span)?))
}

fn a_dmabuf_needs_whole_mapped_pages<B: Backend>(rig: &Rig<B>) -> Check {
    let (page, plain, invalid) = (page_bytes(rig)?, rig.device(4 << 20)?, CudaCode::INVALID_VALUE);
    rig.refused("an unaligned start", export(rig, plain.slice(512, page)), invalid);
    rig.refused("an unaligned length", export(rig, plain.slice(0, page + 512)), invalid);
    rig.fails("pageable memory", export(rig, rig.alloc(MemoryKind::Host, page)?));
    with_mappings(rig, 1, |span| {
        rig.fails("a range past its mapping", export(rig, span.ptr.span(2 * span.len)));
        Ok(())
    })
}

fn a_gpu_reaches_its_peers_memory<B: Backend>(rig: &Rig<B>) -> Check {
    let (peer, stream) = (rig.second_gpu()?, rig.stream()?);
    let (near, far) = (rig.device(LEN)?, rig.alloc(MemoryKind::Gpu(peer), LEN)?);
    rig.produce(&stream, near, 1)?;
    rig.copy_async(&stream, far, near)?;
    rig.gpu_holds("a copy without peer access", &stream, far, 1)?;
    require(rig.cuda.enable_peer_access(rig.gpu(), peer)?, "the GPUs have no direct path")?;
    rig.expect("asking again", rig.cuda.enable_peer_access(rig.gpu(), peer)?, true);
    rig.produce(&stream, far, 2)?;
    rig.gpu_holds("a kernel's write to the peer", &stream, far, 2)
}

fn a_small_overrun_does_not_fault<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, span) = (rig.stream()?, rig.device(100)?);
    rig.produce(&stream, span.ptr.span(200), 1)?;
    rig.gpu_holds("the allocation itself", &stream, span, 1)
}
