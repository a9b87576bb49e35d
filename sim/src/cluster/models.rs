//! The physical figures of a cluster. Rates are for each direction.

use gdrkit::backend::verbs::LinkLayer;
use gdrkit::topology::PcieLink;
use strum::{Display, EnumString, VariantNames};

use crate::fabric::Picos;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Models {
    pub gpu: GpuModel,
    pub nic: NicModel,
    pub host: HostModel,
    pub pcie: PcieModel,
    pub nvlink: NvLinkModel,
    pub network: NetworkModel,
}

/// A GPU, and what its driver's calls cost.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GpuModel {
    /// The product name.
    pub name: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// How much of that memory NICs can have pinned at once (G4).
    pub bar1_bytes: u64,
    /// The major and minor compute capability.
    pub compute_capability: (u32, u32),
    /// Who sees a NIC's writes without a flush: 0 nobody, 100 the owning GPU, 200 all GPUs (G11).
    /// The presets say 0, so that code that passes is portable.
    pub writes_ordering: u32,
    /// Data and signals take different paths, and only an RDMA read flushes (G13).
    pub split_path: bool,
    /// Whether its memory can be exported as a dma-buf.
    pub dmabuf: bool,
    /// The rate of its memory, counting bytes read and bytes written.
    pub memory_bytes_per_s: f64,
    /// CPU time of an allocation.
    pub alloc: Picos,
    /// CPU time of a free.
    pub free: Picos,
    /// CPU time of mapping virtual memory.
    pub map: Picos,
    /// CPU time of unmapping it.
    pub unmap: Picos,
    /// CPU time of a pointer query.
    pub query_pointer: Picos,
    /// CPU time of a launch.
    pub launch: Picos,
    /// The stream's delay before a kernel runs.
    pub kernel_start: Picos,
    /// CPU time of submitting a copy.
    pub copy_call: Picos,
    /// The stream's delay before a copy to or from the host runs.
    pub copy_start: Picos,
    /// The stream's delay before a copy from GPU memory to GPU memory runs.
    pub d2d_start: Picos,
    /// CPU time of a synchronisation, beyond the wait.
    pub synchronize: Picos,
    /// CPU time of recording an event.
    pub event_record: Picos,
    /// CPU time of querying an event.
    pub event_query: Picos,
    /// The stream's delay for a host function.
    pub host_function: Picos,
    /// A stream memory operation.
    pub stream_memop: Picos,
    /// CPU time of flushing GPUDirect RDMA writes.
    pub flush: Picos,
}

/// A family of RDMA devices, where their behaviour differs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Family {
    /// ConnectX-4 and later.
    #[default]
    Mlx5,
    /// Soft-RoCE.
    Rxe,
}

/// A NIC, and what verbs calls cost.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NicModel {
    /// Whose behaviour it has.
    pub family: Family,
    /// What its cable carries.
    pub link_layer: LinkLayer,
    /// The data rate of a port whose topology gives none.
    pub gbit_per_s: f64,
    /// The most payload in one packet.
    pub mtu: u32,
    /// What each packet costs on the wire beyond its payload.
    pub packet_overhead_bytes: u32,
    /// The longest message.
    pub max_message_bytes: u64,
    /// The most inline data that a queue pair may ask for.
    pub max_inline_bytes: u32,
    /// CPU time of a call that posts.
    pub post: Picos,
    /// CPU time of each request in that call.
    pub post_request: Picos,
    /// CPU time of a poll.
    pub poll: Picos,
    /// From the post until the NIC has the request.
    pub doorbell: Picos,
    /// The extra PCIe read of a payload that is not inline.
    pub fetch: Picos,
    /// The least time between two messages of one queue pair.
    pub message_gap: Picos,
    /// Through the sending and the receiving adapter, without switches.
    pub adapter_latency: Picos,
    /// From the NIC until the CPU can see a completion.
    pub completion: Picos,
    /// CPU time of any registration.
    pub register_base: Picos,
    /// CPU time of each MiB registered.
    pub register_per_mib: Picos,
    /// CPU time of creating a queue pair.
    pub create_qp: Picos,
    /// CPU time of changing its state.
    pub modify_qp: Picos,
}

