//! What a run file says about the machine: its topology, its checks and its port counters.

use serde::{Deserialize, Serialize};

/// One node's GPUs and NICs. The fields are a subset of those of `gdrkit topo --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// Each GPU, with its NIC.
    pub gpus: Vec<GpuPlacement>,
    /// Each NIC, whether or not a GPU uses it.
    pub nics: Vec<NicPlacement>,
}

/// A GPU and its way to the network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuPlacement {
    /// Its index in the node.
    pub index: u32,
    /// Its model.
    pub name: Option<String>,
    /// Its PCI address.
    pub pci: Option<String>,
    /// Its NUMA node.
    pub numa: Option<u32>,
    /// The name of its NIC.
    pub nic: Option<String>,
    /// The path to that NIC, as `nvidia-smi topo -m` writes it: PIX, PXB, PHB, NODE or SYS.
    pub path: Option<String>,
    /// Why it cannot use GPUDirect RDMA.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<String>,
}

/// A NIC.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NicPlacement {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its PCI address.
    pub pci: Option<String>,
    /// Its NUMA node.
    pub numa: Option<u32>,
    /// Its line rate, in 10^9 bits a second.
    pub gbit_per_s: Option<f64>,
}

/// One thing that `gdrkit doctor` looked at.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    /// What was checked.
    pub name: String,
    /// How it came out.
    pub status: CheckStatus,
    /// What was seen.
    #[serde(default)]
    pub detail: String,
    /// What to do about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

/// How a check came out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum CheckStatus {
    /// All is well.
    Pass,
    /// It works, but costs speed or may fail later.
    Warn,
    /// It does not work.
    Fail,
    /// It could not be checked here.
    #[default]
    Skip,
}

/// A NIC port's counter that rose during a benchmark.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortCounter {
    /// The node's name.
    pub host: String,
    /// The NIC's name.
    pub nic: String,
    /// The counter's name in sysfs, such as `symbol_error`.
    pub counter: String,
    /// By how much it rose.
    pub increase: u64,
}
