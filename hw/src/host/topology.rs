//! The machine's [`Topology`], from sysfs and NVML.

use std::path::Path;

use gdrkit::Verbs;
use gdrkit::backend::Result;
use gdrkit::topology::{PcieLink, Topology, TopologyBuilder, TopologyGpu, TopologyNic, VertexId};

use super::inventory::Inventory;
use super::nvml::NvLink;
use super::sysfs;
use crate::Ibverbs;

pub(super) fn read(inventory: &Inventory) -> Topology {
    let mut builder = TopologyBuilder::new();
    add_gpus(&mut builder, inventory);
    for name in &inventory.nics {
        add_nic(&mut builder, inventory, name);
    }
    builder.build()
}

fn add_gpus(builder: &mut TopologyBuilder, inventory: &Inventory) {
    for (index, gpu) in inventory.gpus.iter().enumerate() {
        let function = inventory.gpu_function(gpu);
        if function.is_none() {
            builder.note(format!("sysfs does not show GPU {index}, so its place is unknown"));
        }
        if gpu.cuda.is_none() {
            builder.note(
                "CUDA did not list the GPUs, so they are in the order of their PCI addresses",
            );
        }
        let nvlinks = gpu.nvml.as_ref().map_or(&[][..], |nvml| &nvml.nvlinks);
        let count = |far: NvLink| nvlinks.iter().filter(|link| **link == far).count() as u32;
        let slot = slot(builder, function.as_deref());
        let described = TopologyGpu {
            bus_id: Some(gpu.bus_id.clone()),
            compute_capability: gpu.cuda.as_ref().map(|cuda| cuda.compute_capability),
            gdr: gpu.cuda.as_ref().map(|cuda| cuda.rdma_supported),
            nvswitch_links: count(NvLink::Switch),
            ..TopologyGpu::default()
        };
        builder.add_gpu(slot, described);
        for (peer, earlier) in inventory.gpus[..index].iter().enumerate() {
            match count(NvLink::Device(earlier.bus_id.clone())) {
                0 => {}
                links => builder.set_nvlinks(peer, index, links),
            }
        }
    }
}

fn add_nic(builder: &mut TopologyBuilder, inventory: &Inventory, name: &str) {
    let function = inventory.nic_function(name);
    let slot = slot(builder, function.as_deref());
    let folder = inventory.nic_folder(name).join("ports");
    let rate = |port: u8| sysfs::number(folder.join(format!("{port}/rate")));
    let numbers = sysfs::names(&folder).into_iter().filter_map(|port| port.parse().ok());
    let mut ports: Vec<(u8, Option<f64>)> = numbers.map(|port| (port, rate(port))).collect();
    if ports.is_empty() {
        let asked = inventory.verbs.as_ref().and_then(|verbs| ask_ports(verbs, name).ok());
        ports = asked.unwrap_or(vec![(1, None)]);
    }
    for (port, gbit_per_s) in ports {
        let nic = TopologyNic {
            port,
            bus_id: function.as_deref().map(sysfs::name),
            gbit_per_s: gbit_per_s.filter(|rate| rate.is_finite() && *rate > 0.0),
            ..TopologyNic::named(name)
        };
        builder.add_nic(slot, nic);
    }
}

/// The ports and rates of a NIC that the library lists and sysfs does not.
fn ask_ports(verbs: &Ibverbs, name: &str) -> Result<Vec<(u8, Option<f64>)>> {
    let device = verbs.open(name)?;
    let rate = |port| Ok(f64::from(verbs.query_port(&device, port)?.rate_mbps) / 1000.0);
    let ports = 1..=verbs.query_device(&device)?.ports;
    ports.map(|port| rate(port).map(|rate| (port, Some(rate)))).collect()
}

fn slot(builder: &mut TopologyBuilder, function: Option<&Path>) -> VertexId {
    let numa_node = function.and_then(|function| sysfs::number(function.join("numa_node")));
    let path = function.unwrap_or(Path::new("")).to_string_lossy();
    builder.sysfs_slot(&path, numa_node, |folder| best_link(Path::new(folder)))
}

/// The best that both ends of a function's link can do. The present speed will not serve, because an
/// idle GPU lowers it.
fn best_link(function: &Path) -> PcieLink {
    let own = sysfs::link(function, "max");
    let above = sysfs::link(function.parent().unwrap_or(function), "max");
    PcieLink {
        gt_per_s: own.gt_per_s.into_iter().chain(above.gt_per_s).reduce(f64::min),
        width: own.width.into_iter().chain(above.width).min(),
    }
}
