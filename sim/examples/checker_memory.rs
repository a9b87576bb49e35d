//! The simulator's heap after one million checked operations and after ten million. It exits 1 if
//! the second is more than 10% above the first.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gdrkit::backend::gpu::{Kernel, MemoryKind, StreamKind};
use gdrkit::backend::verbs::{Access, Completion, Operation, QpConfig, SendRequest};
use gdrkit::nic::{Nic, NicSettings};
use gdrkit::prelude::*;
use gdrkit::{Pattern, Time};
use gdrkit_sim::{Cluster, Rank, Sim};

const SLOTS: u64 = 1024;
const SLOT_BYTES: u64 = 4096;
/// A kernel, an RDMA write, a read by the CPU and the end of a block.
const OPERATIONS_PER_ROUND: u64 = 4;

struct Counting;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// # Safety
/// It runs on the simulator, which checks every access.
unsafe fn heap_after(
    rank: &Rank,
    marks: [u64; 2],
) -> Result<Vec<usize>, Box<dyn std::error::Error>> {
    let backend = rank.backend();
    let (host, gpu, verbs) = (backend.host(), backend.gpu(), backend.verbs());
    let nic = Nic::open(backend, "mlx5_0", &NicSettings::default())?;
    let (cq, stream) = (nic.create_cq(8)?, gpu.create_stream(0, StreamKind::NonBlocking)?);
    let qp = nic.create_qp(&QpConfig::new(&cq, 8), Access::ALL_RIGHTS)?;
    nic.connect(&qp, &nic.address(&qp))?;
    let (pool, inbox) = (gpu.alloc(0, SLOTS * SLOT_BYTES)?, host.alloc(SLOTS * SLOT_BYTES)?);
    let (owner, pattern, mut random) =
        ("pool".into(), Pattern::seeded(1), fastrand::Rng::with_seed(1));
    let mut heaps = Vec::with_capacity(marks.len());
    // SAFETY: passed on to the caller.
    unsafe {
        let regions = (
            nic.register(pool, MemoryKind::Gpu(0), Access::empty())?,
            nic.register(inbox, MemoryKind::Host, Access::ALL_RIGHTS)?,
        );
        for round in 1..=marks[1] / OPERATIONS_PER_ROUND {
            let [from, to] = [pool, inbox]
                .map(|memory| memory.slice(random.u64(..SLOTS) * SLOT_BYTES, SLOT_BYTES));
            let target = host.begin_block(from, &owner);
            gpu.run(&stream, &Kernel::Fill { target, pattern: pattern.clone() })?;
            gpu.synchronize_stream(&stream)?;
            let write = Operation::Write(regions.1.remote(to.ptr));
            verbs.post_send(&qp, &[SendRequest::signaled(0, write, &[regions.0.sge(target)])])?;
            host.poll_until(Time::NEVER, || {
                verbs.poll(&cq, &mut [Completion::EMPTY]).ok().filter(|&count| count > 0)
            });
            assert_eq!(host.compare(to, &pattern, 1), 0);
            host.end_block(target);
            heaps.extend(
                marks.contains(&(round * OPERATIONS_PER_ROUND)).then(|| LIVE_BYTES.load(Relaxed)),
            );
        }
        drop(regions);
        gpu.free(pool.ptr)?;
        host.free(inbox)?;
    }
    Ok(heaps)
}

fn main() -> ExitCode {
    let sim = Sim::new(Cluster::preset("h100-ndr").nodes(1).gpus_per_node(1)).step_limit(u64::MAX);
    // SAFETY: this is the simulator.
    let heaps =
        sim.run(|rank| unsafe { heap_after(rank, [1_000_000, 10_000_000]) }.unwrap()).remove(0);
    println!("heap after 1 million operations: {} bytes; after 10 million: {}", heaps[0], heaps[1]);
    ExitCode::from(u8::from(heaps[1] * 10 > heaps[0] * 11))
}
