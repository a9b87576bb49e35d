//! GPUDirect RDMA against traits.

pub mod topology;
