//! Which pairs to measure, and which of them at the same time.

use std::collections::{BTreeMap, BTreeSet};

use super::blame::Standing;
use super::inventory::Shared;
use super::sheet::Sheet;
use crate::run_file::Link;

/// Each repeat has the whole network to itself, so their number is bounded.
const MAX_REPEATS: usize = 256;

/// One direction between two parts of the [`Sheet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planned {
    pub from: usize,
    pub to: usize,
    pub link: Link,
    /// Whether no other pair may run beside it.
    pub alone: bool,
}

impl Planned {
    fn alone(self) -> Self {
        Self { alone: true, ..self }
    }
}

fn both_ways(a: usize, b: usize) -> impl Iterator<Item = Planned> {
    let directions = [(a, b), (b, a)].into_iter().take(if a == b { 1 } else { 2 });
    directions.map(|(from, to)| Planned { from, to, link: Link::Nic, alone: false })
}

/// The ports of one name form a ring over the nodes, since some fabrics join only those. Ports with
/// no namesake form one more ring, and a port that is all alone talks to itself.
pub fn nic_pairs(sheet: &Sheet) -> Vec<Planned> {
    let mut rings: BTreeMap<(&str, Option<&str>), Vec<usize>> = BTreeMap::new();
    let usable = || sheet.ports().filter(|(_, port)| port.fault.is_none());
    for (index, port) in usable() {
        rings.entry((&port.protocol, Some(&port.name))).or_default().push(index);
    }
    for (index, port) in usable() {
        let own = (&*port.protocol, Some(&*port.name));
        if rings[&own].len() == 1 {
            rings.remove(&own);
            rings.entry((&port.protocol, None)).or_default().push(index);
        }
    }
    let mut pairs = Vec::new();
    for ring in rings.values() {
        let edges = if ring.len() == 2 { 1 } else { ring.len() };
        // Every other edge first, so that they fill whole rounds.
        for edge in (0..edges).step_by(2).chain((1..edges).step_by(2)) {
            pairs.extend(both_ways(ring[edge], ring[(edge + 1) % ring.len()]));
        }
    }
    pairs
}

pub fn nvlink_pairs(sheet: &Sheet) -> Vec<Planned> {
    let pair = |&(from, to)| Planned { from, to, link: Link::NvLink, alone: false };
    sheet.nvlinks.keys().map(pair).collect()
}

/// The ports that have shown that they would not hold `part` back.
fn good_partners<'a>(
    sheet: &'a Sheet,
    standing: &'a Standing,
    part: usize,
) -> impl Iterator<Item = usize> + 'a {
    let protocol = sheet.parts[part].port.as_ref().map(|port| &port.protocol);
    let good = sheet.ports().filter(move |&(partner, port)| {
        Some(&port.protocol) == protocol && standing.can_vouch_for(partner, part)
    });
    good.map(|(partner, _)| partner)
}

/// Each port that has not yet done well, with a good one that it has not met.
pub fn second_opinions(sheet: &Sheet) -> Vec<Planned> {
    let standing = Standing::of(sheet);
    let usable = sheet.ports().filter(|(_, port)| port.fault.is_none());
    let mut calls = vec![0; sheet.parts.len()];
    let mut pairs = Vec::new();
    for (doubtful, _) in usable.filter(|&(part, _)| standing.is_doubtful(part)) {
        let strangers = good_partners(sheet, &standing, doubtful)
            .filter(|&partner| !sheet.trials.contains_key(&(doubtful, partner)));
        let best = strangers.min_by_key(|&partner| {
            let same_node = sheet.parts[partner].node == sheet.parts[doubtful].node;
            (same_node, !sheet.are_namesakes(doubtful, partner), calls[partner])
        });
        if let Some(partner) = best {
            calls[partner] += 1;
            pairs.extend(both_ways(doubtful, partner));
        }
    }
    pairs
}

/// The ports that are slow for no visible reason, with nothing else running, since other pairs may
/// have filled the switches' uplinks. Each meets the nearest good namesake and a good port of its
/// own node: on rails the one shares its leaf, and in a fat tree the other.
pub fn last_chances(sheet: &Sheet) -> Vec<Planned> {
    let standing = Standing::of(sheet);
    let mut pairs = Vec::new();
    for slow in standing.slow_in_company().take(MAX_REPEATS / 4) {
        let good = || good_partners(sheet, &standing, slow);
        let distance =
            |&partner: &usize| sheet.parts[partner].node.abs_diff(sheet.parts[slow].node);
        let namesake =
            good().filter(|&partner| sheet.are_namesakes(slow, partner)).min_by_key(distance);
        let partners =
            BTreeSet::from_iter([namesake, good().min_by_key(distance)].into_iter().flatten());
        pairs.extend(
            partners.into_iter().flat_map(|partner| both_ways(slow, partner)).map(Planned::alone),
        );
    }
    pairs
}

/// The slow pairs that neither end explains, once more with nothing else running: the slowest first.
pub fn repeats(sheet: &Sheet) -> Vec<Planned> {
    let standing = Standing::of(sheet);
    let mut slow: Vec<_> = standing.unexplained().collect();
    slow.sort_by(|a, b| a.0.rate().total_cmp(&b.0.rate()));
    let untried = slow.iter().filter(|(trial, _)| !trial.pair.alone);
    let alone = untried.map(|(trial, _)| trial.pair.alone());
    alone.take(MAX_REPEATS).collect()
}

/// Puts each pair in the first round in which nothing that it uses is taken.
pub fn rounds(sheet: &Sheet, pairs: Vec<Planned>) -> Vec<Vec<Planned>> {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Claim<'a> {
        Part(usize),
        InNode(usize, &'a Shared),
        Everything,
    }
    let claims_of = |index: usize| {
        let part = &sheet.parts[index];
        let links = part.port.iter().flat_map(|port| &port.uses);
        links.map(|shared| Claim::InNode(part.node, shared)).chain([Claim::Part(index)])
    };
    let mut rounds: Vec<(BTreeSet<Claim<'_>>, Vec<Planned>)> = Vec::new();
    for pair in pairs {
        let mut claims: Vec<Claim<'_>> = claims_of(pair.from).chain(claims_of(pair.to)).collect();
        claims.extend(pair.alone.then_some(Claim::Everything));
        let fits = |(taken, others): &(BTreeSet<Claim<'_>>, Vec<Planned>)| {
            others[0].link == pair.link && !claims.iter().any(|claim| taken.contains(claim))
        };
        let index = rounds.iter().position(fits).unwrap_or_else(|| {
            rounds.push(Default::default());
            rounds.len() - 1
        });
        rounds[index].0.extend(claims);
        rounds[index].1.push(pair);
    }
    rounds.into_iter().map(|(_, pairs)| pairs).collect()
}
