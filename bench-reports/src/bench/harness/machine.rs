//! What a run file says about rank 0's machine.

use gdrkit::topology::{Device, Topology, VertexKind};
use gdrkit::viability::Viability;

use crate::commands::topo::placements;
use crate::run_file::Run;

/// Fills in a run's machine, versions and topology.
pub fn describe_machine(run: &mut Run, host_name: &str, viability: &Viability) {
    let (facts, topology) = (viability.facts(), viability.topology());
    let gpus = viability.gpus().unwrap_or_default();
    let nic = viability.nic_for(gpus.first().map(|_| 0));
    let port = nic.ok().and_then(|nic| viability.port(nic).ok());
    let nic_facts =
        port.and_then(|port| facts.nics.iter().find(|nic| *nic.name == *port.address.nic));
    let machine = [
        ("host", Some(host_name.to_owned())),
        ("cpu", facts.cpu.clone()),
        ("gpu", gpus.first().map(|gpu| format!("{} x {}", gpus.len(), gpu.name))),
        ("nic", port.map(|port| port.address.nic.to_string())),
        (
            "link",
            port.map(|port| {
                let gbit_per_s = f64::from(port.info.rate_mbps) / 1e3;
                format!("{}, {gbit_per_s} Gb/s", port.info.link_layer)
            }),
        ),
    ];
    let versions = [
        ("kernel", facts.kernel_release.clone()),
        ("driver", facts.gpu_driver_version.clone()),
        ("cuda", facts.cuda_version.clone()),
        ("firmware", nic_facts.and_then(|nic| nic.firmware.clone())),
    ];
    let known = |(name, value): (&str, Option<String>)| Some((name.to_owned(), value?));
    run.machine.extend(machine.into_iter().filter_map(known));
    run.versions.extend(versions.into_iter().filter_map(known));

    let nics = (0..topology.gpus().len()).map(|gpu| viability.nic_for(Some(gpu)).ok());
    let mut placed = placements(topology, &nics.collect::<Vec<_>>());
    for (index, gpu) in placed.gpus.iter_mut().enumerate() {
        gpu.name = gpus.get(index).map(|info| info.name.clone());
        gpu.pci = gpu.pci.take().or(gpus.get(index).map(|info| info.bus_id.clone()));
        let obstacles = viability.gdr(index).err().into_iter().flatten();
        gpu.reasons = obstacles.map(|obstacle| obstacle.to_string()).collect();
    }
    for (index, nic) in placed.nics.iter_mut().enumerate() {
        let known = facts.nics.iter().find(|known| known.name == nic.name);
        nic.pci =
            nic.pci.take().or(known.and_then(|known| Some(known.pci.as_ref()?.bus_id.clone())));
        if let Ok(port) = viability.port(index) {
            nic.gbit_per_s = Some(f64::from(port.info.rate_mbps) / 1e3);
        }
    }
    run.topology = (topology.devices().next().is_some()).then_some(placed);
}

pub(super) fn numa_node(topology: &Topology, device: Device) -> Option<u32> {
    match topology.vertices()[topology.root(topology.slot(device))].kind {
        VertexKind::NumaNode(id) => id,
        _ => None,
    }
}
