//! Each NIC's port, GID and PCIe link, and whether the ports agree with each other.

use super::{Notes, Verdict, Viability, group, list_groups};
use crate::backend::host::PcieLink;
use crate::backend::verbs::LinkLayer;
use crate::nic::{GidReach, GidTable, NicError, NicSettings};
use crate::viability::nics::unreachable_node;
use crate::viability::{Obstacle, WorkingPort, pci};
use crate::{Backend, Host, Verbs, nic};

/// How other libraries on the machine are told which GID to use.
const GID_VARIABLES: [&str; 4] =
    ["NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX", "NVSHMEM_IB_GID_INDEX", "MC_GID_INDEX"];

pub(super) fn diagnose<B: Backend>(viability: &Viability, backend: &B, notes: &mut Notes) {
    if viability.no_nics.is_some() {
        // The library's failure hides these, but they would be the next thing to go wrong.
        for nic in &viability.facts().nics {
            if let Some(obstacle) = unreachable_node(nic) {
                notes.obstacle(&nic.name, Verdict::Fail, &obstacle);
            }
        }
        return;
    }
    for obstacle in &viability.unlisted {
        if let Obstacle::DeviceNode { nic, .. } | Obstacle::NoProvider { nic, .. } = obstacle {
            notes.obstacle(nic, severity(viability, None, obstacle), obstacle);
        }
    }
    for nic in 0..viability.ports.len() {
        let name = viability.port_name(nic);
        match viability.port(nic) {
            Ok(port) => working_port(viability, backend, nic, port, notes),
            Err(obstacle) => {
                notes.obstacle(&name, severity(viability, Some(nic), obstacle), obstacle);
            }
        }
    }
    agreement(viability, notes);
}

/// Machines have spare ports without a cable, and containers get only some NICs. That fails the
/// machine only if no NIC is left, the NIC was asked for, or a GPU has to go further for its NIC.
fn severity(viability: &Viability, nic: Option<usize>, obstacle: &Obstacle) -> Verdict {
    let topology = &viability.topology;
    let missed = |nic| {
        let mut matches = viability.matched.iter().enumerate();
        matches.any(|(gpu, matched)| {
            matched.is_some_and(|matched| {
                matched == nic
                    || topology.gpu_nic_path(gpu, nic) < topology.gpu_nic_path(gpu, matched)
            })
        })
    };
    let is_port_fault = matches!(
        obstacle,
        Obstacle::Port { error: NicError::PortNotActive { .. } | NicError::Device(_), .. }
    );
    let asked_for = viability.named.is_some();
    if viability.nic_for(None).is_err() || ((is_port_fault || asked_for) && nic.is_some_and(missed))
    {
        Verdict::Fail
    } else {
        Verdict::Warn
    }
}

fn working_port<B: Backend>(
    viability: &Viability,
    backend: &B,
    nic: usize,
    port: &WorkingPort,
    notes: &mut Notes,
) {
    let name = viability.port_name(nic);
    let (facts, device) = (viability.facts(), &*port.address.nic);
    let known = facts.nics.iter().find(|known| known.name == device);
    let firmware = known.and_then(|known| known.firmware.as_deref());
    let driver = known.and_then(|known| known.driver.as_deref());
    let gbit_per_s = f64::from(port.info.rate_mbps) / 1e3;
    let evidence = format!(
        "active, {}, {gbit_per_s} Gb/s, MTU {}; driver {}, firmware {}",
        port.info.link_layer,
        port.info.mtu_bytes,
        driver.unwrap_or("unknown"),
        firmware.unwrap_or("unknown"),
    );
    notes.pass(&name, evidence);

    if let Some(pci) = pci::nic_pci(facts, device) {
        notes.pcie_link(&name, pci, false);
        let is_too_narrow =
            |link: &PcieLink| pci.max_link == Some(*link) && link.gb_per_s() * 8.0 < gbit_per_s;
        if let Some(link) = pci.link.filter(is_too_narrow) {
            let evidence = format!(
                "PCIe {link} carries under {:.0} Gb/s, and the port runs at {gbit_per_s}",
                link.gb_per_s() * 8.0
            );
            let fix = "expect no more than that, unless the card has a second PCIe link or this is a virtual function";
            notes.warn(&format!("{name} PCIe capacity"), evidence, fix);
        }
    }
    if let Ok(opened) = viability.open(backend, nic) {
        let verbs = backend.verbs();
        if port.info.link_layer == LinkLayer::Ethernet
            && let Ok(entries) = verbs.query_gids(opened.device(), opened.port())
        {
            let table = GidTable(entries);
            gids(&name, &table, &viability.settings.nic, backend.host(), notes);
        }
        let counters = verbs.port_counters(opened.device(), opened.port());
        cable_errors(&name, &counters.unwrap_or_default(), notes);
    }
}

