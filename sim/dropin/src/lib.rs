//! libibverbs' C interface on the simulator's NICs. `gdrkit exec` preloads it; see `docs/exec.md`.
//!
//! Each process runs the simulator's own NIC model, [`gdrkit_sim::nic`], for the devices that it
//! opens, and every rule is the model's. This library supplies the rest:
//!
//! - `abi` and `loader` translate C calls;
//! - `process` drives the model, from those calls and from a thread while there are none;
//! - `wire` is the model's environment: real time, real `memory`, and packets between processes;
//! - `shared` is the memory that those packets cross.
#![cfg(all(feature = "rdma", target_os = "linux"))]

mod abi;
mod caller;
mod loader;
mod memory;
mod process;
mod report;
mod setup;
mod shared;
mod symbols;
mod wire;

fn last_errno() -> gdrkit::backend::Errno {
    gdrkit::backend::Errno(std::io::Error::last_os_error().raw_os_error().unwrap_or(0))
}
