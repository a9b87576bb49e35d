//! The flags of `gdrkit bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use gdrkit::channel::MAX_NICS;
use gdrkit::job::{self, Rendezvous};
use gdrkit::nic::NicSettings;
use gdrkit_sim::{Cluster, Defect};

use crate::bench::{self, Memory, Options, Place, Session, Simulation, Sizes, What};
use crate::commands::{defect, least_share};
use crate::output::Outputs;
use crate::size;
use crate::trace::Trace;

/// Measure bandwidth, latency, the allocator or collectives, on this hardware or a simulated cluster
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The benchmarks; none means a short suite
    what: Vec<What>,
    #[command(flatten)]
    pub(super) outputs: Outputs,
    /// Predict each point on this simulated cluster, and fail those below --min-share of it
    #[arg(long, value_name = "CLUSTER")]
    pub(super) expect: Option<PathBuf>,
    /// The least share of the predicted speed, in percent
    #[arg(long, value_name = "PCT", requires = "expect", value_parser = least_share, default_value_t = bench::DEFAULT_MIN_SHARE_PCT)]
    pub(super) min_share: f64,
    #[command(flatten)]
    work: WorkArgs,
    #[command(flatten)]
    sim: SimArgs,
    #[command(flatten)]
    devices: DeviceArgs,
    #[command(flatten)]
    peers: PeerArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What is measured")]
struct WorkArgs {
    /// The first size; K, M and G are powers of 1024
    #[arg(short = 'b', long, value_name = "MIN", value_parser = size::parse)]
    min_bytes: Option<u64>,
    /// The last size
    #[arg(short = 'e', long, value_name = "MAX", value_parser = size::parse)]
    max_bytes: Option<u64>,
    /// From each size to the next [default: 2, and 4 in the suite]
    #[arg(short, long, value_parser = value_parser!(u64).range(2..))]
    factor: Option<u64>,
    /// Timed operations at each size [default: as many as fill about 0.1 s]
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..=MAX_ITERATIONS))]
    iters: Option<u64>,
    /// Untimed operations before them
    #[arg(short, long, value_parser = value_parser!(u64).range(..=MAX_ITERATIONS))]
    warmup: Option<u64>,
    /// A collective's element type, as nccl-tests names it
    #[arg(short, long, value_name = "TYPE")]
    datatype: Option<String>,
    /// A collective's reduction, as nccl-tests names it
    #[arg(short, long)]
    op: Option<String>,
    /// The root of a broadcast or reduce
    #[arg(short, long)]
    root: Option<usize>,
    /// Synchronise the stream after each collective, not only after the last
    #[arg(short = 'z', long)]
    blocking: bool,
    /// A collective's algorithm: auto, ring, logarithmic or hierarchical
    #[arg(long, value_name = "NAME")]
    algorithm: Option<String>,
    /// Where the buffers are [default: gpu]
    #[arg(long, ignore_case = true)]
    memory: Option<Memory>,
    /// The channel's lane; without this, a benchmark that was to use GPUDirect RDMA and cannot fails
    #[arg(long, value_name = "NAME")]
    lane: Option<String>,
    /// The most NICs that one channel uses [default: the GPU's own; one for host memory]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_NICS as i64))]
    rails: Option<u8>,
    /// Make channel-bw write shuffled pages of each size, one-sided, as a KV-cache transfer does
    #[arg(long)]
    pages: bool,
    /// Follow channel-lat with the latency of TensorPipe's protocol
    #[arg(long)]
    baseline: bool,
    /// The allocation trace for `workspace` to replay
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Queue pairs for each connection
    #[arg(long, value_name = "Q", value_parser = value_parser!(u32).range(1..=1024))]
    qps: Option<u32>,
    /// Requests in flight on each queue pair of write-, send- and read-bw, or on the channel
    /// [default: 128]
    #[arg(long, value_parser = value_parser!(u32).range(1..=8192))]
    depth: Option<u32>,
    /// The longest message that is posted inline, from host memory [default: 0, and 220 for latency]
    #[arg(long, value_name = "BYTES")]
    inline: Option<u32>,
    /// Send both ways at once, and add the two rates
    #[arg(long)]
    bidirectional: bool,
}

