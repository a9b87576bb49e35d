//! Several described machines in one report.

use proptest::prelude::*;
use rstest::rstest;

use super::Edit;
use super::machine::{Machine, gid};
use crate::backend::verbs::GidKind;
use crate::viability::{Diagnosis, Verdict, diagnose_cluster, host_list};

fn node(index: usize) -> Machine {
    Machine::with(|m| {
        (m.identity.host_name, m.identity.boot_id) = (format!("n{index}"), index.to_string())
    })
}

fn complaints(all: &[Diagnosis]) -> Vec<(&str, &str)> {
    let complaints = all.iter().filter(|said| said.verdict != Verdict::Pass);
    complaints.map(|said| (&*said.subject, &*said.evidence)).collect()
}

#[rstest]
#[case::e06(|m: &mut Machine| m.ports.iter_mut().for_each(|port| port.info.mtu_bytes = 1024), "1024 on n1 mlx5_0")]
#[case::e08(|m: &mut Machine| { m.make_roce(0); m.make_roce(1) }, "Ethernet (RoCE v2, IPv4) on n1")]
#[case::e09(|m: &mut Machine| m.identity.host_name = "n0".into(), "boot ids differ (0 and 1)")]
#[case::e09_containers(
    |m: &mut Machine| {
        m.identity = node(0).identity;
        m.identity.shared_memory_mount = 7;
    },
    "/dev/shm mounts differ"
)]
#[case::driver(|m: &mut Machine| m.facts.gpu_driver_version = Some("570.2".into()), "580.1 on n0; 570.2 on n1")]
#[case::kernel(|m: &mut Machine| m.facts.kernel_release = Some("5.4".into()), "unlike n0: n1 (kernel)")]
fn nodes_are_compared(#[case] edit: Edit, #[case] evidence: &str) {
    let mut second = node(1);
    edit(&mut second);
    let all = diagnose_cluster([node(0).report(), second.report()]);
    let complaints = complaints(&all);
    assert!(complaints.iter().any(|(_, said)| said.contains(evidence)), "{complaints:#?}");
}

#[test]
fn equal_nodes_take_no_more_lines_than_two_even_with_addresses_of_their_own() {
    let report = |index: usize| {
        let mut machine = node(index);
        for nic in 0..2 {
            machine.make_roce(nic);
            machine.ports[nic].gids[3] =
                gid(3, GidKind::RoceV2, &format!("::ffff:10.0.{nic}.{index}"));
        }
        machine.report()
    };
    let (two, many) = (diagnose_cluster((0..2).map(report)), diagnose_cluster((0..32).map(report)));
    assert_eq!((complaints(&two), complaints(&many)), (vec![], vec![]));
    assert!(many.len() <= two.len());
    assert_eq!(many.last().unwrap().evidence, "32 alike: n[0-31]");
}

#[test]
fn the_odd_nodes_are_named_with_what_differs() {
    let mut machines: Vec<Machine> = (0..8).map(node).collect();
    machines[0].nic_pci(1).link.as_mut().unwrap().lanes = 8;
    machines[5].facts.gpus[0].bar1_bytes = Some(256 << 20);
    machines[6].facts.gpus[0].bar1_bytes = Some(256 << 20);
    let all = diagnose_cluster(machines.iter().map(Machine::report));
    let [link, bar1, odd] = complaints(&all)[..] else {
        panic!("{all:#?}");
    };
    assert!(link.1.starts_with("n0: ") && bar1.1.starts_with("n[5-6]: "), "{link:?} {bar1:?}");
    assert_eq!(odd.1, "unlike n[1-4,7]: n[5-6] (GPU 0 BAR1); n0 (mlx5_1 PCIe link)");
}

#[test]
fn the_ranks_of_one_node_count_once() {
    let of_one = diagnose_cluster([node(0).report()]);
    assert_eq!(diagnose_cluster(vec![node(0).report(); 8]), of_one);
}

/// The names that a host list stands for.
fn expand(list: &str) -> Vec<String> {
    let Some((stem, ranges)) = list.trim_end_matches(']').split_once('[') else {
        return vec![list.to_owned()];
    };
    let names = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (numbers, width) = (first.parse::<u32>().unwrap()..=last.parse().unwrap(), first.len());
        numbers.map(move |number| format!("{stem}{number:0width$}"))
    };
    ranges.split(',').flat_map(names).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_host_list_stands_for_exactly_its_names(names in prop::collection::btree_set("gpu-0?[0-9]{1,2}", 1..80)) {
        let mut expanded = expand(&host_list(names.iter().map(String::as_str)));
        expanded.sort();
        prop_assert_eq!(expanded, Vec::from_iter(names));
    }
}
