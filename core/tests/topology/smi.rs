use gdrkit::topology::{Device, PathType, Topology, VertexKind};
use proptest::prelude::*;
use rstest::rstest;

use crate::sysfs::machine;
use crate::{assert_refused, fixed_seed, nic_names, nic_paths};

const MATRIX: &str = "\
\tGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV4\tSYS\tPXB\tSYS\t0-15,32-47\t0\t\tN/A
GPU1\tNV4\t X \tSYS\tNODE\tSYS\t\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\tPHB\t16-31\t1\t\tN/A
NIC0\tPXB\tNODE\tSYS\t X \tSYS\t\t\t\t
NIC1\tSYS\tSYS\tPHB\tSYS\t X \t\t\t\t

Legend:

  X    = Self

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_bond_0
";

fn underlined(escape: &str) -> String {
    let text = MATRIX.replacen("GPU0", &format!("{escape}[4mGPU0"), 1);
    text.replacen("ID", &format!("ID{escape}[0m"), 1)
}

fn prefixed(prefix: &str) -> String {
    MATRIX.lines().map(|line| format!("{prefix}{line}\n")).collect()
}

/// The matrix that `nvidia-smi` would print for a machine.
fn print(topology: &Topology) -> String {
    let mut text: String = topology.devices().map(|at| format!("\t{at}")).collect();
    for from in topology.devices() {
        text += &format!("\n{from}");
        for to in topology.devices() {
            text += &format!("\t{}", topology.path(from, to)).replace("LOC", "X");
        }
    }
    text
}

#[test]
fn a_matrix_gives_names_paths_and_numa_nodes() {
    let topology = Topology::parse(MATRIX).unwrap();
    assert_eq!(nic_names(&topology), ["mlx5_0", "mlx5_bond_0"]);
    assert_eq!([0, 1, 2].map(|gpu| nic_paths(&topology, gpu)), ["PXB SYS", "NODE SYS", "SYS PHB"]);
    assert_eq!((topology.nvlinks(0, 1), topology.nvlinks(0, 2)), (4, 0));
    let numa_nodes: Vec<_> = topology.gpus().iter().map(|gpu| gpu.numa_node).collect();
    assert_eq!(numa_nodes, [Some(0), Some(0), Some(1)]);
}

#[rstest]
#[case::piped(underlined("\x1b"))]
#[case::escape_lost(underlined(""))]
#[case::escape_replaced(underlined("\u{fffd}"))]
#[case::escape_spelled(underlined("^["))]
#[case::escape_quoted(underlined("\\x1b"))]
#[case::windows(format!("\u{feff}{}", MATRIX.replace('\n', "\r\n")))]
#[case::spaces(MATRIX.replace('\t', "   "))]
#[case::no_break_spaces(MATRIX.replace('\t', "\u{a0} "))]
#[case::markdown(MATRIX.replace('\t', " | ").replacen('\n', "\n|---|---|\n", 1))]
#[case::one_line(MATRIX.replace('\n', "\r"))]
#[case::blank_rows(MATRIX.replace('\n', "\n\n"))]
#[case::wrapped(MATRIX.replace("\tNIC1", "\nNIC1").replace("PXB\tSYS", "PXB\nSYS"))]
#[case::lower_case(MATRIX.to_lowercase())]
#[case::old_word_for_sys(MATRIX.replace("SYS", "SOC"))]
#[case::from_srun(prefixed("0: "))]
#[case::in_a_log(prefixed("[2026-01-01 10:00:00] INFO "))]
#[case::below_a_prompt(format!("GPU0 is slow\n$ nvidia-smi topo -m\n{MATRIX}$ exit"))]
#[case::below_peer_status(format!("GPU0 GPU1\nGPU0 X OK\nGPU1 OK X\n\nLegend:\n{MATRIX}"))]
#[case::of_two_nodes(MATRIX.to_owned() + &MATRIX.replace("mlx5", "other"))]
fn a_matrix_reads_the_same_however_it_was_pasted(#[case] text: String) {
    assert_eq!(Topology::parse(&text), Topology::parse(MATRIX));
}

#[test]
fn the_rows_of_the_gpus_are_enough() {
    let rows: Vec<&str> = MATRIX.lines().filter(|line| !line.starts_with("NIC")).collect();
    let topology = Topology::parse(&rows.join("\n")).unwrap();
    assert_eq!(print(&topology), print(&Topology::parse(MATRIX).unwrap()));
    assert!(topology.notes()[0].contains("rows are missing"));
}

