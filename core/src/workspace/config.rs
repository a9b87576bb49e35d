//! What a workspace is told at its creation.

use std::path::PathBuf;

use super::WorkspaceError;
use super::heap::MAX_BYTES;
use crate::memory::MemoryKind;

/// A workspace's policies.
///
/// [`Config::on`] grows page by page, and needs no tuning. [`Config::nd4j`] has the defaults of
/// ND4J's workspaces, which learn one size and spill what does not fit.
///
/// ```
/// use gdrkit::memory::MemoryKind;
/// use gdrkit::workspace::{Allocation, Config, Spill};
///
/// let one_gibibyte_or_an_error = Config {
///     initial_bytes: 1 << 30,
///     allocation: Allocation::Strict,
///     spill: Spill::Fail,
///     ..Config::nd4j(MemoryKind::Gpu(0))
/// };
/// assert!(one_gibibyte_or_an_error.validate().is_ok());
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The memory that requests get, unless they ask for the host's.
    pub memory: MemoryKind,
    /// What addresses and sizes are multiples of: a power of two up to 4096.
    pub alignment_bytes: u64,
    /// Whether a size gets headroom.
    pub allocation: Allocation,
    /// The headroom as a share of the size; in a ring, the number of extra slots.
    pub factor: f64,
    /// What happens to a request that does not fit.
    pub spill: Spill,
    /// What is learned from the requests, and when.
    pub learning: Learning,
    /// Whether each cycle starts from the bottom, or goes on round a ring.
    pub reset: Reset,
    /// Whether a GPU workspace serves host memory.
    pub mirroring: Mirroring,
    /// Whether the arena is memory or a file.
    pub location: Location,
    /// The size at creation, before headroom. With 0, nothing is taken yet.
    pub initial_bytes: u64,
    /// The least that learning or trimming leaves.
    pub min_bytes: u64,
    /// The most that the arena may have, or 0 for no limit. Spills do not count.
    pub max_bytes: u64,
    /// When the workspace may block until streams are done with freed memory.
    pub wait: Wait,
    /// Whether a growing GPU workspace gives up free pages elsewhere before it takes more.
    pub remap: bool,
    /// How much of a growing GPU workspace one registration covers. It is rounded up to whole pages.
    pub window_bytes: u64,
    /// Whether each allocation is logged, through `tracing` at the debug level.
    pub log_allocations: bool,
    /// Whether the backend is told where each block starts and ends, so that the simulator can find a
    /// raw pointer that leaves its block or outlives it. That is slow there, and free on hardware.
    pub announce_blocks: bool,
}

/// Whether a size gets headroom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// None.
    Strict,
    /// [`Config::factor`] times the size.
    Overallocate,
}

/// What happens to a request that does not fit the arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spill {
    /// The arena grows at once, and nothing moves: by pages on a GPU, else by further chunks.
    Grow,
    /// It gets an allocation of its own. A sized arena never changes.
    External,
    /// As [`External`](Self::External), and a larger arena replaces this one after the cycle.
    Reallocate,
    /// It is refused with [`WorkspaceError::Full`].
    Fail,
}

/// What a workspace learns from its requests. One that grows has no size to learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Learning {
    /// Nothing.
    None,
    /// Its size, at the first close after a request.
    FirstLoop,
    /// Its size, at the first close from this cycle on; with 0, only on
    /// [`initialize`](super::Workspace::initialize).
    OverTime {
        /// How many cycles to watch.
        cycles: u64,
    },
    /// As [`FirstLoop`](Self::FirstLoop). A growing GPU workspace also plans the offsets of a step
    /// that repeats, and gives back the pages that the plan leaves out.
    Plan,
}

/// Where a cycle starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    /// At the bottom; a buffer ends with its scope. ND4J calls this block-left.
    Scope,
    /// Where the last one ended; a buffer outlives its scope. ND4J calls this end-of-buffer.
    Ring,
}

