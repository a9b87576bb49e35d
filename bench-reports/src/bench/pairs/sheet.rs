//! Rank 0's record: every part of every node, and every pair that was tried.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::{Card, Inventory, Port};
use super::plan::Planned;
use super::round::{End, Outcome, Task};
use crate::run_file::{Endpoint, Link, Measurement, Pair};

/// A port with its GPU, or a GPU as an end of NVLink.
#[derive(Debug)]
pub struct Part {
    /// The rank that measures it.
    pub rank: usize,
    pub node: usize,
    pub endpoint: Endpoint,
    pub port: Option<Port>,
    pub gpu_card: Card,
}

/// The best that a pair did, between two indices into the parts.
#[derive(Clone, Debug)]
pub struct Trial {
    pub pair: Planned,
    pub gb_per_s: Result<f64, String>,
}

#[derive(Debug, Default)]
pub struct Sheet {
    /// The host name of each node that came.
    pub nodes: BTreeMap<usize, String>,
    /// Each node that did not, with its ranks.
    pub absent: Vec<(String, Vec<usize>)>,
    /// The nodes that stopped answering.
    pub lost: BTreeSet<usize>,
    pub parts: Vec<Part>,
    /// How many NVLinks join two parts, in either order.
    pub nvlinks: BTreeMap<(usize, usize), u32>,
    pub trials: BTreeMap<(usize, usize), Trial>,
    pub wrong_bytes: u64,
}

impl Sheet {
    /// Where several ranks see a port, it goes to the first whose GPU is nearest to it. A node's
    /// NVLinks go to the first rank that sees the most of them.
    pub fn new(
        inventories: Vec<Option<Inventory>>,
        host_of: &dyn Fn(usize) -> Option<String>,
    ) -> Self {
        let mut sheet = Self::default();
        let mut by_node: BTreeMap<usize, Vec<(usize, &Inventory)>> = BTreeMap::new();
        for (rank, inventory) in inventories.iter().enumerate() {
            match inventory {
                Some(inventory) => {
                    by_node.entry(inventory.node).or_default().push((rank, inventory))
                }
                None => sheet.note_absent(rank, host_of(rank)),
            }
        }
        for (node, ranks) in by_node {
            sheet.nodes.insert(node, ranks[0].1.host.clone());
            let mut offers: Vec<(usize, &Inventory, &Port)> = Vec::new();
            for &(rank, inventory) in &ranks {
                for port in &inventory.ports {
                    let merit = |port: &Port| (port.fault.is_some(), port.path);
                    match offers.iter_mut().find(|offer| offer.2.name == port.name) {
                        Some(offer) if merit(port) < merit(offer.2) => {
                            *offer = (rank, inventory, port)
                        }
                        Some(_) => {}
                        None => offers.push((rank, inventory, port)),
                    }
                }
            }
            for (rank, inventory, port) in offers {
                sheet.add_part(rank, inventory, port.gpu, Some(port));
            }
            if let Some(&(rank, inventory)) =
                ranks.iter().rev().max_by_key(|(_, it)| it.nvlinks.len())
            {
                sheet.add_nvlinks(rank, inventory);
            }
        }
        sheet
    }

    /// Without a name, neighbouring ranks are taken for one node.
    fn note_absent(&mut self, rank: usize, host: Option<String>) {
        let host = host.unwrap_or_else(|| "unknown node".to_owned());
        match self.absent.last_mut() {
            Some((last, ranks)) if *last == host && ranks.last() == Some(&(rank - 1)) => {
                ranks.push(rank)
            }
            _ => self.absent.push((host, vec![rank])),
        }
    }

    fn add_part(
        &mut self,
        rank: usize,
        inventory: &Inventory,
        gpu: Option<usize>,
        port: Option<&Port>,
    ) -> usize {
        let gpu_card = gpu.and_then(|gpu| inventory.gpus.get(gpu).cloned()).unwrap_or_default();
        self.parts.push(Part {
            rank,
            node: inventory.node,
            endpoint: Endpoint {
                host: inventory.host.clone(),
                gpu: gpu.map(|gpu| gpu as u32),
                nic: port.map(|port| port.name.clone()),
                pci: port.map_or(&gpu_card, |port| &port.card).bus_id.clone(),
            },
            port: port.cloned(),
            gpu_card,
        });
        self.parts.len() - 1
    }

