//! What shows only when machines are compared: identities, link layers, MTUs and versions.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::nics::{MTU_FIX, RATE_FIX, mtu_evidence};
use super::{Notes, Viability, group, list_groups};
use crate::Host;
use crate::backend::host::Identity;
use crate::nic::PortAddress;

/// What one process tells the others about its machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeSummary {
    pub identity: Identity,
    /// The PCI addresses of its GPUs.
    gpus: BTreeSet<String>,
    kernel: Option<String>,
    gpu_driver: Option<String>,
    /// The ports that its GPUs use, or without a GPU the one for host memory.
    ports: Vec<UsedPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct UsedPort {
    name: String,
    address: PortAddress,
    rate_mbps: u32,
    firmware: Option<String>,
}

impl NodeSummary {
    pub fn of(viability: &Viability, host: &impl Host) -> Self {
        let mut nics: Vec<usize> = viability.matched.iter().flatten().copied().collect();
        if nics.is_empty() {
            nics.extend(viability.nic_for(None));
        }
        nics.sort_unstable();
        nics.dedup();
        let used = |nic| {
            let port = viability.port(nic).ok()?;
            let known =
                (viability.facts.nics.iter()).find(|known| *known.name == *port.address.nic);
            Some(UsedPort {
                name: viability.port_name(nic),
                address: port.address.clone(),
                rate_mbps: port.info.rate_mbps,
                firmware: known.and_then(|known| known.firmware.clone()),
            })
        };
        Self {
            identity: host.identity(),
            gpus: viability.gpus.iter().map(|gpu| gpu.bus_id.clone()).collect(),
            kernel: viability.facts.kernel_release.clone(),
            gpu_driver: viability.facts.gpu_driver_version.clone(),
            ports: nics.into_iter().filter_map(used).collect(),
        }
    }

    /// Takes in what another process of the same node saw.
    pub fn add(&mut self, other: Self) {
        self.gpus.extend(other.gpus);
        for port in other.ports {
            if self.ports.iter().all(|known| known.name != port.name) {
                self.ports.push(port);
            }
        }
    }

    /// What should be equal on all nodes, each under the subject of the check that shows it.
    pub fn traits(&self) -> impl Iterator<Item = (&str, String)> {
        let ports = self.ports.iter().map(|port| {
            let link = (port.address.protocol(), port.address.mtu_bytes, port.rate_mbps);
            (&*port.name, format!("{link:?} {:?}", port.firmware))
        });
        let cuda = format!("{:?} {}", self.gpu_driver, self.gpus.len());
        ports.chain([("kernel", format!("{:?}", self.kernel)), ("CUDA", cuda)])
    }
}

/// Compares machines, given one summary for each machine or isolated container.
pub(super) fn compare(nodes: &[&NodeSummary], notes: &mut Notes) {
    if nodes.len() < 2 {
        notes.unknown(
            "peers",
            "one machine cannot show whether its peers have the same MTU and link layer, or its host name",
            "run this on all nodes at once, under a launcher or with --rendezvous",
        );
        return;
    }
    identities(nodes, notes);
    let host = |node: &NodeSummary| node.identity.host_name.clone();
    let of_ports = |value: fn(&UsedPort) -> Option<String>| {
        let ports = nodes.iter().flat_map(|node| node.ports.iter().map(move |port| (node, port)));
        group(ports.filter_map(|(node, port)| {
            Some((value(port)?, format!("{} {}", host(node), port.name)))
        }))
    };
    let of_nodes = |value: fn(&NodeSummary) -> Option<String>| {
        group(nodes.iter().filter_map(|node| Some((value(node)?, host(node)))))
    };

    let protocols = of_ports(|port| Some(port.address.protocol().to_owned()));
    if protocols.len() > 1 {
        let evidence = format!("{}; unlike ports cannot connect", list_groups(&protocols));
        let fix = "choose NICs and GIDs of one kind on all nodes (--nic, --gid-index)";
        notes.fail("link layers of all nodes", evidence, fix);
    } else if let [(protocol, _)] = &protocols[..] {
        notes.pass("link layers of all nodes", protocol);
    }

    let mut compare =
        |subject, groups: Vec<(String, Vec<String>)>, explain: fn(&str) -> String, fix| {
            match &groups[..] {
                [] => {}
                [(value, _)] => notes.pass(subject, value),
                _ => notes.warn(subject, explain(&list_groups(&groups)), fix),
            }
        };
    let mtus = of_ports(|port| Some(port.address.mtu_bytes.to_string()));
    compare("MTU of all nodes", mtus, mtu_evidence, MTU_FIX);
    let rates = of_ports(|port| Some(format!("{} Gb/s", f64::from(port.rate_mbps) / 1e3)));
    compare("port rates of all nodes", rates, str::to_owned, RATE_FIX);
    let firmware = of_ports(|port| port.firmware.clone());
    let fix = "bring the NICs to one firmware version";
    compare("firmware of all nodes", firmware, str::to_owned, fix);
    let drivers = of_nodes(|node| node.gpu_driver.clone());
    let fix = "install one driver version everywhere";
    compare("GPU driver of all nodes", drivers, str::to_owned, fix);
    let gpus = of_nodes(|node| Some(node.gpus.len().to_string()));
    let fix = "where a GPU is missing, look for Xid 79 in `dmesg`";
    compare("GPU count of all nodes", gpus, str::to_owned, fix);
}

fn identities(nodes: &[&NodeSummary], notes: &mut Notes) {
    const SUBJECT: &str = "host names";
    let mut by_name: BTreeMap<&str, Vec<&Identity>> = BTreeMap::new();
    for identity in nodes.iter().map(|node| &node.identity) {
        by_name.entry(&identity.host_name).or_default().push(identity);
    }
    if by_name.len() == nodes.len() {
        return notes.pass(SUBJECT, format!("{} nodes, each with its own", nodes.len()));
    }
    for (name, identities) in by_name {
        let [first, second, ..] = identities[..] else {
            continue;
        };
        let (difference, fix) = if first.same_machine(second) {
            let (a, b) = (first.shared_memory_mount, second.shared_memory_mount);
            let fix = "start the containers with `--ipc=host`, or give each its own host name";
            (format!("their /dev/shm mounts differ ({a:#x} and {b:#x})"), fix)
        } else {
            let (a, b) = (&first.boot_id, &second.boot_id);
            let fix = "give each machine its own host name (for NCCL, NCCL_HOSTID does too)";
            (format!("their boot ids differ ({a} and {b})"), fix)
        };
        let evidence = format!(
            "{} machines or containers are called {name}, but {difference}; gdrkit uses the network \
             between them, but a library that trusts the name will try shared memory",
            identities.len()
        );
        notes.warn(SUBJECT, evidence, fix);
    }
}
