//! Everything that flows can compete for: its rate, and its name.

use gdrkit::topology::{Device, Topology, VertexId, VertexKind};

use crate::cluster::{self, Cluster, FabricKind, NicModel, Routing};

/// PCIe 3 to 5 send 130 bits for 128, and later generations lose about as much.
const PCIE_ENCODING: f64 = 128.0 / 130.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    Out,
    In,
}

/// One direction of one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Link {
    /// For an uplink, the group of nodes that share the leaf switch.
    pub node: usize,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Part {
    /// Between a switch or slot and its parent.
    Pcie(VertexId, Direction),
    /// Between a NUMA node and the others.
    Numa(VertexId, Direction),
    /// The cap on NICs' reads of the GPU in this slot.
    GdrRead(VertexId),
    /// The cap on GPUDirect RDMA through a root complex, for the NIC in this slot.
    GdrRoot(VertexId, Direction),
    /// The cap on GPUDirect RDMA that leaves this NUMA node.
    GdrNuma(VertexId),
    NvSwitch(usize, Direction),
    NvLink {
        from: usize,
        to: usize,
    },
    GpuMemory(usize),
    /// The thread that copies host memory for this GPU's rank.
    Memcpy(usize),
    Port(usize, Direction),
    Loopback(usize),
    /// Between a leaf switch and one spine, or all spines if the routing is adaptive.
    Uplink {
        rail: usize,
        spine: usize,
        direction: Direction,
    },
    Tcp(Direction),
    TcpLoopback,
}

/// The share of a port's data rate that full packets leave for payload.
pub(super) fn packet_efficiency(nic: &NicModel) -> f64 {
    f64::from(nic.mtu) / f64::from(nic.mtu + nic.packet_overhead_bytes)
}

/// How many ports of nodes a leaf switch has.
pub(super) fn leaf_ports(cluster: &Cluster) -> usize {
    let nodes = cluster.network().nodes_per_leaf as usize;
    match cluster.network().kind {
        FabricKind::FatTree => nodes * cluster.topology().nics().len(),
        FabricKind::Switch | FabricKind::Rail => nodes,
    }
}

/// How many separate links lead from a leaf switch to the spines.
pub(super) fn uplinks(cluster: &Cluster) -> usize {
    let network = cluster.network();
    match network.routing {
        Routing::Adaptive => 1,
        Routing::Static | Routing::Ecmp => {
            (leaf_ports(cluster) as f64 / network.oversubscription).ceil() as usize
        }
    }
}

impl Link {
    /// The payload rate, with the cluster's slow parts taken into account.
    pub(super) fn bytes_per_s(self, cluster: &Cluster) -> f64 {
        let healthy = self.part.healthy_bytes_per_s(cluster);
        if matches!(self.part, Part::Uplink { .. }) {
            return healthy;
        }
        healthy * cluster.share_left(self.node, |of| self.part.belongs_to(of, cluster.topology()))
    }

    pub(super) fn name(self, cluster: &Cluster) -> String {
        let topology = cluster.topology();
        let vertex = |at| vertex_name(topology, at);
        let nic = |nic: usize| &topology.nics()[nic].name;
        let way = |direction| match direction {
            Direction::Out => "from",
            Direction::In => "to",
        };
        let what = match self.part {
            Part::Pcie(at, direction) => format!("PCIe {} {}", way(direction), vertex(at)),
            Part::Numa(at, direction) => format!("CPU link {} {}", way(direction), vertex(at)),
            Part::GdrRoot(at, direction) => {
                format!("GDR through the root complex {} {}", way(direction), vertex(at))
            }
            Part::GdrRead(at) => format!("GDR reads over PCIe from {}", vertex(at)),
            Part::GdrNuma(at) => format!("GDR across sockets from {}", vertex(at)),
            Part::NvSwitch(gpu, direction) => format!("NVLink {} GPU{gpu}", way(direction)),
            Part::NvLink { from, to } => format!("NVLink from GPU{from} to GPU{to}"),
            Part::GpuMemory(gpu) => format!("memory of GPU{gpu}"),
            Part::Memcpy(_) => "host memory".to_owned(),
            Part::Port(at, direction) => format!("network link {} {}", way(direction), nic(at)),
            Part::Loopback(at) => format!("loopback in {}", nic(at)),
            Part::Tcp(direction) => return format!("TCP {} node {}", way(direction), self.node),
            Part::TcpLoopback => "TCP loopback".to_owned(),
            Part::Uplink { rail, spine, direction } => {
                let spine = match cluster.network().routing {
                    Routing::Adaptive => "spine links".to_owned(),
                    Routing::Static | Routing::Ecmp => format!("link of spine {spine}"),
                };
                let rail = match cluster.network().kind {
                    FabricKind::Rail => format!(" of rail {rail}"),
                    FabricKind::Switch | FabricKind::FatTree => String::new(),
                };
                return format!("{spine} {} leaf {}{rail}", way(direction), self.node);
            }
        };
        format!("{what} on node {}", self.node)
    }
}

