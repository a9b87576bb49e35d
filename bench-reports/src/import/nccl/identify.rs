//! Which collective a table is of, and on how many ranks and nodes.
//!
//! Only recent releases print the program's name, and people trim the list of ranks. The figures
//! tell most of it: what `count` covers, whether there is a root or a reduction, which half is
//! checked, and busbw over algbw.

use std::collections::{BTreeMap, BTreeSet};

use super::row::{Layout, Row};
use crate::import::cells;

/// Each program without `_perf` and its underscores, and our name for it. One that contains
/// another comes first.
const PROGRAMS: [(&str, &str); 10] = [
    ("allreduce", "all-reduce"),
    ("allgather", "all-gather"),
    ("reducescatter", "reduce-scatter"),
    ("alltoall", "all-to-all"),
    ("broadcast", "broadcast"),
    ("sendrecv", "sendrecv"),
    ("hypercube", "hypercube"),
    ("reduce", "reduce"),
    ("gather", "gather"),
    ("scatter", "scatter"),
];

/// The collective that a word such as `./build/all_reduce_perf` runs.
pub fn program(word: &str) -> Option<&'static str> {
    let file = word.rsplit('/').next()?.to_ascii_lowercase();
    let stem = file.trim_end_matches("_mpi").strip_suffix("_perf")?.replace('_', "");
    PROGRAMS.iter().find(|program| program.0 == stem).map(|program| program.1)
}

/// The collective that the lines around a table name.
#[derive(Clone, Copy, Default)]
pub struct Named {
    pub by_itself: Option<&'static str>,
    pub by_command: Option<&'static str>,
}

/// Where the ranks ran, as far as the log says.
#[derive(Default)]
pub struct Placement {
    /// Each rank's host and GPU.
    ranks: BTreeMap<u32, (String, u32)>,
    /// The number of ranks, where NCCL logged it.
    logged_size: Option<u32>,
}

impl Placement {
    pub fn add(&mut self, rank: &str, host: &str, gpu: &str) {
        if let (Ok(rank), Ok(gpu)) = (rank.parse(), gpu.parse()) {
            self.ranks.entry(rank).or_insert_with(|| (host.to_owned(), gpu));
        }
    }

    /// Reads `host:pid:tid [gpu] NCCL INFO comm ... rank 3 nranks 16 cudaDev 3 ...`.
    pub fn read_log_line(&mut self, row: &[&str]) {
        let fields = ["rank", "nranks", "cudaDev"].map(|word| cells::after(row, word));
        if let [Some(rank), Some(size), Some(gpu)] = fields {
            self.logged_size = size.parse().ok();
            self.add(rank, row[0].rsplit(':').nth(2).unwrap_or_default(), gpu);
        }
    }

    /// The hosts, in a few words.
    pub fn hosts(&self) -> Option<String> {
        let hosts: Vec<&str> = self.host_set().into_iter().collect();
        match hosts[..] {
            [] => None,
            [first, _, _, _, .., last] => Some(format!("{first} to {last}")),
            _ => Some(hosts.join(", ")),
        }
    }

    fn host_set(&self) -> BTreeSet<&str> {
        self.ranks.values().map(|(host, _)| host.as_str()).collect()
    }

    fn size(&self) -> Option<u32> {
        let listed = self.ranks.keys().last().and_then(|last| last.checked_add(1));
        self.logged_size.or(listed)
    }

    /// The number of nodes, and whether that is more than the log says outright.
    fn nodes(&self, ranks: u32) -> Option<(u32, bool)> {
        if ranks > 0 && self.ranks.len() == ranks as usize {
            return Some((self.host_set().len() as u32, false));
        }
        self.size().filter(|&size| size == ranks)?;
        let per_node = self.ranks.get(&ranks.checked_sub(1)?)?.1.checked_add(1)?;
        let is_regular = self.ranks.iter().all(|(rank, (_, gpu))| rank % per_node == *gpu);
        (is_regular && per_node > 1).then_some((ranks / per_node, true))
    }
}

pub struct Identity {
    pub name: String,
    /// 0 if nothing tells.
    pub ranks: u32,
    pub nodes: Option<u32>,
    pub assumptions: Vec<String>,
}

