//! From slow pairs to the parts that explain them.
//!
//! A part is judged by the best that it did with any partner, so a bad partner cannot incriminate
//! it. It is held against the parts in the same place on the other nodes, so a NIC that is slower by
//! design is no suspect.

use std::collections::BTreeMap;

use super::inventory::Port;
use super::sheet::{Sheet, Trial, upper_median};
use crate::run_file::{Endpoint, Link, Suspect};

/// Below this share of its like, a part is slow.
const SLOW_SHARE: f64 = 0.85;

/// How each part has done so far, by its index in the sheet.
pub struct Standing<'a> {
    sheet: &'a Sheet,
    /// The lesser of a port's best as a sender and its best as a receiver; `None` if untried.
    scores: Vec<Option<f64>>,
    /// Whether each has sent, and received, with nothing else running.
    was_alone: Vec<[bool; 2]>,
    /// The median score of the ports that are as near to their GPUs.
    class_norms: Vec<f64>,
    /// That of the ports with its name, or on a single node of its class.
    norms: Vec<f64>,
    /// The same for the ports' line rates.
    usual_gbit_per_s: Vec<f64>,
    /// What each NVLink pair should reach.
    nvlink_norms: BTreeMap<(usize, usize), f64>,
    /// For each GPU, how many of its NVLink trials there are, and how many were slow.
    nvlink_trials: Vec<(usize, usize)>,
}

/// The values of the items that share a key.
#[derive(Clone, Copy)]
struct Group {
    median: f64,
    best: f64,
    count: usize,
}

/// For each item, its group.
fn groups<K: Ord>(items: &[(K, Option<f64>)]) -> Vec<Group> {
    let mut values: BTreeMap<&K, Vec<f64>> = BTreeMap::new();
    for (key, value) in items {
        values.entry(key).or_default().extend(*value);
    }
    let group = |values: Vec<f64>| Group {
        best: values.iter().copied().fold(0.0, f64::max),
        count: values.len(),
        median: upper_median(values).unwrap_or(0.0),
    };
    let groups: BTreeMap<&K, Group> =
        values.into_iter().map(|(key, values)| (key, group(values))).collect();
    items.iter().map(|(key, _)| groups[key]).collect()
}

impl<'a> Standing<'a> {
    pub fn of(sheet: &'a Sheet) -> Self {
        let mut best = vec![[None::<f64>; 2]; sheet.parts.len()];
        let mut was_alone = vec![[false; 2]; sheet.parts.len()];
        for trial in sheet.evidence(Link::Nic) {
            for (role, part) in [trial.pair.from, trial.pair.to].into_iter().enumerate() {
                was_alone[part][role] |= trial.pair.alone;
                best[part][role] = Some(best[part][role].unwrap_or(0.0).max(trial.rate()));
            }
        }
        let scores: Vec<Option<f64>> =
            best.into_iter().map(|roles| roles.into_iter().flatten().reduce(f64::min)).collect();

        let ports = || sheet.parts.iter().map(|part| part.port.as_ref());
        let class = |port: Option<&'a Port>| port.map(|port| (port.path, &port.protocol));
        let name = |port: Option<&'a Port>| port.map(|port| &port.name);
        let by_class_and_name = |values: Vec<Option<f64>>| {
            let working = values.iter().map(|value| value.filter(|&value| value > 0.0));
            let of_class = groups(&ports().map(class).zip(working).collect::<Vec<_>>());
            let of_name = groups(&ports().map(name).zip(values).collect::<Vec<_>>());
            // One namesake that keeps up with the class shows that the others are not slow by design.
            let norm = |(class, name): (&Group, &Group)| match name.count {
                ..=1 => class.median,
                _ => name.median.max(name.best.min(class.median)),
            };
            let norms: Vec<f64> = of_class.iter().zip(&of_name).map(norm).collect();
            (of_class.into_iter().map(|class| class.median).collect(), norms)
        };
        let (class_norms, norms) = by_class_and_name(scores.clone());
        let line_rates =
            ports().map(|port| port.filter(|port| port.active).map(|port| port.gbit_per_s));
        let (_, usual_gbit_per_s) = by_class_and_name(line_rates.collect());

        let nvlink_norms = nvlink_norms(sheet);
        let mut nvlink_trials = vec![(0, 0); sheet.parts.len()];
        for trial in sheet.evidence(Link::NvLink) {
            let slow = trial.rate() < SLOW_SHARE * nvlink_norms[&(trial.pair.from, trial.pair.to)];
            for part in [trial.pair.from, trial.pair.to] {
                nvlink_trials[part].0 += 1;
                nvlink_trials[part].1 += usize::from(slow);
            }
        }
        Self {
            sheet,
            scores,
            was_alone,
            class_norms,
            norms,
            usual_gbit_per_s,
            nvlink_norms,
            nvlink_trials,
        }
    }

