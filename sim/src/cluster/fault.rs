//! Parts of single nodes that are slow or dead from the start.

use super::{Cluster, ClusterError, or_panic};

/// A part of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// All its links.
    Node,
    /// The port of this NIC.
    Nic(usize),
    /// The PCIe link of this NIC.
    NicPcie(usize),
    /// The PCIe link of this GPU. It can be slow, but not dead.
    GpuPcie(usize),
    /// All NVLinks of this GPU. If they are dead, its copies take PCIe.
    NvLink(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fault {
    pub node: usize,
    pub part: Part,
    /// The share of the healthy rate that is left. With 0, the part is dead.
    pub share: f64,
}

impl Cluster {
    /// Leaves one part of one node with only `share` of its rate.
    ///
    /// # Panics
    /// If the node has no such part, or `share` is not from 0 to 1.
    #[track_caller]
    #[must_use]
    pub fn slow(self, node: usize, part: Part, share: f64) -> Self {
        or_panic(self.with_fault(Fault { node, part, share }))
    }

    /// Makes one part of one node dead.
    ///
    /// # Panics
    /// If the node has no such part, or it is a GPU's PCIe link.
    #[track_caller]
    #[must_use]
    pub fn dead(self, node: usize, part: Part) -> Self {
        self.slow(node, part, 0.0)
    }

    /// Whether the node is dead.
    pub fn is_node_dead(&self, node: usize) -> bool {
        self.is_dead(node, Part::Node)
    }

    /// Whether the NIC's port, its PCIe link or its node is dead.
    pub fn is_nic_dead(&self, node: usize, nic: usize) -> bool {
        let parts = [Part::Node, Part::Nic(nic), Part::NicPcie(nic)];
        parts.into_iter().any(|part| self.is_dead(node, part))
    }

    /// Whether this very part was made dead.
    pub fn is_dead(&self, node: usize, part: Part) -> bool {
        let dead = Fault { node, part, share: 0.0 };
        self.hardware.faults.contains(&dead)
    }

    /// The share of its rate that a link of `node` has left, given the parts it belongs to.
    /// Dead parts do not count: it is for the devices to send nothing over them.
    pub(crate) fn share_left(&self, node: usize, belongs_to: impl Fn(Part) -> bool) -> f64 {
        let faults = self.hardware.faults.iter();
        faults
            .filter(|fault| fault.node == node && fault.share > 0.0)
            .filter(|fault| fault.part == Part::Node || belongs_to(fault.part))
            .map(|fault| fault.share)
            .product()
    }

    pub(super) fn with_fault(mut self, fault: Fault) -> Result<Self, ClusterError> {
        let (gpus, nics) = (self.topology().gpus().len(), self.topology().nics().len());
        let reason = match fault.part {
            _ if !(0.0..=1.0).contains(&fault.share) => {
                format!("the share of the rate must be from 0 to 1, not {}", fault.share)
            }
            Part::Nic(nic) | Part::NicPcie(nic) if nic >= nics => {
                format!("there is no NIC {nic}: a node has {nics}, counted from 0")
            }
            Part::GpuPcie(gpu) | Part::NvLink(gpu) if gpu >= gpus => {
                format!("there is no GPU {gpu}: a node has {gpus}, counted from 0")
            }
            Part::GpuPcie(_) if fault.share == 0.0 => {
                "a GPU's PCIe link cannot be dead: make its node dead".to_owned()
            }
            _ => {
                self.hardware_mut().faults.push(fault);
                return Ok(self);
            }
        };
        Err(ClusterError::Invalid(reason))
    }
}
