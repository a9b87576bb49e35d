//! What is true when a copy returns (S8, G6).

use super::LEN;
use crate::backend::Span;
use crate::backend::gpu::MemoryKind;
use crate::conformance::rig::{Check, Rig, Stream};
use crate::{Backend, Gpu, Pattern};

cases! { Gpu:
    Legal [S8] async_copies_join_every_kind_of_memory;
    Legal [S8] a_plain_copy_into_host_memory_is_complete;
    Legal [S8] a_plain_copy_from_pinned_memory_is_complete;
    Legal [S8 L11] a_pageable_source_is_free_on_return;
    Legal [S8] a_memset_of_pinned_memory_is_complete;
    Legal [S8] a_plain_copy_within_the_gpu_follows_the_default_stream;
    Legal [G6 L11] sync_memops_completes_plain_calls;
}

/// The default stream, kept busy so that a call which returns early is seen to.
fn busy_default<B: Backend>(rig: &Rig<B>) -> Check<Stream<B>> {
    let default = rig.cuda.default_stream(rig.gpu())?;
    rig.delay(&default)?;
    Ok(default)
}

/// Has a stream that waits for nothing copy `data` to `seen`.
fn look_now<B: Backend>(rig: &Rig<B>, seen: Span, data: Span) -> Check<Span> {
    let stream = rig.stream()?;
    rig.consume(&stream, seen, data)?;
    rig.drain(&stream)?;
    Ok(seen)
}

fn async_copies_join_every_kind_of_memory<B: Backend>(rig: &Rig<B>) -> Check {
    let kinds = [MemoryKind::Host, MemoryKind::Pinned, MemoryKind::Gpu(rig.gpu())];
    let (stream, first, last) = (rig.stream()?, rig.pinned(LEN)?, rig.pinned(LEN)?);
    let routes = kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to)));
    for (seed, (from, to)) in (1..).zip(routes) {
        let (source, target) = (rig.alloc(from, LEN)?, rig.alloc(to, LEN)?);
        rig.fill(first, seed);
        for (target, source) in [(source, first), (target, source), (last, target)] {
            rig.copy_async(&stream, target, source)?;
            rig.drain(&stream)?;
        }
        rig.holds(format_args!("a copy from {from:?} to {to:?}"), last, seed);
    }
    Ok(())
}

fn a_plain_copy_into_host_memory_is_complete<B: Backend>(rig: &Rig<B>) -> Check {
    let (data, last) = (rig.device(LEN)?, rig.alloc(MemoryKind::Host, LEN)?);
    for (seed, kind) in [(1, MemoryKind::Host), (2, MemoryKind::Pinned)] {
        let target = rig.alloc(kind, LEN)?;
        rig.produce(&busy_default(rig)?, data, seed)?;
        rig.copy(target, data)?;
        rig.holds(format_args!("{kind:?} memory"), target, seed);
        rig.copy(last, target)?;
        rig.holds(format_args!("a host copy of {kind:?} memory"), last, seed);
    }
    Ok(())
}

fn a_plain_copy_from_pinned_memory_is_complete<B: Backend>(rig: &Rig<B>) -> Check {
    let (source, data, seen) = (rig.pinned(LEN)?, rig.device(LEN)?, rig.pinned(LEN)?);
    rig.fill(source, 1);
    busy_default(rig)?;
    rig.copy(data, source)?;
    rig.fill(source, 2);
    rig.holds("the target", look_now(rig, seen, data)?, 1);
    Ok(())
}

fn a_pageable_source_is_free_on_return<B: Backend>(rig: &Rig<B>) -> Check {
    let (source, data) = (rig.alloc(MemoryKind::Host, LEN)?, rig.device(LEN)?);
    rig.fill(source, 1);
    let default = busy_default(rig)?;
    rig.copy(data, source)?;
    rig.fill(source, 2);
    rig.gpu_holds("the plain copy's target", &default, data, 1)?;
    let stream = rig.stream()?;
    rig.delay(&stream)?;
    rig.copy_async(&stream, data, source)?;
    rig.fill(source, 3);
    rig.note("the async copy was done on return", rig.cuda.query_stream(&stream)?);
    rig.gpu_holds("the async copy's target", &stream, data, 2)?;
    // SAFETY: the memory is the rig's, and idle.
    unsafe { rig.cuda.upload(data.ptr, &Pattern::seeded(4).to_vec(LEN as usize))? };
    rig.gpu_holds("the upload's target", &default, data, 4)
}

fn a_memset_of_pinned_memory_is_complete<B: Backend>(rig: &Rig<B>) -> Check {
    let target = rig.pinned(LEN)?;
    rig.fill(target, 1);
    busy_default(rig)?;
    rig.memset(target, 7)?;
    rig.holds_pattern("the target", target, &Pattern::byte(7));
    Ok(())
}

fn a_plain_copy_within_the_gpu_follows_the_default_stream<B: Backend>(rig: &Rig<B>) -> Check {
    let (source, target) = (rig.device(LEN)?, rig.device(LEN)?);
    let default = busy_default(rig)?;
    rig.produce(&default, source, 1)?;
    rig.copy(target, source)?;
    rig.note("the copy was done on return", rig.cuda.query_stream(&default)?);
    rig.memset(source, 7)?;
    rig.note("the memset was done on return", rig.cuda.query_stream(&default)?);
    rig.gpu_holds("the copy", &default, target, 1)?;
    let wrong = Pattern::byte(7).mismatches(&rig.fetch(&default, source)?, 1);
    rig.expect("wrong bytes after the memset", wrong, 0);
    Ok(())
}

fn sync_memops_completes_plain_calls<B: Backend>(rig: &Rig<B>) -> Check {
    let (source, data, seen) = (rig.device(LEN)?, rig.device(LEN)?, rig.pinned(LEN)?);
    let pageable = rig.alloc(MemoryKind::Host, LEN)?;
    rig.cuda.set_sync_memops(data.ptr)?;
    rig.produce(&busy_default(rig)?, source, 1)?;
    rig.copy(data, source)?;
    rig.holds("a copy within the GPU", look_now(rig, seen, data)?, 1);
    rig.fill(pageable, 2);
    busy_default(rig)?;
    rig.copy(data, pageable)?;
    rig.holds("a copy from pageable memory", look_now(rig, seen, data)?, 2);
    busy_default(rig)?;
    rig.memset(data, 7)?;
    rig.holds_pattern("a memset", look_now(rig, seen, data)?, &Pattern::byte(7));
    Ok(())
}
