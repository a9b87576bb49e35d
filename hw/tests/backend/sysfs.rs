//! Topology and facts, read from a made-up machine.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;

use gdrkit::backend::host::{DeviceNodeState, Iommu, MachineFacts, Memlock, PcieLink};
use gdrkit::prelude::*;
use gdrkit::topology::{PathType, Topology};
use gdrkit_hw::Hardware;
use rstest::{fixture, rstest};
use tempfile::TempDir;

const ROOT_PORT: &str = "sys/devices/pci0000:10/0000:10:01.0";
const GPU: &str = "sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0";
const NEAR_NIC: &str = "sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:04.0/0000:14:00.0";
const FAR_NIC: &str = "sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0";

struct Tree(TempDir);

impl Tree {
    fn file(&self, path: impl AsRef<str>, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(path.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn link(&self, path: impl AsRef<str>, target: &str) {
        let path = self.0.path().join(path.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(self.0.path().join(target), path).unwrap();
    }

    fn function(&self, path: &str, (vendor, class): (&str, &str), numa_node: i32) {
        for (name, value) in [
            ("vendor", vendor),
            ("class", class),
            ("numa_node", &numa_node.to_string()),
            ("max_link_speed", "32.0 GT/s PCIe"),
            ("max_link_width", "16"),
            ("current_link_speed", "32.0 GT/s PCIe"),
            ("current_link_width", "16"),
        ] {
            self.file(format!("{path}/{name}"), format!("{value}\n"));
        }
        self.link(format!("sys/bus/pci/devices/{}", path.rsplit('/').next().unwrap()), path);
    }

    fn nic(&self, number: u32, path: &str, numa_node: i32) {
        self.function(path, ("0x15b3", "0x020700"), numa_node);
        self.link(format!("{path}/driver"), "sys/bus/pci/drivers/mlx5_core");
        let class = format!("sys/class/infiniband/mlx5_{number}");
        self.link(format!("{class}/device"), path);
        self.file(format!("{class}/fw_ver"), "28.39.1002\n");
        self.file(format!("{class}/ports/1/rate"), "400 Gb/sec (4X NDR)\n");
        self.file(
            format!("sys/class/infiniband_verbs/uverbs{number}/ibdev"),
            format!("mlx5_{number}\n"),
        );
    }

    fn read(&self) -> (Arc<Topology>, Arc<MachineFacts>) {
        let hardware = Hardware::new().with_root(self.0.path());
        (hardware.host().topology().unwrap(), hardware.host().facts())
    }

    fn facts(&self) -> Arc<MachineFacts> {
        self.read().1
    }
}

/// A GPU and `mlx5_10` under one switch, and `mlx5_2` on the other socket.
#[fixture]
fn tree() -> Tree {
    let tree = Tree(TempDir::new().unwrap());
    tree.function(GPU, ("0x10de", "0x030200"), 0);
    tree.nic(10, NEAR_NIC, 0);
    tree.nic(2, FAR_NIC, 1);
    tree
}

#[rstest]
fn devices_are_placed_by_their_sysfs_paths(tree: Tree) {
    tree.function("sys/devices/pci0000:00/0000:00:02.0", ("0x1a03", "0x030000"), 0);
    tree.function("sys/devices/pci0000:00/0000:00:05.0", ("0x10de", "0x068000"), 0);
    let (topology, facts) = tree.read();
    assert_eq!(topology.gpus().len(), 1, "a display adapter and an NVSwitch are not GPUs");
    let nics: Vec<_> = topology.nics().iter().map(|nic| (&*nic.name, nic.gbit_per_s)).collect();
    assert_eq!(nics, [("mlx5_2", Some(400.0)), ("mlx5_10", Some(400.0))]);
    assert_eq!([0, 1].map(|nic| topology.gpu_nic_path(0, nic)), [PathType::Sys, PathType::Pix]);
    let bridges: Vec<_> = facts.gpus[0].pci.bridges.iter().map(|bridge| &*bridge.bus_id).collect();
    assert_eq!(bridges, ["0000:10:01.0", "0000:11:00.0", "0000:12:00.0"]);
}

#[rstest]
fn a_nic_has_its_driver_firmware_and_node(tree: Tree) {
    tree.file("dev/infiniband/uverbs10", "");
    let facts = tree.facts();
    let [far, near] = &facts.nics[..] else { panic!("{:?}", facts.nics) };
    assert_eq!(
        (near.driver.as_deref(), near.firmware.as_deref()),
        (Some("mlx5_core"), Some("28.39.1002"))
    );
    assert_eq!(near.device_node.as_deref(), Some("/dev/infiniband/uverbs10"));
    assert_eq!(
        [near, far].map(|nic| nic.device_node_state),
        [DeviceNodeState::Usable, DeviceNodeState::Absent]
    );
}

#[rstest]
fn software_devices_and_sub_functions_are_listed(tree: Tree) {
    tree.file("sys/class/infiniband/rxe0/ports/1/rate", "2.5 Gb/sec (1X SDR)\n");
    tree.file(format!("{NEAR_NIC}/mlx5_core.sf.2/sfnum"), "88\n");
    tree.link("sys/class/infiniband/mlx5_11/device", &format!("{NEAR_NIC}/mlx5_core.sf.2"));
    let facts = tree.facts();
    let place = |name| {
        let nic = facts.nics.iter().find(|nic| nic.name == name).unwrap();
        nic.pci.as_ref().map(|pci| &*pci.bus_id)
    };
    assert_eq!((place("rxe0"), place("mlx5_11")), (None, Some("0000:14:00.0")));
}

#[rstest]
#[case::narrow("16.0 GT/s PCIe\n", "8\n", Some(PcieLink { gt_per_s: 16.0, lanes: 8 }))]
#[case::old_kernel("8 GT/s\n", "16\n", Some(PcieLink { gt_per_s: 8.0, lanes: 16 }))]
#[case::virtual_function("Unknown\n", "0\n", None)]
fn a_link_is_read_beside_its_best(
    tree: Tree,
    #[case] speed: &str,
    #[case] width: &str,
    #[case] link: Option<PcieLink>,
) {
    tree.file(format!("{GPU}/current_link_speed"), speed);
    tree.file(format!("{GPU}/current_link_width"), width);
    let pci = &tree.facts().gpus[0].pci;
    assert_eq!((pci.link, pci.max_link), (link, Some(PcieLink { gt_per_s: 32.0, lanes: 16 })));
}

#[rstest]
#[case::narrow_first_range("0xfa000000 0xfaffffff 0x40200\n0xe0000000 0xefffffff 0x14220c\n0x0 0x0 0x0\n", Some(256 << 20))]
#[case::wide_first_range("0x1e042000000 0x1e042ffffff 0x14220c\n0x0 0x0 0x0\n0x1a000000000 0x1bfffffffff 0x14220c\n", Some(128 << 30))]
#[case::unreadable("", None)]
fn bar1_is_the_second_range(tree: Tree, #[case] ranges: &str, #[case] bytes: Option<u64>) {
    tree.file(format!("{GPU}/resource"), ranges);
    assert_eq!(tree.facts().gpus[0].bar1_bytes, bytes);
}

#[rstest]
#[case(None, Some(Iommu::Off))]
#[case(Some("identity\n"), Some(Iommu::PassThrough))]
#[case(Some("DMA-FQ\n"), Some(Iommu::Translated))]
#[case(Some("blocked\n"), None)]
fn the_iommu_is_read_from_the_group(
    tree: Tree,
    #[case] kind: Option<&str>,
    #[case] iommu: Option<Iommu>,
) {
    if let Some(kind) = kind {
        tree.file("sys/kernel/iommu_groups/7/type", kind);
        tree.link(format!("{GPU}/iommu_group"), "sys/kernel/iommu_groups/7");
    }
    assert_eq!(tree.facts().gpus[0].pci.iommu, iommu);
}

/// A configuration space of `len` bytes with these 32-bit words.
fn configuration(len: usize, words: &[(usize, u32)]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for &(at, word) in words {
        bytes[at..at + 4].copy_from_slice(&word.to_le_bytes());
    }
    bytes
}

#[rstest]
#[case::redirecting(configuration(4096, &[(0x100, 0x1481_0001), (0x148, 0x0001_000d), (0x14c, 0x001d_001f)]), Some(true))]
#[case::validating_only(configuration(4096, &[(0x100, 0x0001_000d), (0x104, 0x0001_001f)]), Some(false))]
#[case::no_capability(configuration(4096, &[(0x100, 0x0001_0001)]), Some(false))]
#[case::conventional_pci(configuration(256, &[]), Some(false))]
#[case::without_root(configuration(64, &[]), None)]
#[case::circular_list(configuration(4096, &[(0x100, 0x1001_0001)]), None)]
fn acs_is_read_from_the_capability_list(
    tree: Tree,
    #[case] space: Vec<u8>,
    #[case] redirect: Option<bool>,
) {
    tree.file(format!("{ROOT_PORT}/config"), space);
    assert_eq!(tree.facts().gpus[0].pci.bridges[0].acs_redirect, redirect);
}

#[rstest]
#[case::limited("65536", "0000000000000000", "0 0 4294967295", Memlock::Bytes(65536))]
#[case::unlimited("unlimited", "0000000000000000", "0 0 4294967295", Memlock::Unlimited)]
#[case::capable("65536", "0000000000004000", "0 0 4294967295", Memlock::Unlimited)]
#[case::capable_only_in_a_container(
    "65536",
    "000001ffffffffff",
    "0 100000 65536",
    Memlock::Bytes(65536)
)]
fn memlock_counts_the_capability(
    tree: Tree,
    #[case] soft: &str,
    #[case] capabilities: &str,
    #[case] ids: &str,
    #[case] memlock: Memlock,
) {
    tree.file(
        "proc/self/limits",
        format!("Max open files  1024  4096  files\nMax locked memory  {soft}  unlimited  bytes\n"),
    );
    tree.file("proc/self/status", format!("CapPrm:\t000001ffffffffff\nCapEff:\t{capabilities}\n"));
    tree.file("proc/self/uid_map", ids);
    assert_eq!(tree.facts().memlock, memlock);
}

#[rstest]
#[case("sys/module/nvidia_peermem/version")]
#[case("sys/kernel/mm/memory_peers/nv_mem/version")]
fn a_peer_memory_module_shows_in_sysfs(tree: Tree, #[case] file: &str) {
    assert_eq!(tree.facts().peer_memory_module, None);
    tree.file(file, "1.3\n");
    assert_eq!(tree.facts().peer_memory_module, Some(format!("/{file}")));
}

#[rstest]
fn versions_and_the_processor_are_read(tree: Tree) {
    tree.file("sys/module/nvidia/version", "580.95.05\n");
    tree.file("proc/sys/kernel/osrelease", "6.8.0-45-generic\n");
    tree.file(
        "proc/cpuinfo",
        "model\t\t: 143\nmodel name\t: Made-up CPU\nflags\t\t: fpu hypervisor avx2\n",
    );
    let facts = tree.facts();
    let texts =
        [&facts.gpu_driver_version, &facts.kernel_release, &facts.cpu].map(Option::as_deref);
    assert_eq!(texts, ["580.95.05", "6.8.0-45-generic", "Made-up CPU"].map(Some));
    assert_eq!(facts.virtual_machine, Some(true));
}

#[rstest]
fn broken_files_are_unknown_values(tree: Tree) {
    for file in ["numa_node", "max_link_speed", "max_link_width", "resource"] {
        tree.file(format!("{GPU}/{file}"), b"\xff\xfe not a number");
    }
    tree.file("sys/class/infiniband/mlx5_2/ports/1/rate", "NaN Gb/sec\n");
    tree.link("sys/class/infiniband/mlx5_3/device", "sys/devices/unplugged");
    let (topology, facts) = tree.read();
    assert_eq!((facts.gpus[0].pci.max_link, facts.gpus[0].bar1_bytes), (None, None));
    let rates: Vec<_> = topology.nics().iter().map(|nic| nic.gbit_per_s).collect();
    assert_eq!(rates, [None, None, Some(400.0)]);
}

#[test]
fn an_empty_tree_is_a_machine_with_nothing() {
    let (topology, facts) = Tree(TempDir::new().unwrap()).read();
    assert_eq!((topology.gpus().len(), topology.nics().len()), (0, 0));
    assert_eq!((&facts.kernel_release, facts.virtual_machine), (&None, None));
}
