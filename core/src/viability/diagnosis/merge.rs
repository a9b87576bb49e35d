//! One report for many nodes: what they say alike stands once, and the odd ones are named.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::cluster::{self, NodeSummary};
use super::{Diagnosis, Notes, Verdict, Viability, host_list};
use crate::Backend;
use crate::backend::host::Identity;

/// Past this many, nodes that each pass a check with details of their own share one line.
const MAX_LONE_VARIANTS: usize = 3;
const MAX_ODD_GROUPS: usize = 16;

/// What one process saw of its machine, for [`diagnose_cluster`]. Send it by any means.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeReport {
    summary: NodeSummary,
    diagnoses: Vec<Diagnosis>,
}

impl Viability {
    /// [`diagnose`](Self::diagnose), with what is needed to compare machines.
    #[track_caller]
    pub fn report<B: Backend>(&self, backend: &B) -> NodeReport {
        NodeReport {
            summary: NodeSummary::of(self, backend.host()),
            diagnoses: self.diagnose(backend),
        }
    }
}

/// The checks of all nodes as one list, then what shows only when they are compared. It takes a
/// report from every process: those of one node may each see a part of it.
pub fn diagnose_cluster(reports: impl IntoIterator<Item = NodeReport>) -> Vec<Diagnosis> {
    let nodes = by_node(reports);
    let mut notes = Notes::default();
    if let [only] = &nodes[..] {
        notes.0.clone_from(&only.diagnoses);
    } else {
        merge(&nodes, &mut notes);
    }
    let summaries: Vec<&NodeSummary> = nodes.iter().map(|node| &node.summary).collect();
    cluster::compare(&summaries, &mut notes);
    if nodes.len() > 1 {
        name_odd_nodes(&nodes, &mut notes);
    }
    notes.0
}

fn by_node(reports: impl IntoIterator<Item = NodeReport>) -> Vec<NodeReport> {
    let mut nodes: Vec<NodeReport> = Vec::new();
    let mut places = BTreeMap::new();
    for report in reports {
        let Identity { host_name, boot_id, shared_memory_mount, .. } =
            report.summary.identity.clone();
        let place = places.entry((host_name, boot_id, shared_memory_mount)).or_insert(nodes.len());
        let Some(node) = nodes.get_mut(*place) else {
            nodes.push(report);
            continue;
        };
        node.summary.add(report.summary);
        for diagnosis in report.diagnoses {
            if !node.diagnoses.contains(&diagnosis) {
                node.diagnoses.push(diagnosis);
            }
        }
    }
    nodes
}

fn names(nodes: &[NodeReport], chosen: &[usize]) -> String {
    host_list(chosen.iter().map(|&node| &*nodes[node].summary.identity.host_name))
}

/// One outcome of a check, and the nodes that had it.
type Variant<'a> = (&'a Diagnosis, Vec<usize>);

fn merge(nodes: &[NodeReport], notes: &mut Notes) {
    let mut subjects: Vec<BTreeMap<(Verdict, &str), Variant<'_>>> = Vec::new();
    let mut places = BTreeMap::new();
    for (node, report) in nodes.iter().enumerate() {
        for said in &report.diagnoses {
            let place = *places.entry(&said.subject).or_insert(subjects.len());
            subjects.resize_with(places.len(), BTreeMap::new);
            let variant = subjects[place].entry((said.verdict, &said.evidence));
            variant.or_insert((said, Vec::new())).1.push(node);
        }
    }
    let mut add = |said: &Diagnosis, on: &[usize], remark: String| {
        let on = match on.len() {
            2 if nodes.len() == 2 => "both nodes".to_owned(),
            count if count == nodes.len() => format!("all {count} nodes"),
            _ => names(nodes, on),
        };
        let evidence = format!("{on}: {}{remark}", said.evidence);
        notes.add(&said.subject, said.verdict, evidence, said.fix.as_deref());
    };
    for variants in subjects {
        let mut variants: Vec<Variant<'_>> = variants.into_values().collect();
        variants.sort_by_key(|(said, on)| (said.verdict, usize::MAX - on.len(), on[0]));
        let is_lone = |(said, on): &Variant<'_>| said.verdict == Verdict::Pass && on.len() == 1;
        let lone: Vec<usize> =
            variants.iter().filter(|it| is_lone(it)).map(|(_, on)| on[0]).collect();
        let distinct: Vec<usize> = BTreeSet::from_iter(lone).into_iter().collect();
        let mut folded = false;
        for variant @ (said, on) in &variants {
            if !is_lone(variant) || distinct.len() <= MAX_LONE_VARIANTS {
                add(said, on, String::new());
            } else if !std::mem::replace(&mut folded, true) {
                let remark = format!(" (on {}; the details differ by node)", names(nodes, on));
                add(said, &distinct, remark);
            }
        }
    }
}

/// What equal nodes have in common: which checks complain, and their versions, rates and MTUs.
fn traits(node: &NodeReport) -> BTreeSet<(&str, String)> {
    // Whether a GPU's link can be judged depends on its load, which makes no node odd.
    let outcomes = node.diagnoses.iter();
    let outcomes =
        outcomes.map(|said| (&*said.subject, format!("{:?}", said.verdict.max(Verdict::Unknown))));
    outcomes.chain(node.summary.traits()).collect()
}

fn name_odd_nodes(nodes: &[NodeReport], notes: &mut Notes) {
    let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (index, node) in nodes.iter().enumerate() {
        groups.entry(traits(node)).or_default().push(index);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    let complaints = |node: usize| {
        nodes[node].diagnoses.iter().filter(|said| said.verdict >= Verdict::Warn).count()
    };
    groups.sort_by_key(|(_, members)| {
        (usize::MAX - members.len(), complaints(members[0]), members[0])
    });
    let ((usual, members), odd) = groups.split_first().expect("there are several nodes");
    let usual_names = names(nodes, members);
    if odd.is_empty() {
        return notes.pass("nodes", format!("{} alike: {usual_names}", members.len()));
    }
    let describe = |(own, members): &(BTreeSet<(&str, String)>, Vec<usize>)| {
        let subjects: BTreeSet<&str> =
            own.symmetric_difference(usual).map(|&(subject, _)| subject).collect();
        format!("{} ({})", names(nodes, members), Vec::from_iter(subjects).join(", "))
    };
    let mut listed: Vec<String> = odd.iter().take(MAX_ODD_GROUPS).map(describe).collect();
    if odd.len() > MAX_ODD_GROUPS {
        listed.push(format!("and {} more kinds", odd.len() - MAX_ODD_GROUPS));
    }
    let evidence = format!("unlike {usual_names}: {}", listed.join("; "));
    notes.warn(
        "odd nodes",
        evidence,
        "see those checks, and make the nodes equal or leave the odd ones out",
    );
}
