//! The raw layer: three traits that mirror the devices, and the plain data that they exchange.
//!
//! - [`Gpu`] is the CUDA driver, [`Verbs`] is libibverbs, and [`Host`] is the operating system. One
//!   [`Backend`] names the three. Dispatch is static.
//! - **The traits see every access.** Memory is named by [`Span`], which cannot be dereferenced, so
//!   the simulator knows each byte that a CPU, stream or NIC touches.
//! - **Handles own their object** and keep its parents alive, so every drop order is clean. Memory
//!   is the exception: a [`Span`] owns nothing, and is freed by an `unsafe` call.
//! - **The traits hold no policy** and hide no hazard: the mistakes that hardware allows can be
//!   written here, so that the simulator can find them.
//! - **Errors and findings name the caller's line.** For that, a backend marks its methods
//!   `#[track_caller]`; the traits cannot, because mockall rejects the attribute.
//!
//! Names such as V23 and G9 are the rules of `docs/device-rules.md`.

#![allow(clippy::needless_lifetimes, reason = "mockall needs them named")]

pub mod gpu;
pub mod host;
pub mod verbs;

mod error;
mod span;

pub use error::{Cause, CudaCode, DeviceError, Errno, Missing, Result};
pub use gpu::Gpu;
pub use host::{Host, HostExt};
pub use span::{Ptr, Span, Tag};
pub use verbs::Verbs;

/// Code for another thread to run.
pub type Task = Box<dyn FnOnce() + Send>;

/// One process's GPUs, NICs and operating system. Clones are cheap and share everything.
///
/// GPU and NIC are independent: where one is absent, its calls fail with [`Cause::Missing`] and the
/// rest works.
pub trait Backend: Clone + Send + Sync + 'static {
    /// The operating system.
    type Host: Host;
    /// The GPU driver.
    type Gpu: Gpu;
    /// The RDMA library.
    type Verbs: Verbs;

    /// Time, threads, host memory and sockets.
    fn host(&self) -> &Self::Host;
    /// Every GPU that this process sees.
    fn gpu(&self) -> &Self::Gpu;
    /// Every RDMA NIC that this process sees.
    fn verbs(&self) -> &Self::Verbs;
}