/// Identifies a table of at least one row, each above 0 bytes.
pub fn test(
    rows: &[&Row],
    layout: &Layout,
    named: Named,
    placement: &Placement,
    label: &str,
) -> Identity {
    let largest = rows.iter().max_by_key(|row| row.bytes).expect("a table has rows");
    let shares = largest.shares().and_then(|shares| u32::try_from(shares).ok());
    let shares = shares.filter(|&shares| shares > 1);
    let mut assumptions = Vec::new();

    let possible = candidates(largest, layout, shares.is_some(), placement.size());
    // A script may list its commands far from their output, so one counts only if it fits.
    let fits = |name: &&str| {
        possible.contains(name) || *name == "hypercube" || placement.size() == Some(1)
    };
    let name = match (named.by_itself.or(named.by_command.filter(fits)), possible) {
        (Some(name), _) | (None, &[name]) => name.to_owned(),
        _ => match named_in(label).filter(|name| possible.contains(name)) {
            Some(name) => {
                assumptions.push(format!("{name}, because the file's name says so"));
                name.to_owned()
            }
            None => {
                assumptions.push(format!(
                    "an nccl-tests table could be of {}: put the program's name in the file's \
                     name, or its command in a line above the table",
                    possible.join(" or ")
                ));
                possible.join("-or-")
            }
        },
    };
    let by_factor = || all_reduce_ranks(rows).filter(|_| name == "all-reduce");
    let ranks = shares.or_else(by_factor).or(placement.size()).unwrap_or(0);
    let nodes = placement.nodes(ranks);
    if let Some((nodes, true)) = nodes {
        assumptions.push(format!("{nodes} equal nodes, from a list of ranks that has gaps"));
    }
    Identity { name, ranks, nodes: nodes.map(|(nodes, _)| nodes), assumptions }
}

/// The collectives that print such a row.
fn candidates(
    row: &Row,
    layout: &Layout,
    is_shared: bool,
    ranks: Option<u32>,
) -> &'static [&'static str] {
    // All-to-all and sendrecv are never checked in place.
    let checked_in_place =
        (row.out_of_place.check.and(row.in_place)).map(|half| half.check.is_some());
    let (algbw, busbw) = (row.out_of_place.algbw, row.out_of_place.busbw);
    match (is_shared, row.op.is_some(), row.root.is_some()) {
        (true, true, _) => &["reduce-scatter"],
        (true, false, true) => &["gather", "scatter"],
        (true, false, false) => match checked_in_place {
            _ if !layout.has_op => &["all-gather"],
            _ if layout.has_deviation => &["all-to-all"],
            Some(true) => &["all-gather"],
            Some(false) => &["all-to-all"],
            None => &["all-gather", "all-to-all"],
        },
        (false, true, true) => &["reduce"],
        (false, false, true) => &["broadcast"],
        (false, false, false) => &["sendrecv"],
        (false, true, false) => match checked_in_place {
            _ if !algbw.agrees_with(busbw) => &["all-reduce"],
            Some(true) => &["all-reduce"],
            Some(false) => &["sendrecv"],
            None if algbw.value > 0.1 && ranks.is_some_and(|ranks| ranks > 2) => &["sendrecv"],
            None => &["all-reduce", "sendrecv"],
        },
    }
}

fn named_in(label: &str) -> Option<&'static str> {
    let letters = label.to_ascii_lowercase().replace(['_', '-', ' '], "");
    let program = PROGRAMS.iter().find(|program| letters.contains(program.0))?;
    Some(program.1)
}

/// The one n for which busbw / algbw is 2(n-1)/n in every row, if rounding leaves only one.
fn all_reduce_ranks(rows: &[&Row]) -> Option<u32> {
    let halves = rows.iter().flat_map(|row| [Some(row.out_of_place), row.in_place]);
    let (mut low, mut high) = (0.0f64, 2.0f64);
    for half in halves.flatten().filter(|half| half.algbw.low() > 0.0) {
        low = low.max(half.busbw.low() / half.algbw.high());
        high = high.min(half.busbw.high() / half.algbw.low());
    }
    let (fewest, most) = ((2.0 / (2.0 - low)).ceil(), (2.0 / (2.0 - high)).floor());
    (fewest == most && fewest >= 1.0).then_some(fewest as u32)
}
