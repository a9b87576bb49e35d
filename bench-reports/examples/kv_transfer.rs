//! Prefill hands a paged KV cache to decode, layer by layer, while it computes the next layer.
//!
//! The same code runs on the simulator, and as two processes on real machines:
//!
//! ```sh
//! cargo run --example kv_transfer -- --sim
//! torchrun --nproc-per-node 2 --no-python target/debug/examples/kv_transfer   # or mpirun, or srun
//! ```
//!
//! `--host` keeps the caches in host memory, for a machine without a GPU. Real NICs need
//! `--features rdma`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use gdrkit::channel::{Channel, Config, Descriptor, Endpoint, Event, Notice, Rights, Segment};
use gdrkit::job::{Job, Settings};
use gdrkit::memory::{MemoryKind, Stream};
use gdrkit::workspace::{self, Workspace};
use gdrkit::{Pattern, prelude::*};
use gdrkit_sim::{Cluster, Sim};
use serde::{Deserialize, Serialize};

const LAYERS: u32 = 8;
const PAGE_BYTES: u64 = 16 << 10;
/// The pages that each side has for one layer.
const POOL_PAGES: u64 = 64;
const POOL_BYTES: u64 = LAYERS as u64 * POOL_PAGES * PAGE_BYTES;
const PROMPT_PAGES: u64 = 24;

#[derive(Parser)]
struct Args {
    /// Simulate two nodes
    #[arg(long)]
    sim: bool,
    /// Keep the caches in host memory
    #[arg(long)]
    host: bool,
}

/// What decode asks of prefill.
#[derive(Serialize, Deserialize)]
struct Request {
    pool: Descriptor,
    /// Where each page of the prompt is to go, in every layer.
    pages: Vec<u64>,
}

/// A page's index in a whole pool.
fn index(layer: u32, page: u64) -> u64 {
    u64::from(layer) * POOL_PAGES + page
}

/// Stands for the keys and values of one page of the prompt.
fn keys_and_values(layer: u32, position: u64) -> Pattern {
    Pattern::seeded(index(layer, position))
}

struct Worker<B: Backend> {
    backend: B,
    channel: Channel<B>,
    endpoint: Endpoint<B>,
    workspace: Workspace<B>,
    stream: Option<Stream<B>>,
}

impl<B: Backend> Worker<B> {
    fn next_request(&self) -> Result<Request> {
        let deadline = self.backend.host().now() + Duration::from_secs(60);
        loop {
            match self.endpoint.wait_event(deadline) {
                Some(Event::Message { bytes, .. }) => return Ok(serde_json::from_slice(&bytes)?),
                Some(Event::Gone { error, .. }) => return Err(error.into()),
                Some(_) => {}
                None => bail!("decode has asked for nothing"),
            }
        }
    }

    fn prefill(&self) -> Result<()> {
        let scope = self.workspace.enter();
        let mut pool = (self.endpoint).expose(scope.alloc(POOL_BYTES)?, Rights::None)?;
        let request = self.next_request()?;
        let mut writes = Vec::new();
        for layer in 0..LAYERS {
            let mut segments = Vec::new();
            for (position, &there) in (0..).zip(&request.pages) {
                let here = index(layer, position);
                // SAFETY: each page is computed once, and the write follows the stream.
                let mut page = unsafe { pool.part(here * PAGE_BYTES, PAGE_BYTES) };
                match &self.stream {
                    Some(stream) => stream.fill(&mut page, &keys_and_values(layer, position))?,
                    None => page.fill(&keys_and_values(layer, position))?,
                }
                segments.push(Segment::page(PAGE_BYTES, here, index(layer, there)));
            }
            // Nothing waits here: the layer leaves once the stream has computed it.
            let (notice, stream) = (Notice::count(layer), &self.stream);
            writes.push((self.channel).write(&pool, &request.pool, segments, notice, stream));
            self.endpoint.progress();
        }
        Ok(writes.into_iter().try_for_each(|write| write.wait())?)
    }

    fn decode(&self) -> Result<()> {
        let scope = self.workspace.enter();
        let mut pool = (self.endpoint).expose(scope.alloc(POOL_BYTES)?, Rights::Write)?;
        // After a while, the free pages of a pool lie anywhere.
        let free_pages = (0..PROMPT_PAGES).map(|position| position * 37 % POOL_PAGES);
        let request = Request { pool: pool.descriptor(), pages: free_pages.collect() };
        self.channel.notify(&serde_json::to_vec(&request)?)?;
        for layer in 0..LAYERS {
            // Pages land in any order, on any rail, so they are counted.
            self.endpoint.expect(layer, PROMPT_PAGES).wait()?;
            for (position, &page) in (0..).zip(&request.pages) {
                // SAFETY: the layer's counter says that its pages have landed and are visible.
                let page = unsafe { pool.part(index(layer, page) * PAGE_BYTES, PAGE_BYTES) };
                let wrong = page.compare(&keys_and_values(layer, position), 1)?;
                ensure!(wrong == 0, "page {position} of layer {layer} is wrong");
            }
        }
        Ok(())
    }
}

/// One rank's work. Prefill returns a line about what it has done.
fn run<B: Backend>(backend: &B, args: &Args) -> Result<Option<String>> {
    // The job only carries the two addresses. Any control plane would do.
    let job = Job::join(backend.host(), &Settings::default())?;
    ensure!(job.ranks() == 2, "start two ranks, or pass --sim");
    let (config, memory, stream) = if args.host {
        (Config::for_host(), MemoryKind::Host, None)
    } else {
        let gpu = job.local_rank() % backend.gpu().devices()?.len();
        let stream = Stream::new(backend, gpu)?;
        (Config::for_gpu(gpu), MemoryKind::Gpu(gpu), Some(stream))
    };
    let endpoint = Endpoint::new(backend, config.listen(job.address()).token(job.secret()))?;
    let addresses = job.all_gather(&endpoint.address())?;
    let worker = Worker {
        backend: backend.clone(),
        channel: endpoint.channel(&addresses[1 - job.rank()]),
        endpoint,
        workspace: Workspace::new(backend, workspace::Config::on(memory))?,
        stream,
    };
    let is_prefill = job.rank() == 0;
    match is_prefill {
        true => worker.prefill()?,
        false => worker.decode()?,
    }
    let (bytes, lanes) = (worker.endpoint.counters().bytes_sent, worker.channel.lanes());
    // Prefill reports only once decode has checked every page.
    drop(worker);
    job.barrier()?;
    let lanes = Vec::from_iter(lanes.iter().map(ToString::to_string)).join("; ");
    Ok(is_prefill.then(|| format!("decode has checked {bytes} bytes of KV cache, {lanes}")))
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.sim {
        let cluster = Cluster::preset("h100-ndr").nodes(2).gpus_per_node(1);
        let ranks = Sim::new(cluster).run(|rank| run(rank.backend(), &args).unwrap());
        (ranks.into_iter().flatten()).for_each(|line| println!("simulated: {line}"));
    } else if let Some(line) = run(&gdrkit_hw::Hardware::new(), &args)? {
        println!("{line}");
    }
    Ok(())
}

#[test]
fn every_page_arrives_under_any_seed() {
    let sim = Sim::new(Cluster::preset("h100-ndr").nodes(2).gpus_per_node(1));
    for host in [false, true] {
        let args = Args { sim: true, host };
        sim.explore(0..4, |rank| drop(run(rank.backend(), &args).unwrap()));
    }
}