/// Whether a GPU workspace serves page-locked host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mirroring {
    /// It does not.
    Off,
    /// From a second arena with the same policies and capacity.
    Full,
    /// And nothing else.
    HostOnly,
}

/// What the arena is made of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// [`Config::memory`].
    Memory,
    /// A mapped file, which is extended to [`Config::initial_bytes`] and never erased. With no path
    /// it is a temporary one.
    File(Option<PathBuf>),
}

/// When a workspace may block until streams are done with freed memory.
///
/// Waiting deadlocks if such a stream is itself waiting for something that the caller does later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// Never.
    Never,
    /// Before it refuses a request.
    BeforeFailing,
    /// Also before it remaps pages or starts a plan, which keeps it tight when the CPU runs ahead.
    BeforeGrowing,
}

impl Config {
    /// A workspace that grows on demand and plans repeating steps.
    pub fn on(memory: MemoryKind) -> Self {
        Self { spill: Spill::Grow, learning: Learning::Plan, ..Self::nd4j(memory) }
    }

    /// A workspace that spills its first cycle, then takes 1.3 times what that needed, for good.
    pub fn nd4j(memory: MemoryKind) -> Self {
        Self {
            memory,
            alignment_bytes: 256,
            allocation: Allocation::Overallocate,
            factor: 0.3,
            spill: Spill::External,
            learning: Learning::FirstLoop,
            reset: Reset::Scope,
            mirroring: Mirroring::Off,
            location: Location::Memory,
            initial_bytes: 0,
            min_bytes: 0,
            max_bytes: 0,
            wait: Wait::BeforeFailing,
            remap: true,
            window_bytes: 32 << 20,
            log_allocations: false,
            announce_blocks: true,
        }
    }

    /// Refuses fields that are out of range or contradict each other.
    pub fn validate(&self) -> Result<(), WorkspaceError> {
        let (ring, file) = (self.reset == Reset::Ring, self.location != Location::Memory);
        let sizes = [self.initial_bytes, self.min_bytes, self.max_bytes, self.window_bytes];
        let faults = [
            (
                !self.alignment_bytes.is_power_of_two() || self.alignment_bytes > 4096,
                "alignment_bytes must be a power of two up to 4096",
            ),
            (!(0.0..=1e6).contains(&self.factor), "factor must be between 0 and a million"),
            (sizes.iter().any(|&bytes| bytes >= MAX_BYTES), "sizes must be under 256 TiB"),
            (self.window_bytes == 0, "window_bytes must not be 0"),
            (
                ring && self.allocation == Allocation::Overallocate && self.factor < 1.0,
                "in a ring, factor counts the extra slots: make it at least 1, or use Allocation::Strict",
            ),
            (
                ring && self.spill == Spill::Grow,
                "a ring has a fixed size: choose a spill policy other than Grow",
            ),
            (
                self.spill == Spill::Reallocate && self.learning == Learning::None,
                "Spill::Reallocate needs learning to find the new size",
            ),
            (
                file && self.learning != Learning::None,
                "a mapped file has its own size: use Learning::None",
            ),
            (
                file && self.spill == Spill::Grow,
                "a mapped file cannot grow: use Spill::External or Spill::Fail",
            ),
            (
                file && self.memory != MemoryKind::Host,
                "a mapped file is host memory: use MemoryKind::Host",
            ),
            (
                self.location == Location::File(None) && self.initial_bytes == 0,
                "a temporary file needs initial_bytes",
            ),
            (
                self.mirroring != Mirroring::Off && !matches!(self.memory, MemoryKind::Gpu(_)),
                "only a GPU workspace has a host mirror",
            ),
        ];
        match faults.into_iter().find(|(applies, _)| *applies) {
            Some((_, reason)) => Err(WorkspaceError::Config(reason)),
            None => Ok(()),
        }
    }
}

impl Default for Config {
    /// [`Config::on`] the first GPU.
    fn default() -> Self {
        Self::on(MemoryKind::Gpu(0))
    }
}
