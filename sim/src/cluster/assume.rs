//! Completing a topology file into a machine that can be simulated, saying what was assumed.

use std::sync::Arc;

use gdrkit::topology::{
    PcieLink, Topology, TopologyBuilder, TopologyGpu, TopologyNic, VertexId, VertexKind,
};

use super::machine::spread;
use super::{Hardware, PcieModel};

/// With this many GPUs, a skeleton file is taken for a board with NVSwitches.
const BOARD_GPUS: usize = 8;

/// The preset whose GPUs are most like the file's, by the best evidence that it has.
pub(super) fn nearest_preset(topology: &Topology) -> &'static str {
    let gpus = topology.gpus();
    let has_nvlink = (1..gpus.len()).any(|peer| topology.nvlinks(0, peer) > 0);
    if !has_nvlink && !may_hide_nvswitch(topology) {
        return "pcie-roce";
    }
    let by_capability = gpus[0].compute_capability.map(|(major, _)| major);
    let direct: u32 = (1..gpus.len()).map(|peer| topology.direct_nvlinks(0, peer)).sum();
    let by_nvlinks = match direct + gpus[0].nvswitch_links {
        0 => None,
        1..=6 => Some(7),
        7..=12 => Some(8),
        _ => Some(9),
    };
    let speeds = topology.vertices().iter().filter_map(|at| at.link.gt_per_s);
    let by_pcie = speeds.map(|gt| (gt as u32).ilog2() + 4).max();
    match by_capability.or(by_nvlinks).or(by_pcie) {
        Some(..=7) => "v100-edr",
        Some(8) => "a100-hdr",
        _ => "h100-ndr",
    }
}

/// A skeleton knows its GPUs by PCI class alone, so it cannot show NVLink.
fn may_hide_nvswitch(topology: &Topology) -> bool {
    let gpus = topology.gpus();
    let is_bare = |gpu: &TopologyGpu| gpu.bus_id.is_some() && gpu.gdr.is_none();
    gpus.len() >= BOARD_GPUS
        && gpus.iter().all(is_bare)
        && (1..gpus.len()).all(|peer| topology.nvlinks(0, peer) == 0)
}

/// Makes `file`, which was read from `text`, the machine of `hardware`.
pub(super) fn install(hardware: &mut Hardware, file: Topology, text: &str) {
    hardware.assumptions.extend_from_slice(file.notes());
    let mut builder = TopologyBuilder::from(file.clone());
    complete_gpus(hardware, &file, &mut builder);
    complete_nics(hardware, &file, &mut builder);
    number_ports(&file, &mut builder);
    let topology = builder.build();
    describe_pcie(hardware, &topology);
    hardware.topology = Arc::new(topology);
    hardware.machine.text = Some(text.into());
}

/// NCCL counts a card's second function as port 2, where verbs has a second device with one port.
fn number_ports(file: &Topology, builder: &mut TopologyBuilder) {
    for (index, nic) in file.nics().iter().enumerate() {
        let earlier = file.nics()[..index].iter().filter(|it| it.name == nic.name);
        builder.nic_mut(index).port = (earlier.count() as u8).saturating_add(1);
    }
}

fn host_bridges(topology: &Topology) -> Vec<VertexId> {
    let vertices = topology.vertices();
    let is_bridge = |&at: &VertexId| vertices[at].kind == VertexKind::HostBridge;
    (0..vertices.len()).filter(is_bridge).collect()
}

fn complete_gpus(hardware: &mut Hardware, file: &Topology, builder: &mut TopologyBuilder) {
    let shape = hardware.machine.shape;
    if file.gpus().is_empty() {
        for bridge in spread(shape.gpus, &host_bridges(file)) {
            let slot = builder.add_slot(bridge, "", PcieLink::default());
            builder.add_gpu(slot, TopologyGpu::default());
        }
        hardware.assumptions.push(format!(
            "the file shows no GPU: {} are assumed, spread over its host bridges",
            shape.gpus
        ));
    } else if may_hide_nvswitch(file) && shape.nvswitch_links > 0 {
        for gpu in 0..file.gpus().len() {
            builder.gpu_mut(gpu).nvswitch_links = shape.nvswitch_links;
        }
        hardware.assumptions.push(format!(
            "the file cannot show NVLink: each GPU is assumed to have {} links to NVSwitches",
            shape.nvswitch_links
        ));
    }
    if let Some(capability) = file.gpus().iter().find_map(|gpu| gpu.compute_capability) {
        hardware.models.gpu.compute_capability = capability;
    }
}

fn complete_nics(hardware: &mut Hardware, file: &Topology, builder: &mut TopologyBuilder) {
    let model = &hardware.models.nic;
    let (rate, layer) = (model.gbit_per_s, model.link_layer);
    let assumptions = &mut hardware.assumptions;
    if file.nics().is_empty() {
        let slot = builder.add_slot(host_bridges(file)[0], "", PcieLink::default());
        builder.add_nic(slot, TopologyNic::named("mlx5_0"));
        assumptions.push(format!(
            "the file shows no NIC: one (mlx5_0, {rate} Gb/s {layer}) is assumed on its first host bridge"
        ));
    } else if file.nics().iter().any(|nic| nic.gbit_per_s.is_none()) {
        assumptions.push(format!(
            "NICs whose speed the file does not give are assumed to be {rate} Gb/s {layer}"
        ));
    } else {
        assumptions.push(format!("the NICs are assumed to carry {layer}, with MTU {}", model.mtu));
    }
    let mut without_gdr = Vec::new();
    for (index, nic) in file.nics().iter().enumerate() {
        if nic.gdr == Some(false) {
            builder.nic_mut(index).gdr = None;
            without_gdr.push(nic.name.clone());
        }
    }
    for (index, gpu) in file.gpus().iter().enumerate() {
        if gpu.gdr == Some(false) {
            builder.gpu_mut(index).gdr = None;
            without_gdr.push(format!("GPU{index}"));
        }
    }
    if !without_gdr.is_empty() {
        assumptions.push(format!(
            "the file says gdr=\"0\" of {}: GPUDirect RDMA is simulated as if it had been set up",
            without_gdr.join(", ")
        ));
    }
}

fn describe_pcie(hardware: &mut Hardware, topology: &Topology) {
    let PcieModel { gt_per_s, width, .. } = hardware.models.pcie;
    let vertices = topology.vertices().iter();
    let links = vertices
        .filter(|at| matches!(at.kind, VertexKind::Switch | VertexKind::Slot))
        .map(|at| at.link);
    let (mut unknown, mut unreal) = (0, 0);
    for link in links {
        match (link.gt_per_s, link.width) {
            (Some(speed), _) if speed < PcieModel::SLOWEST_GT_PER_S => unreal += 1,
            (None, _) | (_, None) => unknown += 1,
            _ => {}
        }
    }
    if unknown > 0 {
        hardware.assumptions.push(format!(
            "PCIe links without a speed or width ({unknown}) are assumed to have {gt_per_s} GT/s or x{width}"
        ));
    }
    if unreal > 0 {
        hardware.assumptions.push(format!(
            "PCIe links that claim less than {} GT/s ({unreal}) are taken for virtual or idle ones, \
             and assumed to be {gt_per_s} GT/s x{width}",
            PcieModel::SLOWEST_GT_PER_S
        ));
    }
}
