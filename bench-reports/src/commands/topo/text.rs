//! A machine as text: the NIC of each GPU, the matrix of paths, and the PCIe tree.

use std::fmt::{self, Display, Formatter};

use comfy_table::{Table, presets};
use gdrkit::topology::{Device, PathType, VertexId, VertexKind};

use super::Machine;

const LEGEND: &str = "\
NV#  that many NVLinks       PIX   one PCIe switch    PXB  several switches
PHB  a host bridge           NODE  two host bridges   SYS  the link between NUMA nodes";

impl Display for Machine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (gpus, nics) = (self.topology.gpus().len(), self.topology.nics().len());
        write!(
            f,
            "{}: {}, {}",
            self.title,
            count(gpus, "GPU"),
            count(nics, "NIC port")
        )?;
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
        self.notes
            .iter()
            .try_for_each(|note| write!(f, "\nNote: {}", printable(note)))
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
        let rows = self.matched.iter().enumerate().map(|(gpu, &nic)| {
            let mut row = vec![self.name(Device::Gpu(gpu))];
            let Some(nic) = nic else {
                return [row, vec!["none".to_owned()]].concat();
            };
            let path = self.topology.gpu_nic_path(gpu, nic);
            let others = (0..self.topology.nics().len())
                .filter(|&other| other != nic && self.topology.gpu_nic_path(gpu, other) == path)
                .map(|other| self.name(Device::Nic(other)));
            row.extend([self.name(Device::Nic(nic)), path.to_string()]);
            row.push(others.collect::<Vec<_>>().join(" "));
            row
        });
        table(
            ["GPU", "NIC", "path", "as near"].map(str::to_owned).into(),
            rows,
        )
    }

    fn matrix(&self) -> String {
        let topology = &self.topology;
        let cell = |from, to| match (topology.path(from, to), from, to) {
            (PathType::Loc, ..) => "X".to_owned(),
            (PathType::Nvl, Device::Gpu(a), Device::Gpu(b)) => {
                format!("NV{}", topology.nvlinks(a, b))
            }
            (path, ..) => path.to_string(),
        };
        let gpus = || (0..topology.gpus().len()).map(Device::Gpu);
        let header = [String::new()]
            .into_iter()
            .chain(gpus().map(|gpu| self.name(gpu)));
        let rows = topology.devices().map(|from| {
            let cells = gpus().map(|to| cell(from, to));
            [self.name(from)].into_iter().chain(cells).collect()
        });
        table(header.collect(), rows)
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
        let devices = topology
            .devices()
            .filter(|&device| topology.slot(device) == slot);
        let names = devices.map(|device| {
            let rate = match (device, &self.cluster) {
                (Device::Gpu(_), _) => None,
                (Device::Nic(nic), Some(cluster)) => Some(cluster.nic_gbit_per_s(nic)),
                (Device::Nic(nic), None) => topology.nics()[nic].gbit_per_s,
            };
            self.name(device)
                + &rate
                    .map(|rate| format!(" ({rate} Gb/s)"))
                    .unwrap_or_default()
        });
        names.collect::<Vec<_>>().join(", ")
    }
}

fn table(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A file's names may hold terminal codes.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}
