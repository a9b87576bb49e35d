//! A machine as text: the NIC of each GPU, the matrix of paths, and the PCIe tree.

use std::fmt::{self, Display, Formatter};

use gdrkit::topology::{Device, PathType, VertexId, VertexKind};

use super::Machine;
use crate::table::Grid;
use crate::wording::count;

const LEGEND: &str = "\
NV#  that many NVLinks       PIX   one PCIe switch    PXB  several switches
PHB  a host bridge           NODE  two host bridges   SYS  the link between NUMA nodes";

impl Display for Machine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (gpus, nics) = (self.topology.gpus().len(), self.topology.nics().len());
        write!(f, "{}: {}, {}", self.title, count(gpus, "GPU"), count(nics, "NIC port"))?;
        if gpus > 0 {
            write!(f, "\n\n{}\n\n{}\n\n{LEGEND}", self.choices(), self.matrix())?;
        }
        if gpus + nics > 0 {
            writeln!(f)?;
            self.write_tree(f, None, 0)?;
        }
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nNote: {}", printable(note)))
    }
}

impl Machine {
    fn name(&self, device: Device) -> String {
        match device {
            Device::Gpu(_) => device.to_string(),
            Device::Nic(nic) => printable(&self.topology.nics()[nic].name),
        }
    }

    fn choices(&self) -> String {
        let topology = &self.topology;
        let matched: Vec<_> = self.matched.iter().copied().enumerate().collect();
        let as_near = |&(gpu, nic): &(usize, Option<usize>)| {
            let path = topology.gpu_nic_path(gpu, nic?);
            let others = (0..topology.nics().len())
                .filter(|&other| Some(other) != nic && topology.gpu_nic_path(gpu, other) == path)
                .map(|other| self.name(Device::Nic(other)));
            others.reduce(|names, name| names + " " + &name)
        };
        Grid::of(&matched)
            .text("GPU", |&(gpu, _)| Some(self.name(Device::Gpu(gpu))))
            .text("NIC", |(_, nic)| {
                Some(nic.map_or("none".to_owned(), |nic| self.name(Device::Nic(nic))))
            })
            .text("Path", |&(gpu, nic)| Some(topology.gpu_nic_path(gpu, nic?).to_string()))
            .text("As near", as_near)
            .build()
            .to_text()
    }

    fn matrix(&self) -> String {
        let topology = &self.topology;
        let cell = |from, gpu| match (topology.path(from, Device::Gpu(gpu)), from) {
            (PathType::Loc, _) => "X".to_owned(),
            (PathType::Nvl, Device::Gpu(peer)) => format!("NV{}", topology.nvlinks(peer, gpu)),
            (path, _) => path.to_string(),
        };
        let devices: Vec<Device> = topology.devices().collect();
        let mut grid = Grid::of(&devices).text("", |&device| Some(self.name(device)));
        for gpu in 0..topology.gpus().len() {
            grid = grid.text(&self.name(Device::Gpu(gpu)), |&from| Some(cell(from, gpu)));
        }
        grid.build().to_text()
    }

    fn write_tree(
        &self,
        f: &mut Formatter<'_>,
        parent: Option<VertexId>,
        depth: usize,
    ) -> fmt::Result {
        let vertices = self.topology.vertices().iter().enumerate();
        for (id, vertex) in vertices.filter(|(_, vertex)| vertex.parent == parent) {
            let what = match vertex.kind {
                VertexKind::NumaNode(Some(numa)) => format!("NUMA node {numa}"),
                VertexKind::NumaNode(None) => "NUMA node".to_owned(),
                VertexKind::HostBridge => "host bridge".to_owned(),
                VertexKind::Switch => "switch".to_owned(),
                VertexKind::Slot => self.slot_contents(id),
            };
            let mut words = vec![what, printable(&vertex.bus_id), vertex.link.to_string()];
            words.retain(|word| !word.is_empty());
            write!(f, "\n{}{}", "  ".repeat(depth), words.join("  "))?;
            self.write_tree(f, Some(id), depth + 1)?;
        }
        Ok(())
    }

    fn slot_contents(&self, slot: VertexId) -> String {
        let topology = &self.topology;
        let devices = topology.devices().filter(|&device| topology.slot(device) == slot);
        let names = devices.map(|device| {
            let rate = match (device, &self.cluster) {
                (Device::Gpu(_), _) => None,
                (Device::Nic(nic), Some(cluster)) => Some(cluster.nic_gbit_per_s(nic)),
                (Device::Nic(nic), None) => topology.nics()[nic].gbit_per_s,
            };
            self.name(device) + &rate.map(|rate| format!(" ({rate} Gb/s)")).unwrap_or_default()
        });
        names.collect::<Vec<_>>().join(", ")
    }
}

/// A file's names may hold terminal codes.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
