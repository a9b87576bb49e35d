//! What a benchmark sees of the harness.

use anyhow::Result;
use gdrkit::Backend;
use gdrkit::backend::gpu::MemoryKind;
use gdrkit::job::Job;
use gdrkit::nic::Nic;
use gdrkit::topology::PathType;
use gdrkit::viability::{Settings, Viability};

use super::rank::{Shared, agree};
use super::{Event, Rank, Seat};
use crate::bench::copy::BareCopier;
use crate::bench::{Memory, Options, What};
use crate::run_file::{Measurement, Point};

/// One rank's view of one benchmark. Every rank makes the same calls; rank 0's results are kept.
pub struct Context<'a, B: Backend> {
    /// Which benchmark this is.
    pub what: What,
    /// This rank's process.
    pub backend: B,
    /// Exactly the ranks that take part.
    pub job: Job<B::Host>,
    /// What the flags ask for.
    pub options: &'a Options,
    /// Whether time is virtual. It decides how much work is enough, and nothing else.
    pub simulated: bool,
    rank: &'a Rank<'a, B>,
    seat: &'a Seat,
    /// The latest result, without its points.
    result: Option<Measurement>,
}

impl<'a, B: Backend> Context<'a, B> {
    pub(super) fn new(
        rank: &'a Rank<'a, B>,
        seat: &'a Seat,
        what: What,
        job: Job<B::Host>,
    ) -> Self {
        Self {
            what,
            backend: rank.backend.clone(),
            job,
            options: &rank.session.options,
            simulated: rank.is_simulated(),
            rank,
            seat,
            result: None,
        }
    }

    /// The sizes to measure at, in rising order. There is at least one, and none is 0.
    pub fn sizes(&self) -> Vec<u64> {
        self.options.sizes.of(self.what)
    }

    /// Where the buffers go: this rank's GPU, or pageable host memory.
    pub fn memory(&self) -> MemoryKind {
        self.seat.memory_kind()
    }

    /// This rank's GPU, if the machine has one.
    pub fn gpu(&self) -> Option<usize> {
        self.seat.gpu
    }

    /// What this rank's machine can do.
    pub fn viability(&self) -> &'a Viability {
        &self.seat.viability
    }

    /// The settings that `--nic`, `--gid-index` and `--mtu` make for this rank.
    pub fn viability_settings(&self) -> &'a Settings {
        &self.seat.settings
    }

    /// Opens this rank's NIC. With GPU memory, it fails unless GPUDirect RDMA is viable.
    pub fn open_nic(&self) -> Result<Nic<B>> {
        if let MemoryKind::Gpu(gpu) = self.memory() {
            self.viability().gdr(gpu)?;
        }
        self.seat.open_nic(&self.backend)
    }

    pub(in crate::bench) fn bare_copier(&self) -> Option<BareCopier> {
        self.rank.bare_copier
    }

    /// Makes the first error of any rank the error of all, so that later benchmarks can still run.
    pub fn agree<T>(&self, result: Result<T, impl Into<anyhow::Error>>) -> Result<T> {
        agree(&self.job, result.map_err(Into::into))
    }

    /// The sum over all ranks.
    pub fn sum(&self, count: u64) -> Result<u64> {
        Ok(self.job.all_reduce(count, u64::saturating_add)?)
    }

    /// Starts a result, whose name, ranks, nodes and memory are filled in.
    pub fn begin(&mut self, describe: impl FnOnce(&mut Measurement)) {
        let mut result = Measurement {
            nodes: Some(self.job.nodes() as u32),
            memory: Some(self.seat.memory.to_string()),
            ..Measurement::new(self.what.to_string(), self.job.ranks() as u32)
        };
        describe(&mut result);
        self.report(|| Event::Begin(Box::new(result.clone())));
        result.points.clear();
        self.result = Some(result);
        self.bottleneck();
    }

    /// Changes the latest result, which is shown here without its points.
    pub fn edit(&mut self, edit: impl FnOnce(&mut Measurement)) {
        if self.result.is_none() {
            self.begin(|_| {});
        }
        let mut result = self.result.take().unwrap_or_default();
        edit(&mut result);
        self.report(|| Event::Edit(Box::new(result.clone())));
        result.points.clear();
        self.result = Some(result);
    }

    /// Adds a point to the latest result.
    pub fn point(&mut self, mut point: Point) {
        if self.job.rank() == 0 {
            point.bottleneck = point.bottleneck.or(self.bottleneck());
            self.rank.report(Event::Point(Box::new(point)));
        }
    }

    /// Does timed work, and on the simulator also says what limited it.
    pub fn watching<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Option<String>)> {
        self.bottleneck();
        Ok((work()?, self.bottleneck()))
    }

    /// The simulator keeps one account for all ranks, which each call starts afresh.
    fn bottleneck(&self) -> Option<String> {
        (self.job.rank() == 0).then(self.rank.bottleneck).flatten()
    }

    /// Holds the latest result against the line rate of this rank's NIC, and notes if the NIC is far
    /// from the GPU.
    pub fn limit_to_line_rate(&mut self) {
        let viability = self.viability();
        let nic = viability.nic_for(self.gpu()).ok();
        let Some(port) = nic.and_then(|nic| viability.port(nic).ok()) else {
            return;
        };
        let gbit_per_s = f64::from(port.info.rate_mbps) / 1e3;
        let gpu = self.gpu().filter(|_| self.seat.memory == Memory::Gpu);
        let far = gpu.and_then(|gpu| {
            let route = viability.gdr(gpu).ok().filter(|route| route.path > PathType::Pxb)?;
            Some(format!(
                "GPU {gpu} is far from its NIC {}: the path ({}) goes through the CPU, which can cap the rate",
                route.name, route.path
            ))
        });
        let both_ways = self.options.bidirectional && self.what.is_stream();
        let (ways, each_way) = if both_ways { (2.0, ", each way") } else { (1.0, "") };
        self.edit(|result| {
            if gbit_per_s > 0.0 {
                result.limit_gb_per_s = Some(ways * gbit_per_s / 8.0);
                result.limit_name = Some(format!("{gbit_per_s} Gb/s line rate{each_way}"));
            }
            result.notes.extend(far);
        });
    }

    /// An error that every rank returns at this same place, so that later benchmarks can still run.
    pub fn shared_error(&self, error: impl std::fmt::Display) -> anyhow::Error {
        Shared(error.to_string()).into()
    }

    fn report(&self, event: impl FnOnce() -> Event) {
        if self.job.rank() == 0 {
            self.rank.report(event());
        }
    }
}
