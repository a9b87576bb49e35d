//! `copy`: `cuMemcpyAsync` between pinned host memory and a GPU, within a GPU, and to a second GPU.
//!
//! One operation is a copy and a synchronisation. On hardware, each batch alternates with the same
//! batch made straight on the driver, which shows what the traits cost.

use std::time::{Duration, Instant};

use anyhow::Result;
use gdrkit::backend::gpu::{MemoryKind, StreamKind};
use gdrkit::backend::{Ptr, Span};
use gdrkit::memory::Buffer;
use gdrkit::{Backend, Gpu, Host, Pattern};
use gdrkit_hw::cudarc::driver::{CudaContext, sys};

use super::Context;
use crate::run_file::Point;
use crate::size;
use crate::statistics::quantile;

/// Makes `count` copies on a GPU without the traits, and returns their time.
///
/// # Safety
/// Both ranges are real memory that CUDA knows, and nothing else touches them meanwhile.
pub type BareCopier =
    unsafe fn(gpu: usize, target: Ptr, source: Span, count: u64) -> Result<Duration>;

/// The [`BareCopier`] of the hardware backend.
pub(super) unsafe fn bare_loop(
    gpu: usize,
    target: Ptr,
    source: Span,
    count: u64,
) -> Result<Duration> {
    let stream = CudaContext::new(gpu)?.new_stream()?;
    let (stream, bytes) = (stream.cu_stream(), source.len as usize);
    let mut start = Instant::now();
    // A new stream's first copy is slower, and is not timed.
    for index in 0..=count {
        // SAFETY: the caller vouches for the memory, and the stream lives until the function ends.
        unsafe {
            sys::cuMemcpyAsync(target.address, source.address(), bytes, stream).result()?;
            sys::cuStreamSynchronize(stream).result()?;
        }
        if index == 0 {
            start = Instant::now();
        }
    }
    Ok(start.elapsed())
}

pub(super) fn run<B: Backend>(cx: &mut Context<'_, B>) -> Result<()> {
    let gpu = cx.gpu().unwrap_or_default();
    let (host, own) = (MemoryKind::Pinned, MemoryKind::Gpu(gpu));
    let mut directions = vec![("h2d", host, own), ("d2h", own, host), ("d2d", own, own)];
    let visible = cx.viability().gpus().map_or(1, <[_]>::len);
    let peer = cx.options.gpus.get(1).copied().unwrap_or((gpu + 1) % visible);
    if peer != gpu && cx.backend.gpu().enable_peer_access(gpu, peer)? {
        directions.push(("peer", own, MemoryKind::Gpu(peer)));
    }
    for (direction, from, to) in directions {
        cx.begin(|result| {
            result.memory = Some("gpu".to_owned());
            result.set("direction", direction);
        });
        if from == host || to == host {
            limit_to_pcie(cx, gpu);
        }
        sweep(cx, gpu, from, to).map_err(|error| cx.shared_error(format_args!("{error:#}")))?;
    }
    Ok(())
}

fn limit_to_pcie<B: Backend>(cx: &mut Context<'_, B>, gpu: usize) {
    let facts = cx.viability().facts().gpus.get(gpu);
    if let Some(link) = facts.and_then(|facts| facts.pci.max_link) {
        cx.edit(|result| {
            result.limit_gb_per_s = Some(link.gb_per_s());
            result.limit_name = Some(format!("PCIe {link}"));
        });
    }
}

fn sweep<B: Backend>(
    cx: &mut Context<'_, B>,
    gpu: usize,
    from: MemoryKind,
    to: MemoryKind,
) -> Result<()> {
    let (backend, sizes) = (cx.backend.clone(), cx.sizes());
    let (driver, host) = (backend.gpu(), backend.host());
    let largest = sizes[sizes.len() - 1];
    let mut source = Buffer::new(&backend, from, largest)?;
    let mut target = Buffer::new(&backend, to, largest)?;
    let stream = driver.create_stream(gpu, StreamKind::NonBlocking)?;
    // For each size of 1 MiB or more, our speed as a share of the bare loop's.
    let mut shares = Vec::new();
    for bytes in sizes {
        let (source_rest, target_rest) = (source.split_off(bytes), target.split_off(bytes));
        let pattern = Pattern::seeded(bytes);
        source.fill(&pattern)?;
        target.fill(&Pattern::byte(0))?;
        let (source_span, target_ptr) = (source.span(), target.span().ptr);
        let ours = |count| -> Result<Duration> {
            let start = host.now();
            for _ in 0..count {
                // SAFETY: the buffers are idle, and the copy has finished before they are next used.
                unsafe { driver.copy_async(&stream, target_ptr, source_span) }?;
                driver.synchronize_stream(&stream)?;
            }
            Ok(host.now() - start)
        };
        let point = cx.measure(bytes, ours)?;
        let wrong = Some(target.compare(&pattern, 1)?);
        if let (Some(bare_loop), 0x10_0000..) = (cx.bare_copier(), bytes) {
            let count = point.iterations.unwrap_or(1).div_ceil(24);
            let share = |_| {
                // SAFETY: only the hardware backend has a bare loop, and the buffers are idle.
                let bare = unsafe { bare_loop(gpu, target_ptr, source_span, count) }?;
                ours(1)?;
                Ok(bare.as_secs_f64() / ours(count)?.as_secs_f64())
            };
            let turns = (0..11).map(share).collect::<Result<Vec<f64>>>()?;
            shares.push((bytes, 100.0 * quantile(&turns, 0.5)));
        }
        cx.point(Point { wrong, ..point });
        let joined = source.join(source_rest).and(target.join(target_rest));
        assert!(joined.is_ok(), "the parts were just split");
    }
    let percentages: Vec<f64> = shares.iter().map(|&(_, share)| share).collect();
    if let Some(&(bytes, least)) = shares.iter().min_by(|a, b| a.1.total_cmp(&b.1)) {
        let note = format!(
            "from 1 MiB up, {:.1}% of the speed of a bare driver loop in this run (median; least {least:.1}%, at {})",
            quantile(&percentages, 0.5),
            size::format(bytes)
        );
        cx.edit(|result| result.notes.push(note));
    }
    Ok(())
}
