use gdrkit::topology::{Topology, TopologyBuilder};
use proptest::prelude::*;
use rstest::rstest;

use crate::fixed_seed;
use crate::sysfs::machine;

const HERE: [u8; 4] = [0, 0, 0, 0];
const NEXT_SWITCH: [u8; 4] = [0, 0, 1, 0];
const OTHER_BRIDGE: [u8; 4] = [0, 1, 0, 0];
const OTHER_SOCKET: [u8; 4] = [1, 0, 0, 0];

#[rstest]
#[case::nearest(&[HERE, OTHER_SOCKET], &[OTHER_SOCKET, NEXT_SWITCH, HERE], &[2, 0])]
#[case::equal_nics(&[HERE; 4], &[HERE; 2], &[0, 1, 0, 1])]
#[case::a_far_gpu_leaves_a_near_ones_nic(&[OTHER_BRIDGE, HERE], &[HERE, NEXT_SWITCH], &[1, 0])]
fn each_gpu_gets_a_nearest_nic(
    #[case] gpus: &[[u8; 4]],
    #[case] nics: &[[u8; 4]],
    #[case] expected: &[usize],
) {
    let matched: Vec<usize> =
        machine(gpus, nics).match_nics(|_| true).into_iter().flatten().collect();
    assert_eq!(matched, expected);
}

#[test]
fn a_nic_that_is_not_usable_never_wins() {
    let topology = machine(&[HERE], &[HERE, OTHER_SOCKET]);
    assert_eq!(topology.match_nics(|nic| nic != 0), [Some(1)]);
    assert_eq!(topology.match_nics(|_| false), [None]);
}

#[test]
fn of_equally_near_nics_only_the_fastest_are_rails() {
    let mut builder = TopologyBuilder::from(machine(&[HERE], &[HERE; 3]));
    for (nic, rate) in [25.0, 400.0, 400.0].into_iter().enumerate() {
        builder.nic_mut(nic).gbit_per_s = Some(rate);
    }
    assert_eq!(builder.build().nearest_nics(0, |_| true), [1, 2]);
}

#[test]
fn two_gpus_take_two_cards_rather_than_both_ports_of_one() {
    let card = |bus| format!("<pci busid='{bus}'><nic><net/><net/></nic></pci>");
    let gpus = "<pci class='0x03'/>".repeat(2);
    let text = format!("<system><cpu>{gpus}{}{}</cpu></system>", card(1), card(2));
    assert_eq!(Topology::parse(&text).unwrap().match_nics(|_| true), [Some(0), Some(2)]);
}

#[rstest]
#[case(&["mlx5_1", "mlx5_0:1"], Ok(vec![1, 0]))]
#[case(&["mlx5_1"], Ok(vec![1, 1]))]
#[case(&["mlx5_0"; 3], Err("3 NIC names were given for 2 GPUs"))]
#[case(&["mlx5_0:2"], Err("no NIC is named `mlx5_0:2`: this machine has [mlx5_0, mlx5_1]"))]
fn an_explicit_choice_wins_or_is_refused(
    #[case] names: &[&str],
    #[case] expected: Result<Vec<usize>, &str>,
) {
    match (machine(&[HERE; 2], &[HERE; 2]).match_named_nics(names), expected) {
        (Err(error), Err(reason)) => assert!(error.to_string().starts_with(reason), "{error}"),
        (found, expected) => assert_eq!(found.ok(), expected.ok()),
    }
}

proptest! {
    #![proptest_config(fixed_seed())]

    #[test]
    fn no_gpu_could_move_to_a_nearer_or_emptier_nic(
        gpus in prop::collection::vec([0..2_u8, 0..2, 0..2, 0..2], 1..16),
        nics in prop::collection::vec([0..2_u8, 0..2, 0..2, 0..2], 1..8),
    ) {
        let topology = machine(&gpus, &nics);
        let matched: Vec<usize> = topology.match_nics(|_| true).into_iter().flatten().collect();
        prop_assert_eq!(matched.len(), gpus.len());
        let users = |nic| matched.iter().filter(|&&at| at == nic).count();
        for (gpu, &nic) in matched.iter().enumerate() {
            for other in 0..nics.len() {
                let (own, theirs) = (topology.gpu_nic_path(gpu, nic), topology.gpu_nic_path(gpu, other));
                prop_assert!(own < theirs || (own == theirs && users(nic) <= users(other) + 1));
            }
        }
    }
}
