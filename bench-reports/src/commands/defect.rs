//! `--defect`: a simulated machine that is set up wrongly.

use anyhow::{Context, Result, bail, ensure};
use gdrkit_sim::Defect;

use crate::size;

pub const HELP: &str = "Set the simulated machines up wrongly: no-peermem, no-dmabuf, memlock=SIZE, \
    bar1=SIZE, acs, iommu, routed, mtu=NODE:BYTES, ethernet-port=NODE:NIC, same-host-name, \
    containers, device-nodes=COUNT, no-providers, no-verbs, no-cuda";

pub fn parse(text: &str) -> Result<Defect> {
    let text = text.trim().to_ascii_lowercase();
    let on_node = |value: &str| -> Result<(usize, u32)> {
        let (node, number) = value.split_once(':').context("expected NODE:NUMBER after `=`")?;
        Ok((node.parse()?, number.parse()?))
    };
    Ok(match text.split_once('=').unwrap_or((&text, "")) {
        ("no-peermem", "") => Defect::NoPeerMemory,
        ("no-dmabuf", "") => Defect::NoDmaBuf,
        ("memlock", bytes) => Defect::Memlock(size::parse(bytes)?),
        ("bar1", bytes) => Defect::Bar1(size::parse(bytes)?),
        ("acs", "") => Defect::AcsRedirect,
        ("iommu", "") => Defect::IommuTranslates,
        ("routed", "") => Defect::RoutedEthernet,
        ("mtu", value) => {
            let (node, mtu_bytes) = on_node(value)?;
            let is_mtu = mtu_bytes.is_power_of_two() && (256..=4096).contains(&mtu_bytes);
            ensure!(is_mtu, "an MTU is 256, 512, 1024, 2048 or 4096");
            Defect::PortMtu { node, mtu_bytes }
        }
        ("ethernet-port", value) => {
            let (node, nic) = on_node(value)?;
            Defect::EthernetPort { node, nic: nic as usize }
        }
        ("same-host-name", "") => Defect::SameHostName("node"),
        ("containers", "") => Defect::IsolatedContainers,
        ("device-nodes", count) => Defect::DeviceNodes(count.parse()?),
        ("no-providers", "") => Defect::NoProviders,
        ("no-verbs", "") => Defect::NoVerbsLibrary,
        ("no-cuda", "") => Defect::NoCudaLibrary,
        _ => bail!("there is no such defect; --help lists them"),
    })
}
