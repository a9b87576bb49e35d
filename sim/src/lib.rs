//! A deterministic simulator of GPUs and RDMA NICs.

pub mod cluster;
pub mod fabric;