    /// Whether a port has yet to do as well as its class or its namesakes.
    pub fn is_doubtful(&self, part: usize) -> bool {
        self.scores[part].is_none_or(|score| score <= SLOW_SHARE * self.goal(part))
    }

    /// Whether `partner` has shown that it would not hold `part` back.
    pub fn can_vouch_for(&self, partner: usize, part: usize) -> bool {
        self.scores[partner].is_some_and(|score| score > SLOW_SHARE * self.goal(part))
    }

    fn goal(&self, part: usize) -> f64 {
        self.class_norms[part].max(self.norms[part])
    }

    /// The slow ports that nothing but congestion may explain, the slowest first.
    pub fn slow_in_company(&self) -> impl Iterator<Item = usize> {
        let share = |part: usize| Some((self.scores[part]? / self.norms[part], part));
        let shares = self.sheet.ports().filter_map(|(part, _)| share(part));
        let mut slow = Vec::from_iter(
            shares.filter(|&(share, part)| share < SLOW_SHARE && self.suspect(part).is_none()),
        );
        slow.sort_by(|a, b| a.0.total_cmp(&b.0));
        slow.into_iter().map(|(_, part)| part)
    }

    /// The slow pairs of which neither end is a suspect, each with what it should reach.
    pub fn unexplained(&self) -> impl Iterator<Item = (&'a Trial, f64)> {
        let trials = self.sheet.evidence(Link::Nic).chain(self.sheet.evidence(Link::NvLink));
        trials.filter_map(|trial| {
            let (from, to) = (trial.pair.from, trial.pair.to);
            let norm = match trial.pair.link {
                Link::NvLink => self.nvlink_norms[&(from, to)],
                // Some fabrics do not join different rails at all.
                _ if !self.sheet.are_namesakes(from, to) && trial.gb_per_s.is_err() => return None,
                _ => self.norms[from].min(self.norms[to]),
            };
            let slow = trial.rate() < SLOW_SHARE * norm;
            (slow && self.suspect(from).is_none() && self.suspect(to).is_none())
                .then_some((trial, norm))
        })
    }

    fn suspect(&self, part: usize) -> Option<Suspect> {
        match &self.sheet.parts[part].port {
            Some(port) => self.suspect_port(part, port),
            None => self.suspect_gpu(part),
        }
    }

    fn suspect_port(&self, index: usize, port: &Port) -> Option<Suspect> {
        let part = &self.sheet.parts[index];
        let named = |reason| Some(Suspect { part: part.endpoint.clone(), reason });
        if let Some(fault) = &port.fault {
            let namesakes = self.sheet.ports().filter(|(_, other)| other.name == port.name);
            let works = upper_median(namesakes.map(|(_, other)| f64::from(other.fault.is_none())));
            return named(fault.clone()).filter(|_| works == Some(1.0));
        }
        let (score, norm) = (self.scores[index]?, self.norms[index]);
        if score == 0.0 {
            let own = self
                .sheet
                .evidence(Link::Nic)
                .filter(|it| it.pair.from == index || it.pair.to == index);
            let error = own.filter_map(|trial| trial.gb_per_s.as_ref().err()).next()?;
            return named(format!("it fails with every partner: {error}")).filter(|_| norm > 0.0);
        }
        let slow = score < SLOW_SHARE * norm;
        let seen = if slow {
            format!("{score:.1} GB/s at best with any partner, where its like reach {norm:.1}")
        } else {
            format!("{score:.1} GB/s at best")
        };
        // With only two ports, a bad one holds both back alike, and the kernel's word decides.
        let usual = self.usual_gbit_per_s[index];
        if port.gbit_per_s < SLOW_SHARE * usual {
            return named(format!(
                "{seen}; its port runs at {} Gb/s, not {usual}",
                port.gbit_per_s
            ));
        }
        let below_line_rate = score < SLOW_SHARE * port.gbit_per_s / 8.0;
        let limits = |&(_, most): &&(String, f64)| slow || (below_line_rate && score > 0.6 * most);
        if let Some((link, _)) = port.card.degraded.as_ref().filter(limits) {
            return named(format!("{seen}; the NIC's PCIe link {link}"));
        }
        if let Some((link, _)) = part.gpu_card.degraded.as_ref().filter(limits) {
            let pci = part.gpu_card.bus_id.clone();
            return Some(Suspect {
                part: Endpoint { pci, ..part.endpoint.clone() },
                reason: format!("{seen}; the GPU's PCIe link {link}"),
            });
        }
        named(format!("{seen}; {UNEXPLAINED}"))
            .filter(|_| slow && self.was_alone[index] == [true; 2])
    }

