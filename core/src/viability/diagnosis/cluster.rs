//! What shows only when machines are compared: identities, link layers, MTUs and versions.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::nics::{MTU_FIX, RATE_FIX, mtu_evidence};
use super::{Diagnosis, Notes, Viability, group, list_groups};
use crate::Host;
use crate::backend::host::Identity;
use crate::nic::PortAddress;

/// What one process tells the others about its machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSummary {
    /// Which machine and container it is.
    pub identity: Identity,
    gpus: usize,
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

impl Viability {
    /// This machine, for [`diagnose_cluster`].
    pub fn summary(&self, host: &impl Host) -> NodeSummary {
        let mut nics: Vec<usize> = self.matched.iter().flatten().copied().collect();
        if nics.is_empty() {
            nics.extend(self.nic_for(None));
        }
        nics.sort_unstable();
        nics.dedup();
        let used = |nic| {
            let port = self.port(nic).ok()?;
            let known = (self.facts.nics.iter()).find(|known| *known.name == *port.address.nic);
            Some(UsedPort {
                name: self.port_name(nic),
                address: port.address.clone(),
                rate_mbps: port.info.rate_mbps,
                firmware: known.and_then(|known| known.firmware.clone()),
            })
        };
        NodeSummary {
            identity: host.identity(),
            gpus: self.gpus.len(),
            gpu_driver: self.facts.gpu_driver_version.clone(),
            ports: nics.into_iter().filter_map(used).collect(),
        }
    }
}

/// Compares machines, given one summary for each machine or isolated container.
pub fn diagnose_cluster(nodes: &[NodeSummary]) -> Vec<Diagnosis> {
    let mut notes = Notes::default();
    if nodes.len() < 2 {
        notes.unknown(
            "peers",
            "one machine cannot show whether its peers have the same MTU and link layer, or its host name",
            "run this on all nodes at once, under a launcher or with --rendezvous",
        );
        return notes.0;
    }
    identities(nodes, &mut notes);
    let host = |node: &NodeSummary| node.identity.host_name.clone();
    let of_ports = |value: fn(&UsedPort) -> Option<String>| {
        let ports = nodes
            .iter()
            .flat_map(|node| node.ports.iter().map(move |port| (node, port)));
        group(ports.filter_map(|(node, port)| {
            Some((value(port)?, format!("{} {}", host(node), port.name)))
        }))
    };
    let of_nodes = |value: fn(&NodeSummary) -> Option<String>| {
        group(
            nodes
                .iter()
                .filter_map(|node| Some((value(node)?, host(node)))),
        )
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
    let gpus = of_nodes(|node| Some(node.gpus.to_string()));
    let fix = "where a GPU is missing, look for Xid 79 in `dmesg`";
    compare("GPU count of all nodes", gpus, str::to_owned, fix);
    notes.0
}

fn identities(nodes: &[NodeSummary], notes: &mut Notes) {
    const SUBJECT: &str = "host names";
    let mut by_name: BTreeMap<&str, Vec<&Identity>> = BTreeMap::new();
    for identity in nodes.iter().map(|node| &node.identity) {
        by_name
            .entry(&identity.host_name)
            .or_default()
            .push(identity);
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
            (
                format!("their /dev/shm mounts differ ({a:#x} and {b:#x})"),
                fix,
            )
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
