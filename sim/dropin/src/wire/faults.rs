//! Delays and losses from the seed, and the faults of the script. Each process works out the same
//! state of the network from the clock and the run's shared counters.

use std::sync::atomic::Ordering::Relaxed;

use gdrkit_sim::Fault;
use gdrkit_sim::exec::{Settings, Trigger};
use gdrkit_sim::fabric::Picos;
use rustc_hash::FxHashSet;

use super::picos;
use crate::setup::Setup;
use crate::shared::Header;

/// A node, and the topology's index of one of its NICs.
pub type Port = (usize, usize);

/// A queue pair's port and its peer's.
#[derive(Clone, Copy)]
pub struct Ends {
    pub local: Port,
    pub remote: Port,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leg {
    Request,
    Reply,
}

pub struct Faults {
    settings: &'static Settings,
    header: &'static Header,
    random: fastrand::Rng,
    /// The script's faults that have not happened, by their index.
    waiting: Vec<usize>,
    /// Those that still lose packets.
    losing: Vec<usize>,
    down: FxHashSet<Port>,
    dead: FxHashSet<Port>,
    partitions: FxHashSet<(usize, usize)>,
    /// What has happened to ports, and open devices have not been told.
    pub news: Vec<Fault>,
}

fn unordered(a: usize, b: usize) -> (usize, usize) {
    (a.min(b), a.max(b))
}

impl Faults {
    /// `stream` sets this process's random choices apart from the others'.
    pub fn new(setup: &'static Setup, header: &'static Header, stream: u64) -> Self {
        let (settings, cluster) = (&setup.settings, &setup.machine.cluster);
        let nics = cluster.topology().nics().len();
        let ports =
            (0..cluster.node_count()).flat_map(|node| (0..nics).map(move |nic| (node, nic)));
        Self {
            settings,
            header,
            random: fastrand::Rng::with_seed(
                fastrand::Rng::with_seed(settings.seed).u64(..) ^ stream,
            ),
            waiting: (0..settings.faults.len()).collect(),
            losing: Vec::new(),
            down: ports.filter(|&(node, nic)| cluster.is_nic_dead(node, nic)).collect(),
            dead: FxHashSet::default(),
            partitions: FxHashSet::default(),
            news: Vec::new(),
        }
    }

    /// Whether every packet that is sent arrives.
    pub fn is_lossless(&self) -> bool {
        self.settings.loss == 0.0 && self.settings.faults.is_empty()
    }

    pub fn has_more_to_come(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn is_down(&self, port: Port) -> bool {
        self.down.contains(&port) || self.is_dead(port)
    }

    pub fn is_dead(&self, port: Port) -> bool {
        self.dead.contains(&port)
    }

    /// Counts a send-queue request, and says how late it starts.
    pub fn on_post(&mut self, now: Picos) -> Picos {
        if self.has_more_to_come() {
            let trigger = Trigger::Post(self.header.posts.fetch_add(1, Relaxed) + 1);
            for &index in &self.waiting {
                if self.settings.faults[index].1 == trigger {
                    self.header.faults[index].fired_at.store(now.max(1), Relaxed);
                }
            }
            self.advance(now);
        }
        match picos(self.settings.delay) {
            0 => 0,
            most => self.random.u64(..=most),
        }
    }

    /// Lets the faults happen whose time has come.
    pub fn advance(&mut self, now: Picos) {
        let time = |index: usize| match self.settings.faults[index].1 {
            Trigger::After(time) => Some(picos(time)).filter(|&time| time <= now),
            Trigger::Post(_) => {
                Some(self.header.faults[index].fired_at.load(Relaxed)).filter(|&at| at > 0)
            }
        };
        let mut due: Vec<_> =
            self.waiting.iter().filter_map(|&index| Some((time(index)?, index))).collect();
        due.sort_unstable();
        for (_, index) in due {
            self.waiting.retain(|&waiting| waiting != index);
            self.happen(index);
        }
    }

    fn happen(&mut self, index: usize) {
        let fault = self.settings.faults[index].0;
        let changes_a_port = match fault {
            Fault::LinkDown { node, nic } => self.down.insert((node, nic)),
            Fault::LinkUp { node, nic } => self.down.remove(&(node, nic)),
            Fault::NicFatal { node, nic } => self.dead.insert((node, nic)),
            _ => false,
        };
        match fault {
            Fault::Partition { a, b } => drop(self.partitions.insert(unordered(a, b))),
            Fault::Heal { a, b } => drop(self.partitions.remove(&unordered(a, b))),
            Fault::DropPackets { .. } | Fault::LoseAcks { .. } => self.losing.push(index),
            _ => self.news.extend(changes_a_port.then_some(fault)),
        }
    }

    /// Whether a queue pair's request, or the reply to one, gets through.
    pub fn passes(&mut self, Ends { local, remote }: Ends, leg: Leg) -> bool {
        let takes_it = |&index: &usize| match (self.settings.faults[index].0, leg) {
            (Fault::DropPackets { node, nic, count }, Leg::Request)
            | (Fault::LoseAcks { node, nic, count }, Leg::Reply) => {
                let victims = &self.header.faults[index].victims;
                (node, nic) == local && victims.fetch_add(1, Relaxed) < count.into()
            }
            _ => false,
        };
        let is_lost = self.is_down(local)
            || self.is_down(remote)
            || self.partitions.contains(&unordered(local.0, remote.0))
            || self.losing.iter().any(takes_it)
            || (self.settings.loss > 0.0 && self.random.f64() < self.settings.loss);
        !is_lost
    }
}
