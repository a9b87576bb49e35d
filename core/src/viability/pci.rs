//! The bridges that traffic between a GPU and a NIC crosses.

use crate::backend::host::{BridgeFacts, MachineFacts, PciFacts};

pub(super) fn nic_pci<'a>(facts: &'a MachineFacts, nic: &str) -> Option<&'a PciFacts> {
    let nic = facts.nics.iter().find(|facts| facts.name == nic)?;
    nic.pci.as_ref()
}

/// The bridges below the point where the two devices' branches meet, if that is in a switch.
/// Traffic between different root ports goes through the root anyway, so ACS changes nothing there.
pub(super) fn switch_ports_between<'a>(
    facts: &'a MachineFacts,
    gpu: usize,
    nic: &str,
) -> impl Iterator<Item = &'a BridgeFacts> {
    let gpu = facts.gpus.get(gpu).map_or(&[][..], |gpu| &gpu.pci.bridges);
    let nic = nic_pci(facts, nic).map_or(&[][..], |nic| &nic.bridges);
    let pairs = gpu.iter().zip(nic);
    let shared = pairs.take_while(|(a, b)| a.bus_id == b.bus_id).count();
    let below = gpu[shared..].iter().chain(&nic[shared..]);
    below.filter(move |_| shared > 0)
}