#[rstest]
#[case::nvswitch(8, "NV12", 12)]
#[case::four_meshed(4, "NV6", 0)]
#[case::bridged_pair(2, "NV12", 0)]
fn nvswitches_are_inferred_where_direct_links_could_not_suffice(
    #[case] gpus: usize,
    #[case] cell: &str,
    #[case] to_switches: u32,
) {
    let text = print(&machine(&vec![[0; 4]; gpus], &[])).replace("PIX", cell);
    let topology = Topology::parse(&text).unwrap();
    assert_eq!(topology.gpus()[1].nvswitch_links, to_switches);
    assert_eq!(format!("NV{}", topology.nvlinks(0, 1)), cell);
}

#[rstest]
#[case(
    "PHB\t16",
    "PHX\t16",
    "line 4: expected X, NV#, PIX, PXB, PHB, NODE or SYS from GPU2 to NIC1"
)]
#[case("NIC0\tPXB\tNODE\tSYS\t X \tSYS", "NIC0\tPXB", "line 5: the row of NIC0 has 1 cells")]
#[case("GPU1\tNV4", "GPU1\tSYS\tNV4", "line 3: the row of GPU1 has 6 cells")]
#[case("NIC0\tPXB", "NIC0\tPIX", "line 5: NIC0 to GPU0 is PIX, but the row of GPU0 says otherwise")]
#[case("GPU1\tNV4\t X ", "GPU1\tNV4\tPIX", "line 3: GPU1 to GPU1 is PIX, but X must")]
#[case("GPU0\t X ", "GPU0\tSYS", "line 2: GPU0 to GPU0 is SYS, but X must")]
#[case("NIC1\tSYS\tSYS\tPHB\tSYS\t X ", "", "line 5: the row of NIC1 should follow")]
#[case("\tNIC1\tCPU", "\tNIC0\tCPU", "line 1: the header names NIC0 twice")]
#[case("\tGPU0\tGPU1", "", "line 2: the matrix has no header")]
fn a_broken_matrix_is_refused_with_its_line(
    #[case] good: &str,
    #[case] bad: &str,
    #[case] reason: &str,
) {
    assert_refused(&MATRIX.replacen(good, bad, 1), reason);
}

#[test]
fn a_matrix_that_is_cut_before_the_last_gpus_row_is_refused() {
    for end in 0..MATRIX.find("\t16-31").unwrap() {
        assert!(Topology::parse(&MATRIX[..end]).is_err(), "{end}");
    }
}

proptest! {
    #![proptest_config(fixed_seed())]

    /// The simulator routes along the tree, so it must agree with the matrix.
    #[test]
    fn the_inferred_tree_has_the_paths_of_the_machine(
        gpus in prop::collection::vec([0..2_u8, 0..2, 0..2, 0..2], 1..8),
        nics in prop::collection::vec([0..2_u8, 0..2, 0..2, 0..2], 0..8),
    ) {
        let machine = machine(&gpus, &nics);
        let read = Topology::parse(&print(&machine)).unwrap();
        let pairs = read.devices().flat_map(|a| read.devices().map(move |b| (a, b)));
        for (a, b) in pairs.filter(|(a, b): &(Device, Device)| a != b) {
            let meeting = read.meeting_point(read.slot(a), read.slot(b));
            let shares_parent = [a, b].map(|at| read.vertices()[read.slot(at)].parent) == [meeting; 2];
            let by_tree = match meeting.map(|at| read.vertices()[at].kind) {
                None => PathType::Sys,
                Some(VertexKind::NumaNode(_)) => PathType::Node,
                Some(VertexKind::HostBridge) => PathType::Phb,
                Some(_) if shares_parent => PathType::Pix,
                Some(_) => PathType::Pxb,
            };
            prop_assert_eq!(by_tree, machine.path(a, b));
        }
    }

    #[test]
    fn no_edit_of_a_matrix_panics(at in 0..MATRIX.len(), length in 0..12_usize, text in "[ \nXGPUNV0-9é\\[]{0,6}") {
        let mut edited = MATRIX.to_owned();
        edited.replace_range(at..(at + length).min(MATRIX.len()), &text);
        if let Ok(topology) = Topology::parse(&edited) {
            prop_assert_eq!(topology.match_nics(|_| true).len(), topology.gpus().len());
        }
    }
}
