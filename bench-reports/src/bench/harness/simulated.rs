//! Running benchmarks on the simulator.

use std::sync::mpsc::Sender;

use gdrkit_sim::cluster::Cluster;

use super::{Event, Session};

pub(super) fn run(_: &Session, _: &Cluster, _seed: u64, _check: bool, events: &Sender<Event>) {
    let _ = events.send(Event::Refused("this build has no simulator".to_owned()));
}
