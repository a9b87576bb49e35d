//! Which GPUs and NICs a machine has, and how near they are to each other.

/// The GPUs and NICs of one machine.
#[derive(Clone, Debug, Default)]
pub struct Topology {}