    fn add_nvlinks(&mut self, rank: usize, inventory: &Inventory) {
        let linked: BTreeSet<usize> =
            inventory.nvlinks.iter().flat_map(|&(a, b, _)| [a, b]).collect();
        let add = |gpu| (gpu, self.add_part(rank, inventory, Some(gpu), None));
        let parts: BTreeMap<usize, usize> = linked.into_iter().map(add).collect();
        for &(a, b, links) in &inventory.nvlinks {
            self.nvlinks.insert((parts[&a], parts[&b]), links);
            self.nvlinks.insert((parts[&b], parts[&a]), links);
        }
    }

    /// The ports of the nodes that still answer, with their indices among the parts.
    pub fn ports(&self) -> impl Iterator<Item = (usize, &Port)> {
        let present =
            self.parts.iter().enumerate().filter(|(_, part)| !self.lost.contains(&part.node));
        present.filter_map(|(index, part)| Some((index, part.port.as_ref()?)))
    }

    /// Whether two ports have one name, and so are on one rail.
    pub fn are_namesakes(&self, a: usize, b: usize) -> bool {
        self.parts[a].endpoint.nic == self.parts[b].endpoint.nic
    }

    pub fn working_ranks(&self) -> BTreeSet<usize> {
        self.parts.iter().map(|part| part.rank).collect()
    }

    pub fn task(&self, pair: &Planned) -> Task {
        let end = |part: usize| {
            let part = &self.parts[part];
            End {
                rank: part.rank,
                nic: part.port.as_ref().map(|port| port.nic),
                gpu: part.endpoint.gpu.map(|gpu| gpu as usize),
            }
        };
        Task { from: end(pair.from), to: end(pair.to) }
    }

    /// Keeps the better of a pair's results.
    pub fn record(&mut self, pairs: &[Planned], outcome: Outcome) {
        let lost = self.parts.iter().filter(|part| outcome.silent_ranks.contains(&part.rank));
        self.lost.extend(lost.map(|part| part.node));
        self.wrong_bytes += outcome.wrong_bytes;
        for (&pair, gb_per_s) in pairs.iter().zip(outcome.gb_per_s) {
            let trial = Trial { pair, gb_per_s };
            let kept = self.trials.entry((pair.from, pair.to)).or_insert(trial.clone());
            kept.pair.alone |= pair.alone;
            if trial.rate() > kept.rate() {
                kept.gb_per_s = trial.gb_per_s;
            }
        }
    }

    /// The trials between nodes that still answer.
    pub fn evidence(&self, link: Link) -> impl Iterator<Item = &Trial> {
        let answers = |part: usize| !self.lost.contains(&self.parts[part].node);
        let trials = self.trials.values().filter(move |trial| trial.pair.link == link);
        trials.filter(move |trial| answers(trial.pair.from) && answers(trial.pair.to))
    }

    /// The median over the pairs of NICs that worked, or if none was tried over NVLink.
    pub fn typical_gb_per_s(&self) -> Option<f64> {
        let link = self.evidence(Link::Nic).next().map_or(Link::NvLink, |_| Link::Nic);
        upper_median(self.evidence(link).map(Trial::rate).filter(|&rate| rate > 0.0))
    }

    /// If ports are active and yet none can be measured, the first one's reason.
    pub fn why_no_nic_works(&self) -> Option<String> {
        let active = self.ports().filter(|(_, port)| port.active);
        let faults: Option<Vec<&String>> = active.map(|(_, port)| port.fault.as_ref()).collect();
        faults?.first().map(|&fault| fault.clone())
    }

    pub fn fill(&self, result: Measurement) -> Measurement {
        let pair = |trial: &Trial| Pair {
            from: trial.pair.from,
            to: trial.pair.to,
            link: trial.pair.link,
            gb_per_s: trial.gb_per_s.clone().ok(),
            error: trial.gb_per_s.clone().err(),
            ..Pair::default()
        };
        // Some fabrics do not join different rails at all, which is no failure of two ports that work.
        let worked = self.trials.values().filter(|trial| trial.gb_per_s.is_ok());
        let working: BTreeSet<usize> =
            worked.flat_map(|trial| [trial.pair.from, trial.pair.to]).collect();
        let counts = |trial: &&Trial| {
            let Planned { from, to, .. } = trial.pair;
            trial.gb_per_s.is_ok()
                || self.are_namesakes(from, to)
                || !working.contains(&from)
                || !working.contains(&to)
        };
        Measurement {
            endpoints: self.parts.iter().map(|part| part.endpoint.clone()).collect(),
            pairs: self.trials.values().filter(counts).map(pair).collect(),
            ..result
        }
    }
}

impl Trial {
    /// Its bandwidth, or 0 if it failed.
    pub fn rate(&self) -> f64 {
        *self.gb_per_s.as_ref().unwrap_or(&0.0)
    }
}

/// Of two values, the greater: between a good part and a bad one, the good one is the norm.
pub fn upper_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
