//! Plain data of the GPU trait.

use serde::{Deserialize, Serialize};

use crate::backend::Span;

/// What a GPU is and can do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuInfo {
    /// The product name.
    pub name: String,
    /// The PCI address, as sysfs spells it: `0000:0f:00.0`.
    pub bus_id: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Major and minor compute capability.
    pub compute_capability: (u32, u32),
    /// The grain of virtual memory, or 0 where that is not supported.
    pub granularity_bytes: u64,
    /// Whether a NIC may reach its memory (G1).
    pub rdma_supported: bool,
    /// Whether it exports dma-buf descriptors (G2).
    pub dmabuf_supported: bool,
    /// Who sees a NIC's writes without a flush (G11).
    pub writes_ordering: WritesOrdering,
    /// Whether data and completions reach it by separate paths, so that only an RDMA read flushes (G13).
    pub split_path: bool,
    /// Whether [`flush_remote_writes`](super::Gpu::flush_remote_writes) works.
    pub can_flush: bool,
    /// Whether [`wait_value`](super::Gpu::wait_value) can flush.
    pub can_flush_in_wait: bool,
}

/// Whose running work sees a NIC's writes to a GPU's memory without a flush (G11).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum WritesOrdering {
    /// Nobody's.
    #[default]
    None,
    /// That GPU's own.
    Owner,
    /// Every GPU's.
    AllGpus,
}

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MemoryKind {
    /// Pageable host memory, which kernels cannot reach.
    Host,
    /// Page-locked host memory, which the CPU and every GPU reach.
    Pinned,
    /// The memory of the GPU with this index, which the CPU cannot reach.
    Gpu(usize),
}

/// What lies at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PointerInfo {
    /// Where it lives.
    pub kind: MemoryKind,
    /// The whole allocation, or for virtual memory the one mapping. Empty for pageable memory.
    pub range: Span,
    /// Its buffer id (G5), or 0 for pageable memory.
    pub buffer_id: u64,
    /// Whether it is GPU memory that a NIC can register (G15).
    pub rdma_capable: bool,
}

/// A GPU's memory, counted over all processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryUse {
    /// What can still be allocated.
    pub free_bytes: u64,
    /// All of it.
    pub total_bytes: u64,
}

/// How a stream relates to the legacy default stream (S2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    /// Each waits for the other's earlier work.
    Blocking,
    /// Neither waits for the other.
    NonBlocking,
}

/// What an event is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Ordering alone, which is cheaper.
    Ordering,
    /// [`elapsed`](super::Gpu::elapsed) too.
    Timing,
}

/// An open dma-buf file descriptor, until [`close_dmabuf`](super::Gpu::close_dmabuf).
#[derive(Debug, PartialEq, Eq)]
pub struct DmaBuf {
    /// The descriptor's number.
    pub fd: i32,
}
