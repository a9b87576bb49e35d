//! The cases of ND4J's own workspace tests, W01 to W24, with its 32-byte alignment.
//!
//! ND4J never frees inside a scope, so these keep each buffer until its scope has closed.

mod manager;
mod rings;
mod sizing;

use gdrkit::workspace::{Allocation, Config, Learning, Stats, Tally};

use crate::{Buffer, GPU, MIB, Workspace};

fn defaults() -> Config {
    Config { alignment_bytes: 32, ..Config::nd4j(GPU) }
}

fn strict() -> Config {
    Config { allocation: Allocation::Strict, ..defaults() }
}

fn learn() -> Config {
    Config { max_bytes: 10 * MIB, ..strict() }
}

fn fixed() -> Config {
    Config { initial_bytes: 10 * MIB, ..learn() }
}

fn small() -> Config {
    Config { initial_bytes: 81920, factor: 0.1, learning: Learning::None, ..defaults() }
}

fn tally(count: u64, bytes: u64) -> Tally {
    Tally { count, bytes }
}

fn take(workspace: &Workspace, sizes: &[u64]) -> Vec<Buffer> {
    sizes.iter().map(|&size| workspace.alloc(size).unwrap()).collect()
}

/// One scope with these requests, and the figures after it.
fn cycle(workspace: &Workspace, sizes: &[u64]) -> Stats {
    let scope = workspace.enter();
    let held = take(&scope, sizes);
    scope.close().unwrap();
    drop(held);
    workspace.stats()
}