/// A node's CPU, memory and TCP stack.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct HostModel {
    /// CPU time of the cheapest backend call.
    pub call: Picos,
    /// How fast one thread copies memory.
    pub memory_bytes_per_s: f64,
    /// One way over TCP between two nodes.
    pub socket_latency: Picos,
    /// CPU time of a socket call.
    pub socket_call: Picos,
    /// TCP's rate into and out of a node.
    pub socket_bytes_per_s: f64,
    /// TCP's rate within a node.
    pub loopback_bytes_per_s: f64,
}

/// PCIe, and the links between NUMA nodes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PcieModel {
    /// The speed of each lane of a link whose topology gives none.
    pub gt_per_s: f64,
    /// The lanes of such a link.
    pub width: u32,
    /// The share of a link's data rate that is left for payload.
    pub efficiency: f64,
    /// The share of a GPU's link that a NIC reaches when it reads that GPU's memory.
    pub gdr_read_efficiency: f64,
    /// Whether GPUs on different NUMA nodes, with no NVLink between them, can have peer access.
    pub peer_across_numa: bool,
    /// The delay of each switch.
    pub switch_latency: Picos,
    /// The extra delay from one device to another through the CPU.
    pub root_latency: Picos,
    /// The extra delay from one NUMA node to another.
    pub numa_latency: Picos,
    /// All traffic that leaves or enters a NUMA node.
    pub numa_bytes_per_s: f64,
    /// The cap on one NIC's GPUDirect RDMA through a root complex.
    pub gdr_root_bytes_per_s: f64,
    /// The cap on all GPUDirect RDMA that leaves a NUMA node.
    pub gdr_numa_bytes_per_s: f64,
}

impl PcieModel {
    /// A link slower than PCIe 3 is a virtual bridge or an idle link, and no real limit.
    pub(crate) const SLOWEST_GT_PER_S: f64 = 8.0;

    /// The speed and width of a link, with the model's in place of what is unknown or not real.
    pub fn resolve(&self, link: PcieLink) -> (f64, u32) {
        match link.gt_per_s {
            Some(speed) if speed < Self::SLOWEST_GT_PER_S => (self.gt_per_s, self.width),
            speed => (speed.unwrap_or(self.gt_per_s), link.width.unwrap_or(self.width)),
        }
    }
}

/// One NVLink. The topology says how many each GPU has.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NvLinkModel {
    /// Its data rate.
    pub link_bytes_per_s: f64,
    /// The share of that which is left for payload.
    pub efficiency: f64,
    /// From one GPU to another.
    pub latency: Picos,
}

/// How the ports of all nodes are joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum FabricKind {
    /// One switch that never blocks.
    #[default]
    Switch,
    /// A leaf switch for each NIC index of a group of nodes, and spines above.
    Rail,
    /// A leaf switch for all NICs of a group of nodes, and spines above.
    FatTree,
}

/// How traffic that leaves a leaf switch picks its spine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Routing {
    /// Packets spread over all spines.
    #[default]
    Adaptive,
    /// The destination port decides, as in InfiniBand's forwarding tables. Flows can collide.
    Static,
    /// A hash of the connection decides, as in Ethernet. Flows can collide.
    Ecmp,
}

/// The switches between the nodes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NetworkModel {
    /// How the ports are joined.
    pub kind: FabricKind,
    /// How many nodes share their leaf switches.
    pub nodes_per_leaf: u32,
    /// A leaf's rate towards its nodes over its rate towards the spines: 2 for a 2:1 tree.
    pub oversubscription: f64,
    /// How a spine is picked.
    pub routing: Routing,
    /// The delay of each switch, with its cable.
    pub switch_latency: Picos,
}
