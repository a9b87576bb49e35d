//! Bugs from the field, each reduced to a test: `cNN` is caught with its diagnosis, and its legal
//! twin stays silent. `lNN` are patterns that only look wrong, and `eNN` badly set-up machines.

#![allow(clippy::undocumented_unsafe_blocks)]

#[path = "../lab/mod.rs"]
mod lab;

mod collectives;
mod environment;
mod legal;
mod lifetimes;
mod queues;
mod races;
