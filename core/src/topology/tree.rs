//! The PCIe trees: one for each NUMA node, from host bridges through switches to slots.

use std::fmt;

use super::Topology;

/// An index into [`Topology::vertices`].
pub type VertexId = usize;

/// What a vertex of the tree stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VertexKind {
    /// A NUMA node, with its id if known: the root of a tree.
    NumaNode(Option<u32>),
    /// A root complex of that node's CPU.
    HostBridge,
    /// A PCIe switch, with its upstream and downstream ports.
    Switch,
    /// One card: a GPU, or a NIC with all its ports.
    Slot,
}

/// A PCIe link. Skeleton files and virtual machines leave either figure out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PcieLink {
    /// Transfers on each lane: 16 for PCIe 4, 32 for PCIe 5.
    pub gt_per_s: Option<f64>,
    /// The number of lanes.
    pub width: Option<u32>,
}

impl PcieLink {
    /// Reads a speed (`16 GT/s`, `16.0 GT/s PCIe`) and a width as sysfs and NCCL write them.
    /// `Unknown`, an empty text and a width of 0 or 255 all mean that the figure is not known.
    pub fn from_text(speed: &str, width: &str) -> Self {
        let number = speed.split("GT/s").next().unwrap_or_default().trim();
        Self {
            gt_per_s: number.parse().ok().filter(|gt| (1.0..=1024.0).contains(gt)),
            width: width.trim().parse().ok().filter(|w| (1..=32).contains(w)),
        }
    }
}

impl fmt::Display for PcieLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.gt_per_s, self.width) {
            (Some(speed), Some(width)) => write!(f, "{speed} GT/s x{width}"),
            (Some(speed), None) => write!(f, "{speed} GT/s"),
            (None, Some(width)) => write!(f, "x{width}"),
            (None, None) => Ok(()),
        }
    }
}

/// One vertex of a PCIe tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Vertex {
    /// What it stands for.
    pub kind: VertexKind,
    /// The next vertex towards the CPU. A NUMA node has none.
    pub parent: Option<VertexId>,
    /// Its PCI address, or empty if that is not known.
    pub bus_id: String,
    /// The link from a switch or slot to its parent.
    pub link: PcieLink,
}

impl Topology {
    /// `vertex`, its parent, and so on up to its NUMA node.
    pub fn ancestry(&self, vertex: VertexId) -> impl Iterator<Item = VertexId> + '_ {
        std::iter::successors(Some(vertex), |&at| self.vertices[at].parent)
    }

    /// The vertex of the NUMA node that `vertex` belongs to.
    pub fn root(&self, vertex: VertexId) -> VertexId {
        self.ancestry(vertex).last().unwrap_or(vertex)
    }

    /// Where the ways from `a` and from `b` to the CPU meet, unless their NUMA nodes differ.
    pub fn meeting_point(&self, mut a: VertexId, mut b: VertexId) -> Option<VertexId> {
        // A parent's id is below its child's, so the higher id is never the meeting point.
        while a != b {
            let higher = if a > b { &mut a } else { &mut b };
            *higher = self.vertices[*higher].parent?;
        }
        Some(a)
    }
}
