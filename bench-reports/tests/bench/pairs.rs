//! `pairs` names the parts at fault, and nothing else.

use std::collections::BTreeSet;
use std::sync::mpsc;

use gdrkit_bench::bench::{Collector, Options, Place, Session, Simulation, What};
use gdrkit_bench::run_file::{Link, Measurement};
use gdrkit_sim::{Cluster, Fault, When};
use rstest::rstest;

use crate::common::{Folder, folder};
use crate::faulty;

/// Each suspect as its host, then its NIC, or else its GPU.
fn suspects(result: &Measurement) -> Vec<String> {
    let names = result.suspects.iter().map(|suspect| match (&suspect.part.nic, suspect.part.gpu) {
        (Some(nic), _) => format!("{} {nic}", suspect.part.host),
        (None, Some(gpu)) => format!("{} GPU {gpu}", suspect.part.host),
        (None, None) => suspect.part.host.clone(),
    });
    BTreeSet::from_iter(names).into_iter().collect()
}

#[rstest]
#[case("h100-ndr", 2, 8, 56)]
#[case("h100-ndr", 1, 8, 56)]
#[case("a100-hdr", 3, 8, 56)]
#[case("v100-edr", 2, 1, 56)]
#[case("pcie-roce", 5, 1, 0)]
fn a_healthy_cluster_is_covered_and_has_no_suspect(
    folder: Folder,
    #[case] preset: &str,
    #[case] nodes: usize,
    #[case] nics: usize,
    #[case] nvlink_pairs: usize,
) {
    let result = folder
        .run_file(0, &format!("bench pairs --sim {preset} --nodes {nodes}"))
        .results
        .remove(0);
    let over = |link| result.pairs.iter().filter(move |pair| pair.link == link);
    let senders = BTreeSet::from_iter(over(Link::Nic).map(|pair| pair.from));
    assert_eq!(senders, over(Link::Nic).map(|pair| pair.to).collect());
    assert_eq!((senders.len(), over(Link::NvLink).count()), (nodes * nics, nodes * nvlink_pairs));
    // No two pairs of a round share a link, so all are equally fast.
    let rates = result.pair_rates(Link::Nic);
    rates.iter().for_each(|&rate| crate::assert_near(rate, rates[0], 1.0));
}

#[rstest]
fn among_32_nodes_a_slow_nic_a_narrow_link_and_a_dead_node_are_named(folder: Folder) {
    let faults = [
        "node = 3, nic = 1, share = 0.5",
        "node = 17, nic_pcie = 6, share = 0.5",
        "node = 18, dead = true",
    ];
    folder.write("ours.toml", &faulty("h100-ndr", &faults));
    let result = folder
        .run_file(1, "bench pairs --sim ours.toml --nodes 32 --html report.html")
        .results
        .remove(0);
    assert_eq!(suspects(&result), ["node-17 mlx5_6", "node-18", "node-3 mlx5_1"]);
    for (host, cause) in [("node-3", "200 Gb/s"), ("node-17", "x8"), ("node-18", "dead")] {
        let suspect = result.suspects.iter().find(|suspect| suspect.part.host == host).unwrap();
        assert!(suspect.reason.contains(cause), "{suspect:?}");
        assert_eq!(suspect.part.pci.is_some(), cause != "dead");
    }
    assert!(folder.read("report.html").contains("node-17"));
}

#[rstest]
#[case::one_of_two_nodes(2, &["node = 1, nic = 2, share = 0.5"], &["node-1 mlx5_2"])]
#[case::on_a_single_node(1, &["node = 0, nic = 2, share = 0.5"], &["node-0 mlx5_2"])]
#[case::neighbours(4, &["node = 1, nic = 0, share = 0.5", "node = 2, nic = 0, share = 0.7"], &["node-1 mlx5_0", "node-2 mlx5_0"])]
#[case::on_both_sides_of_a_good_one(3, &["node = 0, nic = 0, share = 0.5", "node = 2, nic = 0, share = 0.5"], &["node-0 mlx5_0", "node-2 mlx5_0"])]
#[case::a_dead_nic(3, &["node = 2, nic = 7, dead = true"], &["node-2 mlx5_7"])]
#[case::a_narrow_gpu(3, &["node = 0, gpu_pcie = 4, share = 0.5"], &["node-0 mlx5_4"])]
#[case::slow_nvlinks(2, &["node = 1, nvlink = 5, share = 0.5"], &["node-1 GPU 5"])]
#[case::dead_nvlinks(2, &["node = 1, nvlink = 0, dead = true"], &["node-1 GPU 0"])]
#[case::a_slow_node(3, &["node = 1, share = 0.5"], &["node-1"])]
#[case::the_first_node_is_dead(3, &["node = 0, dead = true"], &["node-0"])]
fn only_the_parts_at_fault_are_named(
    folder: Folder,
    #[case] nodes: usize,
    #[case] faults: &[&str],
    #[case] named: &[&str],
) {
    folder.write("ours.toml", &faulty("h100-ndr", faults));
    let result = folder
        .run_file(1, &format!("bench pairs --sim ours.toml --nodes {nodes}"))
        .results
        .remove(0);
    assert_eq!(suspects(&result), named, "{:#?}", result.suspects);
}

#[rstest]
#[case::collisions(3, 1, 2)]
#[case::a_leaf_with_one_node(5, 4, 4)]
fn congestion_makes_no_suspect(
    folder: Folder,
    #[case] nodes: usize,
    #[case] per_leaf: usize,
    #[case] oversubscription: usize,
) {
    let network = format!(
        "[network]\nkind = 'fat-tree'\nrouting = 'ecmp'\nnodes_per_leaf = {per_leaf}\noversubscription = {oversubscription}\n"
    );
    folder.write("ours.toml", &(faulty("a100-hdr", &[]) + &network));
    folder.output(&format!("bench pairs --sim ours.toml --nodes {nodes}"));
}

#[rstest]
fn a_fault_of_every_node_is_one_error_and_makes_no_suspect(folder: Folder) {
    let result = folder.run_file(1, "bench pairs --sim a100-hdr --defect iommu").results.remove(0);
    assert!(result.suspects.is_empty() && result.points.is_empty(), "{:#?}", result.suspects);
    assert!(result.error.unwrap().contains("no pair works"));
}

#[test]
fn a_node_that_dies_during_the_run_is_named_and_the_rest_are_measured() {
    let simulation = Simulation {
        faults: vec![(Fault::Kill { rank: 8 }, When::call(8, "post_send", 30))],
        ..Simulation::new(Cluster::preset("a100-hdr").nodes(3))
    };
    let session = Session {
        benchmarks: vec![What::Pairs],
        options: Options::default(),
        place: Place::Simulator(simulation),
    };
    let (events, received) = mpsc::channel();
    session.run(&events);
    let mut collector = Collector::default();
    received.try_iter().for_each(|event| collector.apply(event));
    let result = &collector.run.results[0];
    assert_eq!((suspects(result), &result.error), (vec!["node-1".to_owned()], &None));
    assert!(result.pair_rates(Link::Nic).len() >= 16);
}