    /// With a single partner, there is no telling the GPU from the link.
    fn suspect_gpu(&self, index: usize) -> Option<Suspect> {
        let (trials, slow) = self.nvlink_trials[index];
        (trials > 2 && slow == trials).then(|| {
            let own = self.sheet.evidence(Link::NvLink).filter(|trial| trial.pair.from == index);
            let rates = own.map(|trial| (trial.rate(), self.nvlink_norms[&(index, trial.pair.to)]));
            let (best, norm) = rates.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
            Suspect {
                part: self.sheet.parts[index].endpoint.clone(),
                reason: format!("NVLink is slow with every partner: {best:.1} GB/s at best, where its like reach {norm:.1}"),
            }
        })
    }
}

const UNEXPLAINED: &str = "its rate and PCIe links look normal, so check its cable, its switch's port and uplinks, and ACS";

/// What the same two GPUs reach on the other nodes, or pairs with as many links anywhere.
fn nvlink_norms(sheet: &Sheet) -> BTreeMap<(usize, usize), f64> {
    let keys: Vec<(usize, usize)> =
        sheet.evidence(Link::NvLink).map(|it| (it.pair.from, it.pair.to)).collect();
    let rate = |key| Some(sheet.trials[key].rate());
    let gpu = |part: usize| sheet.parts[part].endpoint.gpu;
    let by_place: Vec<_> = keys.iter().map(|key| ((gpu(key.0), gpu(key.1)), rate(key))).collect();
    let by_links: Vec<_> = keys.iter().map(|key| (sheet.nvlinks[key], rate(key))).collect();
    let norms = groups(&by_place).into_iter().zip(groups(&by_links));
    keys.iter().copied().zip(norms.map(|(place, links)| place.median.max(links.median))).collect()
}

/// The suspects, and remarks on what was left out.
pub fn judge(sheet: &Sheet) -> (Vec<Suspect>, Vec<String>) {
    let standing = Standing::of(sheet);
    let whole = |host: &str, reason| Suspect {
        part: Endpoint { host: host.to_owned(), ..Endpoint::default() },
        reason,
    };
    let mut suspects = Vec::new();
    for (host, ranks) in &sheet.absent {
        let ranks = match ranks[..] {
            [first, .., last] => format!("ranks {first} to {last}"),
            _ => format!("rank {}", ranks[0]),
        };
        suspects.push(whole(host, format!("dead or unreachable: {ranks} never joined the job")));
    }
    for node in &sheet.lost {
        suspects.push(whole(
            &sheet.nodes[node],
            "dead or unreachable: it stopped answering during the run".into(),
        ));
    }

    let mut notes = Vec::new();
    let parts: Vec<usize> = (0..sheet.parts.len()).collect();
    for of_node in parts.chunk_by(|&a, &b| sheet.parts[a].node == sheet.parts[b].node) {
        let node = sheet.parts[of_node[0]].node;
        if sheet.lost.contains(&node) {
            continue;
        }
        let (mut found, mut sound_ports) = (Vec::new(), 0);
        for &part in of_node {
            match (standing.suspect(part), &sheet.parts[part].port) {
                (Some(suspect), _) => found.push(suspect),
                (None, Some(Port { fault: Some(fault), name, .. })) => {
                    let note = format!("{name} was left out: {fault}");
                    if !notes.contains(&note) {
                        notes.push(note);
                    }
                }
                (None, port) => sound_ports += usize::from(port.is_some()),
            }
        }
        let bad_ports = found.iter().filter(|suspect| suspect.part.nic.is_some()).count();
        if bad_ports > 1 && sound_ports == 0 {
            let reason = format!(
                "all {bad_ports} of its NICs are slow or dead; the first: {}",
                found[0].reason
            );
            suspects.push(whole(&sheet.nodes[&node], reason));
        } else {
            suspects.append(&mut found);
        }
    }

    let mut not_repeated = 0;
    let mut named: Vec<(usize, usize)> = Vec::new();
    for (trial, norm) in standing.unexplained() {
        let (from, to) = (trial.pair.from, trial.pair.to);
        if !trial.pair.alone {
            not_repeated += 1;
        } else if !named.contains(&(to, from)) {
            named.push((from, to));
            let seen = match &trial.gb_per_s {
                Ok(rate) => {
                    format!("carries {rate:.1} GB/s even alone, where its like reach {norm:.1}")
                }
                Err(error) => format!("fails even alone: {error}"),
            };
            suspects.push(Suspect {
                part: sheet.parts[from].endpoint.clone(),
                reason: format!(
                    "the {} path to {} {seen}",
                    trial.pair.link, sheet.parts[to].endpoint
                ),
            });
        }
    }
    if not_repeated > 0 {
        notes.push(format!("{not_repeated} more pairs were slow beside others and were not tried alone: the network may be oversubscribed"));
    }
    (suspects, notes)
}