impl Part {
    fn healthy_bytes_per_s(self, cluster: &Cluster) -> f64 {
        let (topology, pcie) = (cluster.topology(), cluster.pcie());
        let nvlink = cluster.nvlink().link_bytes_per_s * cluster.nvlink().efficiency;
        let port = |nic| cluster.nic_gbit_per_s(nic) * 1e9 / 8.0 * packet_efficiency(cluster.nic());
        match self {
            Self::Pcie(at, _) => pcie_bytes_per_s(cluster, at) * pcie.efficiency,
            Self::GdrRead(at) => pcie_bytes_per_s(cluster, at) * pcie.gdr_read_efficiency,
            Self::Numa(..) => pcie.numa_bytes_per_s,
            Self::GdrRoot(..) => pcie.gdr_root_bytes_per_s,
            Self::GdrNuma(_) => pcie.gdr_numa_bytes_per_s,
            Self::NvSwitch(gpu, _) => nvlink * f64::from(topology.gpus()[gpu].nvswitch_links),
            Self::NvLink { from, to } => nvlink * f64::from(topology.direct_nvlinks(from, to)),
            // A copy reads each byte and writes it.
            Self::GpuMemory(_) => cluster.gpu().memory_bytes_per_s / 2.0,
            Self::Memcpy(_) => cluster.host().memory_bytes_per_s,
            Self::Port(nic, _) | Self::Loopback(nic) => port(nic),
            Self::Uplink { .. } => {
                let fastest = (0..topology.nics().len()).map(port).fold(0.0, f64::max);
                let all = fastest * leaf_ports(cluster) as f64 / cluster.network().oversubscription;
                all / uplinks(cluster) as f64
            }
            Self::Tcp(_) => cluster.host().socket_bytes_per_s,
            Self::TcpLoopback => cluster.host().loopback_bytes_per_s,
        }
    }

    fn belongs_to(self, part: cluster::Part, topology: &Topology) -> bool {
        use cluster::Part::{GpuPcie, Nic, NicPcie, NvLink};
        match (self, part) {
            (Self::Port(nic, _) | Self::Loopback(nic), Nic(of)) => nic == of,
            (Self::Pcie(at, _), NicPcie(nic)) => at == topology.slot(Device::Nic(nic)),
            (Self::Pcie(at, _) | Self::GdrRead(at), GpuPcie(gpu)) => {
                at == topology.slot(Device::Gpu(gpu))
            }
            (Self::NvSwitch(gpu, _), NvLink(of)) => gpu == of,
            (Self::NvLink { from, to }, NvLink(of)) => from == of || to == of,
            _ => false,
        }
    }
}

/// The data rate of the link above a switch or slot.
fn pcie_bytes_per_s(cluster: &Cluster, vertex: VertexId) -> f64 {
    let topology = cluster.topology();
    let (gt_per_s, width) = cluster.pcie().resolve(topology.vertices()[vertex].link);
    let lanes = gt_per_s * 1e9 / 8.0 * f64::from(width);
    c2c_bytes_per_s(topology, vertex).unwrap_or(lanes * PCIE_ENCODING)
}

/// The rate of the chip-to-chip link that the GPU in `slot` has in place of PCIe.
fn c2c_bytes_per_s(topology: &Topology, slot: VertexId) -> Option<f64> {
    let mut gpus = topology.gpus().iter().enumerate();
    gpus.find_map(|(index, gpu)| {
        gpu.c2c_bytes_per_s.filter(|_| topology.slot(Device::Gpu(index)) == slot)
    })
}

fn vertex_name(topology: &Topology, vertex: VertexId) -> String {
    let is_below =
        |&device: &Device| topology.ancestry(topology.slot(device)).any(|at| at == vertex);
    let device = match topology.devices().find(is_below) {
        Some(Device::Nic(nic)) => topology.nics()[nic].name.clone(),
        Some(gpu) => gpu.to_string(),
        None => "no device".to_owned(),
    };
    match topology.vertices()[vertex].kind {
        VertexKind::NumaNode(Some(id)) => format!("NUMA node {id}"),
        VertexKind::NumaNode(None) | VertexKind::HostBridge => format!("the CPU of {device}"),
        VertexKind::Switch => format!("the switch of {device}"),
        VertexKind::Slot => device,
    }
}
