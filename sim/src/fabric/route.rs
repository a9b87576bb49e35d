//! Which links a transfer crosses, and how long its first byte takes.

use gdrkit::topology::{Device, VertexId, VertexKind};
use smallvec::SmallVec;

use super::link::Direction::{self, In, Out};
use super::link::{Link, Part, leaf_ports, uplinks};
use super::{Endpoint, Picos, Place};
use crate::cluster::{self, Cluster, FabricKind, Routing};

/// A route under construction. It ends up with at least one link.
#[derive(Default)]
pub(super) struct Way {
    pub links: SmallVec<[Link; 12]>,
    pub latency: Picos,
}

impl Way {
    pub(super) fn local(mut self, cluster: &Cluster, node: usize, from: Place, to: Place) -> Self {
        let topology = cluster.topology();
        let is_up = |gpu| !cluster.is_dead(node, cluster::Part::NvLink(gpu));
        match (from, to) {
            (Place::Host { near_gpu }, Place::Host { .. }) => {
                self.add(node, Part::Memcpy(near_gpu))
            }
            (Place::Gpu(from), Place::Gpu(to)) if from == to => self.add(node, Part::GpuMemory(to)),
            (Place::Gpu(from), Place::Gpu(to))
                if topology.nvlinks(from, to) > 0 && is_up(from) && is_up(to) =>
            {
                self.latency += cluster.nvlink().latency;
                if topology.direct_nvlinks(from, to) > 0 {
                    self.add(node, Part::NvLink { from, to });
                } else {
                    self.add(node, Part::NvSwitch(from, Out));
                    self.add(node, Part::NvSwitch(to, In));
                }
            }
            _ => self.add_pcie(cluster, node, vertex(cluster, from), vertex(cluster, to)),
        }
        self
    }

    pub(super) fn network(
        mut self,
        cluster: &Cluster,
        from: Endpoint,
        to: Endpoint,
        hash: u32,
    ) -> Self {
        // Ports come first, so that they are named as the bottleneck where rates are equal.
        if (from.node, from.nic) == (to.node, to.nic) {
            self.add(from.node, Part::Loopback(from.nic));
        } else {
            self.add(from.node, Part::Port(from.nic, Out));
            self.add(to.node, Part::Port(to.nic, In));
            self.add_switches(cluster, from, to, hash);
        }
        self.latency += cluster.nic().adapter_latency;
        self.add_dma(cluster, from, In);
        self.add_dma(cluster, to, Out);
        self
    }

    pub(super) fn socket(mut self, cluster: &Cluster, from: usize, to: usize) -> Self {
        if from == to {
            self.add(from, Part::TcpLoopback);
            self.latency = cluster.host().socket_call;
        } else {
            self.add(from, Part::Tcp(Out));
            self.add(to, Part::Tcp(In));
            self.latency = cluster.host().socket_latency;
        }
        self
    }

    fn add(&mut self, node: usize, part: Part) {
        self.links.push(Link { node, part });
    }

    /// Between a NIC and the memory that it reads (`In`) or writes (`Out`).
    fn add_dma(&mut self, cluster: &Cluster, end: Endpoint, direction: Direction) {
        let topology = cluster.topology();
        let (nic, memory) = (topology.slot(Device::Nic(end.nic)), vertex(cluster, end.place));
        let (from, to) = match direction {
            In => (memory, nic),
            Out => (nic, memory),
        };
        self.add_pcie(cluster, end.node, from, to);
        if matches!(end.place, Place::Gpu(_)) {
            if direction == In {
                self.add(end.node, Part::GdrRead(memory));
            }
            let meeting = topology.meeting_point(from, to);
            let kind = meeting.map(|at| topology.vertices()[at].kind);
            if !matches!(kind, Some(VertexKind::Switch | VertexKind::Slot)) {
                self.add(end.node, Part::GdrRoot(nic, direction));
                self.latency += cluster.pcie().root_latency;
            }
            if meeting.is_none() {
                self.add(end.node, Part::GdrNuma(topology.root(from)));
            }
        }
    }

    fn add_pcie(&mut self, cluster: &Cluster, node: usize, from: VertexId, to: VertexId) {
        let (topology, pcie) = (cluster.topology(), cluster.pcie());
        let meeting = topology.meeting_point(from, to);
        let kind = |at: VertexId| topology.vertices()[at].kind;
        for (end, direction) in [(from, Out), (to, In)] {
            for at in topology.ancestry(end).take_while(|&at| Some(at) != meeting) {
                match kind(at) {
                    VertexKind::NumaNode(_) => self.add(node, Part::Numa(at, direction)),
                    VertexKind::HostBridge => {}
                    VertexKind::Slot => self.add(node, Part::Pcie(at, direction)),
                    VertexKind::Switch => {
                        self.add(node, Part::Pcie(at, direction));
                        self.latency += pcie.switch_latency;
                    }
                }
            }
        }
        self.latency += match meeting.map(kind) {
            None => pcie.numa_latency,
            Some(VertexKind::Switch) => pcie.switch_latency,
            Some(_) => 0,
        };
    }

    fn add_switches(&mut self, cluster: &Cluster, from: Endpoint, to: Endpoint, hash: u32) {
        let network = cluster.network();
        let group = |end: Endpoint| end.node / network.nodes_per_leaf as usize;
        let leaf = |end: Endpoint| match network.kind {
            FabricKind::Switch => (0, 0),
            FabricKind::Rail => (group(end), end.nic),
            FabricKind::FatTree => (group(end), 0),
        };
        if leaf(from) == leaf(to) {
            self.latency += network.switch_latency;
            return;
        }
        self.latency += 3 * network.switch_latency;
        let spine = match network.routing {
            // Such a tree never blocks, and leaving it out keeps unrelated flows apart.
            Routing::Adaptive if network.oversubscription <= 1.0 => return,
            Routing::Adaptive => 0,
            Routing::Static => port_number(cluster, to) % leaf_ports(cluster) % uplinks(cluster),
            Routing::Ecmp => {
                let fields = [from.node, from.nic, to.node, to.nic, hash as usize];
                (fields.into_iter().fold(0, mix) % uplinks(cluster) as u64) as usize
            }
        };
        for (end, direction) in [(from, Out), (to, In)] {
            let (group, rail) = leaf(end);
            self.add(group, Part::Uplink { rail, spine, direction });
        }
    }
}

fn vertex(cluster: &Cluster, place: Place) -> VertexId {
    let topology = cluster.topology();
    match place {
        Place::Gpu(gpu) => topology.slot(Device::Gpu(gpu)),
        Place::Host { near_gpu } => topology.root(topology.slot(Device::Gpu(near_gpu))),
    }
}

/// Numbers the ports so that those of one leaf switch are consecutive.
fn port_number(cluster: &Cluster, end: Endpoint) -> usize {
    match cluster.network().kind {
        FabricKind::FatTree => end.node * cluster.topology().nics().len() + end.nic,
        FabricKind::Switch | FabricKind::Rail => end.node,
    }
}

/// A hash that is the same on every platform and in every release, so that collisions replay.
fn mix(state: u64, field: usize) -> u64 {
    let mixed = (state ^ field as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ (mixed >> 32)
}
