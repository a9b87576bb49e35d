use gdrkit::topology::{Device, PcieLink, Topology, TopologyBuilder, TopologyGpu, TopologyNic};
use rstest::rstest;

use crate::nic_paths;

/// A machine whose devices sit at [NUMA node, host bridge, upper switch, lower switch].
pub fn machine(gpus: &[[u8; 4]], nics: &[[u8; 4]]) -> Topology {
    let mut builder = TopologyBuilder::new();
    for (index, [numa, bridge, upper, lower]) in gpus.iter().chain(nics).enumerate() {
        let path = format!(
            "/sys/devices/pci0000:{bridge}0/0000:00:0{upper}.0/000{upper}:01:00.0/0000:02:0{lower}.0\
             /000{lower}:03:00.0/0000:04:00.0/0000:{index:02x}:00.0"
        );
        let slot = builder.sysfs_slot(&path, Some(u32::from(*numa)), |_| PcieLink::default());
        match index.checked_sub(gpus.len()) {
            None => builder.add_gpu(slot, TopologyGpu::default()),
            Some(nic) => builder.add_nic(slot, TopologyNic::named(format!("mlx5_{nic}"))),
        };
    }
    builder.build()
}

const SWITCH: &str = "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0";

#[rstest]
#[case("PIX", 0, &format!("{SWITCH}/0000:12:04.0/0000:14:00.0"))]
#[case("PXB", 0, &format!("{SWITCH}/0000:12:04.0/0000:14:00.0/0000:15:00.0/0000:16:00.0"))]
#[case("PHB", 0, "/sys/devices/pci0000:10/0000:10:02.0/0000:17:00.0")]
#[case::look_alike_bus("NODE", 0, "/sys/devices/pci0000:1a/0000:1a:01.0/0000:1b:00.0")]
#[case::hyper_v("NODE", 0, "/sys/devices/LNXSYSTM:00/VMBUS:01/a1b2/pci0101:00/0101:00:00.0")]
#[case::soft_roce("NODE", 0, "/sys/devices/virtual/infiniband/rxe0")]
#[case("SYS", 1, "/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0")]
fn a_sysfs_path_gives_the_path_type(#[case] expected: &str, #[case] numa: u32, #[case] nic: &str) {
    let mut builder = TopologyBuilder::new();
    let gpu = format!("{SWITCH}/0000:12:00.0/0000:13:00.0");
    let slot = builder.sysfs_slot(&gpu, Some(0), |_| PcieLink::default());
    builder.add_gpu(slot, TopologyGpu::default());
    let slot = builder.sysfs_slot(nic, Some(numa), |_| PcieLink::default());
    builder.add_nic(slot, TopologyNic::named("mlx5_0"));
    assert_eq!(nic_paths(&builder.build(), 0), expected);
}

#[test]
fn the_functions_of_a_card_share_a_slot_and_each_link_is_read_once() {
    let mut builder = TopologyBuilder::new();
    let mut asked = Vec::new();
    for function in 0..2 {
        let path = format!("{SWITCH}/0000:12:00.0/0000:13:00.{function}");
        let slot = builder.sysfs_slot(&path, None, |directory| {
            asked.push(directory.to_owned());
            PcieLink::default()
        });
        builder.add_nic(slot, TopologyNic::named(format!("mlx5_{function}")));
    }
    let topology = builder.build();
    assert_eq!(topology.slot(Device::Nic(0)), topology.slot(Device::Nic(1)));
    assert_eq!(asked, [SWITCH, &format!("{SWITCH}/0000:12:00.0/0000:13:00.0")]);
}
