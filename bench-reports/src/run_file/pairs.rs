//! What `gdrkit bench pairs` measures.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A GPU with its NIC, or as much of that as is meant: a whole node has only `host`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    /// The node's name.
    pub host: String,
    /// The GPU's index in the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<u32>,
    /// The NIC's name, such as `mlx5_0`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nic: Option<String>,
    /// The PCI address of the NIC, or of the GPU if that is the part meant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pci: Option<String>,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)?;
        if let Some(gpu) = self.gpu {
            write!(f, " GPU {gpu}")?;
        }
        if let Some(nic) = &self.nic {
            write!(f, " {nic}")?;
        }
        if let Some(pci) = &self.pci {
            write!(f, " ({pci})")?;
        }
        Ok(())
    }
}

/// What joins the two ends of a pair. Only pairs of one kind are compared with each other.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    /// Two NICs and the network.
    #[default]
    #[strum(to_string = "NIC")]
    Nic,
    /// NVLink, inside a node.
    #[strum(to_string = "NVLink")]
    NvLink,
    /// PCIe, inside a node.
    #[strum(to_string = "PCIe")]
    Pcie,
}

/// The bandwidth from one endpoint to another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    /// The sender, as an index into the result's `endpoints`.
    pub from: usize,
    /// The receiver, likewise.
    pub to: usize,
    /// What joins them.
    pub link: Link,
    /// The bandwidth; `None` if the pair failed.
    pub gb_per_s: Option<f64>,
    /// The bandwidth on the simulated cluster of `--expect`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_gb_per_s: Option<f64>,
    /// Why the pair failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Pair {
    /// The measured bandwidth as a percentage of the predicted one.
    pub fn predicted_share_pct(&self) -> Option<f64> {
        Some(100.0 * self.gb_per_s? / self.predicted_gb_per_s?)
    }
}

/// A part that is slow or dead.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Suspect {
    /// The part. In JSON its fields stand directly in the suspect.
    #[serde(flatten)]
    pub part: Endpoint,
    /// The evidence and the likely cause, such as `24.6 GB/s with every partner, where others reach
    /// 49.2; its PCIe link is x8 of x16`.
    pub reason: String,
}
