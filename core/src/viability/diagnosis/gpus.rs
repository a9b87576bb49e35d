//! Each GPU's route to the network, its BAR1 window and its links.

use super::{Notes, Verdict, Viability, size};
use crate::backend::host::GpuFacts;
use crate::topology::PathType;
use crate::viability::{Route, pci};

pub(super) fn diagnose(viability: &Viability, notes: &mut Notes) {
    for gpu in 0..viability.gpus.len() {
        let name = format!("GPU {gpu}");
        match viability.gdr(gpu) {
            Ok(route) => viable(viability, gpu, &route, notes),
            Err(not_viable) => {
                for obstacle in not_viable {
                    let (subject, evidence) =
                        (format!("{name} GDR"), format!("not viable: {obstacle}"));
                    notes.add(&subject, Verdict::Fail, evidence, Some(&obstacle.fix()));
                }
            }
        }
        if let Some(facts) = viability.facts().gpus.get(gpu) {
            bar1(viability, gpu, facts, notes);
            notes.pcie_link(&name, &facts.pci, true);
            nvlinks(viability, gpu, facts, notes);
        }
    }
}

fn viable(viability: &Viability, gpu: usize, route: &Route<'_>, notes: &mut Notes) {
    let (info, nic) = (&viability.gpus[gpu], viability.port_name(route.nic));
    let evidence = format!(
        "viable over {nic}, path {}, by {} ({} at {})",
        route.path, route.registration, info.name, info.bus_id
    );
    notes.pass(&format!("GPU {gpu} GDR"), evidence);
    if route.path > PathType::Pxb {
        let crossing = match route.path {
            PathType::Sys => "the link between CPU sockets, which is slow or unreliable",
            _ => "the CPU's root complex, which is slower than a PCIe switch",
        };
        let evidence = format!("traffic to {nic} ({}) crosses {crossing}", route.path);
        let fix = "put a working NIC under the GPU's PCIe switch, or send from a GPU that has one";
        notes.warn(&format!("GPU {gpu} path"), evidence, fix);
    }
    acs(viability, gpu, route, notes);
}

fn acs(viability: &Viability, gpu: usize, route: &Route<'_>, notes: &mut Notes) {
    let (subject, facts) = (format!("GPU {gpu} ACS"), viability.facts());
    let bridges = |redirect| {
        let between = pci::switch_ports_between(facts, gpu, route.name);
        let chosen = between.filter(|bridge| bridge.acs_redirect == redirect);
        let addresses: Vec<&str> = chosen.map(|bridge| bridge.bus_id.as_str()).collect();
        (!addresses.is_empty()).then_some(addresses)
    };
    if let Some(redirecting) = bridges(Some(true)) {
        let evidence = format!("ACS redirects peer traffic at {}", redirecting.join(", "));
        let fix = if facts.virtual_machine == Some(true) {
            "a virtual machine needs ACS; for speed, its host must enable ATS on the NIC"
        } else {
            "turn ACS off in the firmware settings"
        };
        notes.warn(&subject, evidence, fix);
    } else if let Some(unread) = bridges(None) {
        let evidence = format!("unknown: only root can read the ACS bits of {}", unread.join(", "));
        let how = format!(
            "run this again as root, or `sudo lspci -vvv -s {} | grep ACSCtl`: ReqRedir+ or \
             CmpltRedir+ sends GPU traffic through the CPU",
            unread[0]
        );
        notes.unknown(&subject, evidence, &how);
    } else if let Some(clear) = bridges(Some(false)) {
        notes.pass(&subject, format!("no redirection at {}", clear.join(", ")));
    }
}

fn bar1(viability: &Viability, gpu: usize, facts: &GpuFacts, notes: &mut Notes) {
    let subject = format!("GPU {gpu} BAR1");
    let Some(total) = facts.bar1_bytes else {
        return notes.unknown(&subject, "its size is unreadable", "`nvidia-smi -q -d MEMORY`");
    };
    let free = facts.bar1_free_bytes.map(|free| format!(" ({} free)", size(free)));
    let seen = format!(
        "{}{} for {} of memory",
        size(total),
        free.unwrap_or_default(),
        size(viability.gpus[gpu].memory_bytes)
    );
    match viability.bar1_budget(gpu) {
        Some(budget) => {
            let evidence =
                format!("{seen}, so NICs can register only about {} at once", size(budget));
            let fix = "register in pieces or stage through host memory; or enable Above 4G \
                       Decoding and Resizable BAR in the firmware settings, if the GPU has a larger BAR1";
            notes.warn(&subject, evidence, fix);
        }
        None => notes.pass(&subject, seen),
    }
}

fn nvlinks(viability: &Viability, gpu: usize, facts: &GpuFacts, notes: &mut Notes) {
    let subject = format!("GPU {gpu} NVLink");
    let count_up = |facts: &GpuFacts| facts.nvlinks_up.iter().flatten().filter(|&&up| up).count();
    let links = match &facts.nvlinks_up {
        Some(links) if links.is_empty() => return,
        Some(links) => links,
        None if viability.gpus.len() == 1 => return,
        None => {
            return notes.unknown(&subject, "its links are unreadable", "`nvidia-smi nvlink -s`");
        }
    };
    let evidence = format!("{} of {} links are up", count_up(facts), links.len());
    // A card without a bridge, or a lone GPU of a virtual machine, has all its links down by design.
    let any_up = viability.facts().gpus.iter().any(|gpu| count_up(gpu) > 0);
    if count_up(facts) < links.len() && any_up {
        let down = links.iter().enumerate().filter(|(_, up)| !**up);
        let down: Vec<String> = down.map(|(link, _)| link.to_string()).collect();
        let fix = "look for Xid errors in `dmesg` and at `nvidia-smi nvlink -e`, check that \
                   nvidia-fabricmanager runs, then reset the GPU";
        notes.warn(&subject, format!("{evidence}; down: {}", down.join(", ")), fix);
    } else {
        notes.pass(&subject, evidence);
    }
}
