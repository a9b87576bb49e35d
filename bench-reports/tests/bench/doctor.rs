//! `doctor` on simulated clusters, each with one thing wrong.

use gdrkit_bench::run_file::CheckStatus::{self, Fail, Pass, Warn};
use rstest::rstest;

use crate::common::{Folder, folder};
use crate::faulty;

#[rstest]
#[case("h100-ndr")]
#[case("a100-hdr --nodes 32")]
#[case("h100-ndr --defect no-peermem")]
#[case("h100-ndr --defect no-dmabuf")]
fn a_healthy_cluster_passes_every_check(folder: Folder, #[case] cluster: &str) {
    let run = folder.run_file(0, &format!("doctor --sim {cluster}"));
    assert!(
        run.simulated && run.checks.iter().all(|check| check.status == Pass),
        "{:#?}",
        run.checks
    );
    let viable =
        run.checks.iter().filter(|check| check.detail.contains("nodes: viable over mlx5_"));
    assert_eq!(viable.count(), 8);
}

#[rstest]
#[case::e01(
    "h100-ndr --defect no-peermem,no-dmabuf",
    Fail,
    "no peer-memory module",
    "modprobe nvidia-peermem"
)]
#[case::e02("h100-ndr --defect memlock=8M", Fail, "may lock 8 MiB", "ulimit -l")]
#[case::e03("h100-ndr --defect acs", Fail, "ReqRedir+", "setpci")]
#[case::e04("h100-ndr --defect iommu", Warn, "translated", "iommu=pt")]
#[case::e05("pcie-roce --defect routed --gid-index 1", Fail, "link-local", "GID index 3")]
#[case::e06("h100-ndr --defect mtu=1:1024", Warn, "1024 on node-1", "one MTU")]
#[case::e07("h100-ndr --defect bar1=256M", Warn, "256 MiB", "in pieces")]
#[case::e08("h100-ndr --defect ethernet-port=1:0", Warn, "Ethernet on mlx5_0", "one kind")]
#[case::e09("h100-ndr --defect same-host-name", Warn, "boot ids differ", "own host name")]
#[case::e09_containers(
    "h100-ndr --nodes 1 --defect containers",
    Warn,
    "mounts differ",
    "--ipc=host"
)]
#[case::e10("h100-ndr --defect device-nodes=0", Fail, "uverbs3 is missing", "--device")]
#[case::e10_in_part("h100-ndr --defect device-nodes=2", Warn, "uverbs2 is missing", "--device")]
#[case::e11("h100-ndr --defect no-providers", Fail, "libmlx5", "ibverbs-providers")]
#[case::no_library("h100-ndr --defect no-verbs", Fail, "lists 8 RDMA NICs", "libibverbs1")]
#[case::no_cuda("h100-ndr --defect no-cuda", Fail, "libcuda.so.1", "--gpus all")]
fn each_mistake_is_named_with_its_fix(
    folder: Folder,
    #[case] cluster: &str,
    #[case] status: CheckStatus,
    #[case] evidence: &str,
    #[case] fix: &str,
) {
    let run = folder.run_file(i32::from(status == Fail), &format!("doctor --sim {cluster}"));
    let found =
        run.checks.iter().find(|check| check.status == status && check.detail.contains(evidence));
    let found = found.unwrap_or_else(|| panic!("{:#?}", run.checks));
    assert!(found.fix.as_ref().unwrap().contains(fix), "{found:?}");
}

#[rstest]
fn equal_nodes_are_grouped_and_the_odd_and_absent_ones_listed(folder: Folder) {
    let faults = [
        "node = 0, dead = true",
        "node = 3, nic = 1, share = 0.5",
        "node = 9, gpu_pcie = 6, share = 0.5",
    ];
    folder.write("ours.toml", &faulty("h100-ndr", &faults));
    let run = folder.run_file(1, "doctor --sim ours.toml --nodes 16 --html report.html");
    let detail = |name| &run.checks.iter().find(|check| check.name == name).unwrap().detail;
    assert_eq!(detail("ranks"), "no answer from node-0");
    assert_eq!(
        detail("odd nodes"),
        "unlike node-[1-2,4-8,10-15]: node-3 (mlx5_1, port rates); node-9 (GPU 6 PCIe link)"
    );
    assert!(folder.read("report.html").contains("odd nodes"));
}
