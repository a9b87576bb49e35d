//! The inside of a node, as a description gives it.

use std::sync::Arc;

use gdrkit::topology::{
    MAX_DEVICES, PcieLink, Topology, TopologyBuilder, TopologyGpu, TopologyNic, VertexId,
};

/// Where a node's topology came from.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Machine {
    pub shape: Shape,
    /// NCCL XML or `nvidia-smi` text. With it, the shape only stands in for what it leaves out.
    pub text: Option<Arc<str>>,
}

/// A regular machine: switches are spread evenly over NUMA nodes, and devices over switches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// The number of NUMA nodes.
    pub numa_nodes: u32,
    /// The number of PCIe switches. With none, devices sit on their NUMA node's host bridge.
    pub pcie_switches: u32,
    /// The number of GPUs.
    pub gpus: u32,
    /// The number of NICs, each with one port.
    pub nics: u32,
    /// Each GPU's links to NVSwitches.
    pub nvswitch_links: u32,
}

impl Shape {
    pub(super) fn topology(&self) -> Result<Topology, String> {
        if self.gpus == 0 || self.numa_nodes == 0 {
            return Err("a machine needs at least one GPU and one NUMA node".to_owned());
        }
        let counts = [self.numa_nodes, self.pcie_switches, self.gpus.saturating_add(self.nics)];
        if counts.iter().any(|&count| count as usize > MAX_DEVICES) {
            return Err(format!(
                "a machine has at most {MAX_DEVICES} NUMA nodes, switches, and GPUs and NICs"
            ));
        }
        let link = PcieLink::default();
        let mut builder = TopologyBuilder::new();
        let mut parents: Vec<VertexId> = (0..self.numa_nodes)
            .map(|id| {
                let numa = builder.add_numa_node(Some(id));
                builder.add_host_bridge(numa)
            })
            .collect();
        if self.pcie_switches > 0 {
            let bridges = spread(self.pcie_switches, &parents);
            parents = bridges.map(|at| builder.add_switch(at, "", link)).collect();
        }
        for parent in spread(self.gpus, &parents) {
            let slot = builder.add_slot(parent, "", link);
            let gpu = TopologyGpu { nvswitch_links: self.nvswitch_links, ..TopologyGpu::default() };
            builder.add_gpu(slot, gpu);
        }
        for (index, parent) in spread(self.nics, &parents).enumerate() {
            let slot = builder.add_slot(parent, "", link);
            builder.add_nic(slot, TopologyNic::named(format!("mlx5_{index}")));
        }
        Ok(builder.build())
    }
}

/// The parent of each of `count` children, in even runs.
pub(super) fn spread(count: u32, parents: &[VertexId]) -> impl Iterator<Item = VertexId> + '_ {
    let count = count as usize;
    (0..count).map(move |child| parents[child * parents.len() / count])
}
