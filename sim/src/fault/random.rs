//! Faults drawn from the seed.

use std::time::Duration;

use super::{Fault, FaultKind, When};
use crate::Cluster;

/// What a run without random faults did, so that they fall where and when they matter.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rehearsal {
    /// How many backend calls each rank made.
    pub calls: Vec<u64>,
    /// The node and NIC of each port that had a connection.
    pub ports: Vec<(usize, usize)>,
}

impl Rehearsal {
    /// From one to `most` faults of these kinds.
    pub fn draw(
        &self,
        cluster: &Cluster,
        seed: u64,
        most: usize,
        kinds: &[FaultKind],
    ) -> Vec<(Fault, When)> {
        // A generator of its own, so that leaving a fault out changes no other choice.
        let random = &mut fastrand::Rng::with_seed(!seed);
        let count = random.usize(most.min(1)..=most);
        let draw = |_| {
            let (kind, rank) = (*random.choice(kinds)?, random.usize(..self.calls.len()));
            let when = When::any_call(rank, random.u64(1..=self.calls[rank].max(1)));
            Some((self.place(kind, cluster, random)?, when))
        };
        (0..count).filter_map(draw).collect()
    }

    fn place(
        &self,
        kind: FaultKind,
        cluster: &Cluster,
        random: &mut fastrand::Rng,
    ) -> Option<Fault> {
        let rank = random.usize(..cluster.rank_count());
        let [a, b] = [(); 2].map(|()| random.usize(..cluster.node_count()));
        // From 1 µs to 4 s, and from 1 to 64: either side of what retries survive.
        let span = Duration::from_micros(1 << random.u32(..23));
        let count = 1 << random.u32(..7);
        let percent = random.u8(1..100);
        let port = random.choice(&self.ports).copied();
        Some(match kind {
            FaultKind::LinkDown => port.map(|(node, nic)| Fault::LinkDown { node, nic })?,
            FaultKind::LinkUp => port.map(|(node, nic)| Fault::LinkUp { node, nic })?,
            FaultKind::LinkFlap => {
                port.map(|(node, nic)| Fault::LinkFlap { node, nic, down_for: span })?
            }
            FaultKind::SlowLink => {
                port.map(|(node, nic)| Fault::SlowLink { node, nic, percent })?
            }
            FaultKind::DropPackets => {
                port.map(|(node, nic)| Fault::DropPackets { node, nic, count })?
            }
            FaultKind::LoseAcks => port.map(|(node, nic)| Fault::LoseAcks { node, nic, count })?,
            FaultKind::LateWrite => {
                port.map(|(node, nic)| Fault::LateWrite { node, nic, by: span })?
            }
            FaultKind::NicFatal => port.map(|(node, nic)| Fault::NicFatal { node, nic })?,
            FaultKind::Partition => {
                Fault::Partition { a, b: if a == b { (a + 1) % cluster.node_count() } else { b } }
            }
            FaultKind::Heal => Fault::Heal { a, b },
            FaultKind::Kill => Fault::Kill { rank },
            FaultKind::Restart => Fault::Restart { rank, after: span },
            FaultKind::LateStart => Fault::LateStart { rank, by: span },
            FaultKind::GpuOutOfMemory => Fault::GpuOutOfMemory { rank },
            FaultKind::GpuSticky => Fault::GpuSticky { rank },
            FaultKind::Bar1Exhausted => Fault::Bar1Exhausted { rank },
            FaultKind::MemlockExhausted => Fault::MemlockExhausted { rank },
            FaultKind::FailCall => Fault::FailCall { rank },
        })
    }
}