const MAX_ITERATIONS: u64 = 1_000_000_000;
/// More than any GPU holds.
const MAX_BYTES: u64 = 1 << 40;
/// Each has a stack of its own, and Linux allows a process about 65,000 mappings.
const MAX_SIMULATED_RANKS: usize = 16_384;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The simulator")]
struct SimArgs {
    /// Simulate a preset (h100-ndr, a100-hdr, v100-edr, pcie-roce), NCCL topology XML, saved
    /// `nvidia-smi topo -m` output or a TOML description
    #[arg(long, value_name = "CLUSTER", conflicts_with_all = ["rendezvous", "rank", "ranks"])]
    sim: Option<PathBuf>,
    /// How many nodes to simulate [default: 2]
    #[arg(long, value_name = "N")]
    nodes: Option<usize>,
    /// Ranks on each node; on hardware with no peers given, threads [default: all GPUs; 2 threads]
    #[arg(long, value_name = "G")]
    gpus_per_node: Option<usize>,
    /// What decides every choice that hardware leaves open [default: GDRKIT_SEED, or 1]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Turn the checker off; payloads are verified all the same
    #[arg(long)]
    no_check: bool,
    #[arg(long, requires = "sim", value_delimiter = ',', value_parser = defect::parse, help = defect::HELP)]
    defect: Vec<Defect>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Devices")]
struct DeviceArgs {
    /// The NIC of each rank of a node, such as mlx5_0,mlx5_1:2 [default: the GPU's nearest]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    nic: Vec<String>,
    /// The GPU of each rank of a node, such as 0,4 [default: its rank within the node]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    gpu: Vec<usize>,
    /// The GID table's entry [default: a routable RoCE v2 one]
    #[arg(long, value_name = "I")]
    gid_index: Option<u8>,
    /// A limit on the path MTU
    #[arg(long, value_name = "BYTES", value_parser = ["256", "512", "1024", "2048", "4096"])]
    mtu: Option<String>,
}

/// How the processes of a job find each other where no launcher says.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Several processes (torchrun, mpirun and srun are recognised)")]
pub struct PeerArgs {
    /// Where rank 0 listens, or a file that all ranks can see
    #[arg(long, value_name = "HOST:PORT|FILE")]
    rendezvous: Option<Rendezvous>,
    /// This process's rank
    #[arg(long, value_name = "R", requires = "ranks")]
    rank: Option<usize>,
    /// How many processes there are
    #[arg(long, value_name = "N", requires = "rank")]
    ranks: Option<usize>,
    /// The network interface for the ranks' sockets
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// Seconds that any one wait for a peer may take [default: GDRKIT_TIMEOUT, or 120]
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
}

impl PeerArgs {
    /// The settings for joining the job.
    pub fn settings(&self) -> job::Settings {
        job::Settings {
            rank: self.rank,
            ranks: self.ranks,
            rendezvous: self.rendezvous.clone(),
            interface: self.iface.clone(),
            timeout: self.timeout,
            ..job::Settings::default()
        }
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!((0.001..=1e6).contains(&seconds), "expected 0.001 to 1000000 seconds");
    Ok(Duration::from_secs_f64(seconds))
}

/// A flag's value, or else that of an environment variable.
fn or_variable<T>(flag: Option<T>, name: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    let text = std::env::var(name).ok().filter(|text| flag.is_none() && !text.trim().is_empty());
    let read = |text: String| parse(text.trim()).with_context(|| format!("{name} is `{text}`"));
    Ok(flag.or(text.map(read).transpose()?))
}

impl Args {
    /// What to run, and where.
    pub(super) fn session(&self) -> Result<Session> {
        Ok(Session {
            benchmarks: self.what.clone(),
            options: self.options()?,
            place: self.place()?,
        })
    }

    /// The files that the run reads.
    pub(super) fn inputs(&self) -> Vec<&PathBuf> {
        [&self.sim.sim, &self.expect, &self.work.trace].into_iter().flatten().collect()
    }

    fn options(&self) -> Result<Options> {
        let (work, devices) = (&self.work, &self.devices);
        let (min, max) = (work.min_bytes, work.max_bytes);
        for bytes in min.into_iter().chain(max) {
            ensure!(
                (1..=MAX_BYTES).contains(&bytes),
                "-b and -e take sizes from 1 byte to 1 TiB, not {bytes}"
            );
        }
        if let (Some(min), Some(max)) = (min, max) {
            ensure!(min <= max, "-b {min} is above -e {max}");
        }
        let factor = work.factor.unwrap_or(if self.what.is_empty() { 4 } else { 2 });
        let mut nic_settings =
            NicSettings { gid_index: devices.gid_index, ..NicSettings::default() };
        if let Some(mtu) = &devices.mtu {
            nic_settings.max_mtu_bytes = mtu.parse()?;
        }
        Ok(Options {
            sizes: Sizes::Sweep { min, max, factor },
            iterations: work.iters,
            warmup: work.warmup,
            data_type: work.datatype.clone(),
            op: work.op.clone(),
            root: work.root,
            blocking: work.blocking,
            algorithm: work.algorithm.clone(),
            memory: work.memory,
            lane: work.lane.clone(),
            rails: work.rails.map(usize::from),
            pages: work.pages,
            baseline: work.baseline,
            trace: work.trace.as_deref().map(Trace::load).transpose()?.map(Into::into),
            qps: work.qps,
            depth: work.depth,
            inline_bytes: work.inline,
            bidirectional: work.bidirectional,
            interface: self.peers.iface.clone(),
            nics: devices.nic.clone(),
            gpus: devices.gpu.clone(),
            nic_settings,
            timeout: or_variable(self.peers.timeout, "GDRKIT_TIMEOUT", seconds)?
                .unwrap_or(Options::default().timeout),
        })
    }

    fn place(&self) -> Result<Place> {
        let args = &self.sim;
        let Some(name) = &args.sim else {
            let threads = args.gpus_per_node.unwrap_or(2);
            ensure!((1..=256).contains(&threads), "--gpus-per-node takes 1 to 256");
            let job = self.peers.settings();
            return Ok(Place::Hardware { job, threads });
        };
        let cluster = Cluster::load(name)?.with_layout(args.nodes, args.gpus_per_node)?;
        let ranks = cluster.rank_count();
        ensure!(
            ranks <= MAX_SIMULATED_RANKS,
            "at most {MAX_SIMULATED_RANKS} ranks can be simulated, not {ranks}"
        );
        Ok(Place::Simulator(Simulation {
            check: !args.no_check,
            defects: args.defect.clone(),
            seed: seed(args.seed)?,
            ..Simulation::new(cluster)
        }))
    }
}

/// The simulator obeys `GDRKIT_SEED` whatever it is told, so a flag must not contradict that.
pub fn seed(flag: Option<u64>) -> Result<u64> {
    let variable = or_variable(None, "GDRKIT_SEED", |text| Ok(text.parse()?))?;
    if let Some((flag, variable)) = flag.zip(variable) {
        ensure!(flag == variable, "--seed is {flag}, but GDRKIT_SEED is {variable}");
    }
    Ok(flag.or(variable).unwrap_or(1))
}
