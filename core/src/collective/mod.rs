//! Collective operations among the ranks of a [`Job`](crate::job::Job), in a stream's order.
//!
//! ```no_run
//! # fn train<B: gdrkit::Backend>(backend: &B) -> Result<(), Box<dyn std::error::Error>> {
//! use gdrkit::DataType;
//! use gdrkit::collective::{Communicator, Config, Op};
//! use gdrkit::job::{Job, Settings};
//! use gdrkit::memory::{Buffer, Stream};
//!
//! let job = Job::join(backend.host(), &Settings::default())?;
//! let gpu = job.local_rank();
//! let mut world = Communicator::new(backend, &job, Config::for_gpu(gpu))?;
//! let stream = Stream::new(backend, gpu)?;
//! let mut gradients = Buffer::gpu(backend, gpu, 1 << 30)?;
//! // Kernels before and after this call on `stream` need no other synchronisation.
//! world.all_reduce(&mut gradients, DataType::F32, Op::Avg, &stream)?;
//! world.synchronize()?;
//! # Ok(()) }
//! ```
//!
//! There are three layers:
//!
//! - The [`Communicator`] checks a call, and holds the caller's stream at a flag (`submit`).
//! - `schedule` turns the call into rounds of sends, receives, reductions and copies. It is pure.
//! - `engine` runs any schedule on the [channel](crate::channel), and raises the flag. It also finds
//!   the rank at fault when an operation does not end.

mod call;
mod communicator;
mod config;
mod engine;
mod error;
mod operations;
mod schedule;
mod submit;
mod terms;
mod work;

pub use call::{Op, Operation};
pub use communicator::Communicator;
pub use config::Config;
pub use error::{Cause, Error, Fault, Result};
pub use operations::Buffers;
pub use schedule::Algorithm;
pub use work::Work;
