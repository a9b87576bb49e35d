//! What `gdrkit exec` and the library that it loads into programs tell each other.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Fault;

/// Changes whenever anything in this module does.
pub const PROTOCOL: u32 = 1;
/// The size of the sparse file that the processes of a run share.
pub const SHARED_BYTES: u64 = 1 << 62;
/// The most faults in a script.
pub const MAX_FAULTS: usize = 1024;

/// The environment variable that names the simulated cluster.
pub const CLUSTER_VARIABLE: &str = "GDRKIT_EXEC";
/// The one that gives the path of the [`Settings`], as JSON.
pub const SETTINGS_VARIABLE: &str = "GDRKIT_EXEC_SETTINGS";
/// The one that a process which breaks rules on purpose sets to 0.
pub const CHECK_VARIABLE: &str = "GDRKIT_EXEC_CHECK";
/// The one that picks the node whose NICs a process sees.
pub const NODE_VARIABLE: &str = "GDRKIT_NODE";

/// One run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The cluster's description.
    pub cluster: String,
    /// How many nodes it has.
    pub nodes: usize,
    /// What decides the delays and losses.
    pub seed: u64,
    /// The most that a request starts late.
    pub delay: Duration,
    /// The share of messages and answers that are lost, from 0 to 1.
    pub loss: f64,
    /// What goes wrong, and when.
    pub faults: Vec<(Fault, Trigger)>,
    /// The process that all others descend from.
    pub launcher: u32,
    /// The file that they share.
    pub shared: PathBuf,
    /// The pipe that takes their [`Report`]s, one line of JSON each.
    pub reports: PathBuf,
}

/// When a fault of a script happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trigger {
    /// This long after the run first opens a NIC.
    After(Duration),
    /// Just before the run's send-queue request of this number, from 1.
    Post(u64),
}

/// Something that the user should know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// A [`FindingKind`](crate::FindingKind)'s name, or an [`Incident`]'s.
    pub kind: String,
    /// Whether it fails the run.
    pub is_error: bool,
    /// Equal for the same mistake, made again by any process.
    pub identity: String,
    /// The text to show.
    pub text: String,
}

/// What only C programs in real processes can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum Incident {
    /// A call that cannot be right: an illegal move, a post that does not fit, a dead handle.
    InvalidCall,
    /// A call that the device refused, which programs that probe for limits make on purpose.
    RefusedCall,
    /// A feature that the simulated NIC lacks.
    Unsupported,
    /// The library cannot do its job in this process.
    Broken,
}
