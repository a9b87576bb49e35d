//! What one rank can measure, as it tells rank 0.

use gdrkit::backend::host::PciFacts;
use gdrkit::topology::{Device, PathType, Topology};
use gdrkit::viability::Viability;
use gdrkit::{Backend, Host};
use serde::{Deserialize, Serialize};

use crate::bench::harness::Seat;
use crate::bench::{Memory, Options};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub host: String,
    pub node: usize,
    pub ports: Vec<Port>,
    pub gpus: Vec<Card>,
    /// Two GPUs, the lower first, and how many NVLinks join them.
    pub nvlinks: Vec<(usize, usize, u32)>,
}

/// A device on the PCI bus.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Card {
    pub bus_id: Option<String>,
    /// If its link runs below its best: in words, and as the most that it carries.
    pub degraded: Option<(String, f64)>,
}

/// A NIC's port, with the GPU that it is measured with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Port {
    /// Its index in the rank's topology.
    pub nic: usize,
    pub name: String,
    pub card: Card,
    pub gpu: Option<usize>,
    pub path: Option<PathType>,
    pub gbit_per_s: f64,
    /// Only ports that speak one protocol can be paired.
    pub protocol: String,
    /// Why it cannot be measured.
    pub fault: Option<String>,
    /// Whether the port itself works, whatever its GPU can do.
    pub active: bool,
    /// The links of its node that its traffic may fill.
    pub uses: Vec<Shared>,
}

/// Something that two pairs must not use at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Shared {
    /// A slot or switch of the topology.
    Vertex(usize),
    /// The CPU's root complexes and memory.
    Root,
}

impl Inventory {
    pub fn take<B: Backend>(backend: &B, seat: &Seat, options: &Options, node: usize) -> Self {
        let viability = &seat.viability;
        let topology = viability.topology();
        let visible = viability.gpus().map_or(0, <[_]>::len).min(topology.gpus().len());
        let wanted = |gpu: &usize| options.gpus.is_empty() || options.gpus.contains(gpu);
        let gpus: Vec<usize> = (0..visible).filter(wanted).collect();
        let on_gpu = seat.memory == Memory::Gpu;

        let named: Vec<usize> =
            options.nics.iter().filter_map(|name| topology.find_nic(name).ok()).collect();
        let matched = topology.match_nics(|_| true);
        let mut ports = Vec::new();
        for nic in 0..topology.nics().len() {
            // Its own GPU, or else the nearest.
            let distance =
                |&gpu: &usize| (topology.gpu_nic_path(gpu, nic), matched[gpu] != Some(nic));
            let gpu = (0..visible).min_by_key(distance);
            let chosen = if named.is_empty() {
                gpu.is_none_or(|gpu| wanted(&gpu))
            } else {
                named.contains(&nic)
            };
            if chosen && (gpu.is_some() || !on_gpu) {
                let gpu = gpus.iter().copied().min_by_key(distance).filter(|_| on_gpu);
                ports.push(port(viability, nic, gpu));
            }
        }

        let card_of = |gpu: usize| {
            let pci = viability.facts().gpus.get(gpu).map(|facts| &facts.pci);
            card(topology.gpus()[gpu].bus_id.clone(), pci, true)
        };
        let pairs = gpus.iter().flat_map(|&a| gpus.iter().map(move |&b| (a, b)));
        let pairs = pairs.filter(|&(a, b)| on_gpu && a < b);
        let nvlinks = pairs.map(|(a, b)| (a, b, topology.nvlinks(a, b)));
        Self {
            host: backend.host().identity().host_name,
            node,
            ports,
            gpus: (0..visible).map(card_of).collect(),
            nvlinks: nvlinks.filter(|&(_, _, links)| links > 0).collect(),
        }
    }
}

/// An idle GPU lowers its link's speed to save power, so for a GPU only the width counts.
fn card(bus_id: Option<String>, pci: Option<&PciFacts>, slows_when_idle: bool) -> Card {
    let degraded = pci.and_then(|pci| {
        let (mut link, best) = pci.link.zip(pci.max_link)?;
        if slows_when_idle {
            link.gt_per_s = best.gt_per_s;
        }
        (link != best).then(|| (format!("runs at {link}, not {best}"), link.gb_per_s()))
    });
    let bus_id = pci.map(|pci| pci.bus_id.clone()).filter(|id| !id.is_empty()).or(bus_id);
    Card { bus_id, degraded }
}

fn port(viability: &Viability, nic: usize, gpu: Option<usize>) -> Port {
    let topology = viability.topology();
    let placed = &topology.nics()[nic];
    let facts = viability.facts().nics.iter().find(|facts| facts.name == placed.name);
    let working = viability.port(nic);
    let fault = match (working, gpu) {
        (Err(obstacle), _) => Some(obstacle.to_string()),
        (Ok(_), Some(gpu)) => viability.gdr_over(gpu, nic).err().map(|why| why.to_string()),
        (Ok(_), None) => None,
    };
    Port {
        nic,
        name: viability.port_name(nic),
        card: card(placed.bus_id.clone(), facts.and_then(|facts| facts.pci.as_ref()), false),
        gpu,
        path: gpu.map(|gpu| topology.gpu_nic_path(gpu, nic)),
        gbit_per_s: working.map_or(0.0, |port| f64::from(port.info.rate_mbps) / 1e3),
        protocol: working.map(|port| port.address.protocol().to_owned()).unwrap_or_default(),
        fault,
        active: working.is_ok(),
        uses: uses(topology, nic, gpu),
    }
}

fn uses(topology: &Topology, nic: usize, gpu: Option<usize>) -> Vec<Shared> {
    let nic_slot = topology.slot(Device::Nic(nic));
    let Some(gpu) = gpu else {
        return vec![Shared::Vertex(nic_slot), Shared::Root];
    };
    let gpu_slot = topology.slot(Device::Gpu(gpu));
    let mut uses = vec![Shared::Vertex(nic_slot), Shared::Vertex(gpu_slot)];
    if topology.gpu_nic_path(gpu, nic) > PathType::Pxb {
        uses.push(Shared::Root);
    } else {
        // The uplink of each switch on the way, below the one where the two branches meet.
        let meeting = topology.meeting_point(gpu_slot, nic_slot);
        for slot in [gpu_slot, nic_slot] {
            let below = topology.ancestry(slot).take_while(|&vertex| Some(vertex) != meeting);
            uses.extend(below.skip(1).map(Shared::Vertex));
        }
    }
    uses
}