fn gids(name: &str, table: &GidTable, settings: &NicSettings, host: &impl Host, notes: &mut Notes) {
    let subject = format!("{name} GID");
    let Some(best) = nic::best_gid(&table.0) else {
        return;
    };
    let from_variables = GID_VARIABLES.into_iter().filter_map(|variable| {
        let index: u8 = host.env(variable)?.trim().parse().ok()?;
        Some((variable, index))
    });
    let from_settings = settings.gid_index.map(|index| ("the GID index setting", index));
    let mut fine = true;
    for (source, index) in from_settings.into_iter().chain(from_variables) {
        let why = match table.choose(Some(index)).map(|entry| GidReach::of(&entry)) {
            None => "which is empty".to_owned(),
            Some(reach) if !reach.is_routable() && reach < GidReach::of(&best) => {
                format!("which is {reach}, so it cannot reach a peer behind a router")
            }
            Some(_) => continue,
        };
        fine = false;
        let evidence = format!("{source} chooses entry {index}, {why}; the table holds {table}");
        let fix = format!("use GID index {}, or set none", best.index);
        notes.fail(&subject, evidence, &fix);
    }
    if !GidReach::of(&best).is_routable() {
        let evidence = format!("no entry reaches a peer behind a router: {table}");
        let fix = "give the port's network interface an IPv4 address, and enable RoCE v2";
        notes.warn(&subject, evidence, fix);
    } else if fine {
        let index = settings.gid_index.unwrap_or(best.index);
        notes.pass(&subject, format!("entry {index} is used, of {table}"));
    }
}

fn cable_errors(name: &str, counters: &[(String, u64)], notes: &mut Notes) {
    const PHYSICAL: [&str; 4] =
        ["symbol_error", "link_error_recovery", "local_link_integrity_errors", "port_rcv_errors"];
    let risen = counters.iter();
    let risen = risen.filter(|(counter, count)| *count > 0 && PHYSICAL.contains(&counter.as_str()));
    let risen: Vec<String> = risen.map(|(counter, n)| format!("{counter} is {n}")).collect();
    if !risen.is_empty() {
        let fix = "if they rise under `gdrkit bench write-bw`, reseat or replace the cable";
        notes.warn(&format!("{name} errors"), risen.join(", "), fix);
    }
}

fn agreement(viability: &Viability, notes: &mut Notes) {
    let ports = || {
        let ports = viability.ports.iter().enumerate();
        ports.filter_map(|(nic, port)| Some((port.as_ref().ok()?, viability.port_name(nic))))
    };
    let link_layers = group(ports().map(|(port, name)| (port.info.link_layer, name)));
    if link_layers.len() > 1 {
        let evidence = format!(
            "{}; unlike ports cannot connect, and gdrkit uses the {} ones",
            list_groups(&link_layers),
            viability.link_layer
        );
        let fix = "name NICs of one kind to other libraries (NCCL_IB_HCA, UCX_NET_DEVICES)";
        notes.warn("link layers", evidence, fix);
    }

    let in_use = |(port, _): &(&WorkingPort, String)| port.info.link_layer == viability.link_layer;
    let mtus = group(ports().filter(in_use).map(|(port, name)| (port.info.mtu_bytes, name)));
    if mtus.len() > 1 {
        notes.warn("MTU", mtu_evidence(&list_groups(&mtus)), MTU_FIX);
    }

    // A slower NIC for storage is by design, so only NICs that are some GPU's nearest are compared.
    let topology = &viability.topology;
    let is_nearest = |nic: usize| {
        let mut matches = viability.matched.iter().enumerate();
        matches.any(|(gpu, matched)| {
            let path = |nic| topology.gpu_nic_path(gpu, nic);
            matched.is_some_and(|matched| path(nic) <= path(matched))
        })
    };
    let compared = (0..viability.ports.len()).filter(|&nic| {
        viability.is_candidate(nic) && (viability.matched.is_empty() || is_nearest(nic))
    });
    let rates = group(compared.filter_map(|nic| {
        let rate = f64::from(viability.port(nic).ok()?.info.rate_mbps) / 1e3;
        Some((format!("{rate} Gb/s"), viability.port_name(nic)))
    }));
    if rates.len() > 1 {
        notes.warn("port rates", list_groups(&rates), RATE_FIX);
    }

    let known = viability.facts().nics.iter();
    let firmware = group(known.filter_map(|nic| Some((nic.firmware.clone()?, nic.name.clone()))));
    let product = |version: &str| version.split('.').next().map(str::to_owned);
    let same_product =
        |(a, _): &(String, _)| (firmware.iter()).any(|(b, _)| a != b && product(a) == product(b));
    if firmware.iter().any(same_product) {
        let fix = "bring NICs of one model to one firmware version (`mlxfwmanager`)";
        notes.warn("firmware", list_groups(&firmware), fix);
    }
}

pub(super) fn mtu_evidence(groups: &str) -> String {
    format!(
        "{groups}; gdrkit agrees on the smaller, but where each end uses its own, messages above \
         the smaller MTU fail"
    )
}

pub(super) const MTU_FIX: &str = "give all ports one MTU: on RoCE, `ip link set DEVICE mtu 4200` \
    or more allows 4096; on InfiniBand, the subnet manager sets it";

pub(super) const RATE_FIX: &str = "unless the slower ports are meant to be, check their cables and \
    switch ports (`mlxlink -d NIC`)";
