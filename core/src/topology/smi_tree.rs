//! From the matrix of `nvidia-smi topo -m` to a PCIe tree that would print it.

use super::{
    Device, PathType, PcieLink, Topology, TopologyBuilder, TopologyGpu, TopologyNic, VertexId,
};

/// No GPU has more NVLinks than this.
const MAX_NVLINKS: u32 = 18;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cell {
    Path(PathType),
    NvLink(u32),
}

pub(super) struct Column {
    pub is_gpu: bool,
    pub name: String,
    pub numa_node: Option<u32>,
}

/// A symmetric matrix. The last rows may be missing.
#[derive(Default)]
pub(super) struct Matrix {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Cell>>,
}

impl Matrix {
    pub(super) fn into_topology(self) -> Topology {
        let mut builder = TopologyBuilder::new();
        let slots = self.add_trees(&mut builder);
        let devices: Vec<Device> = (self.columns.iter().zip(slots))
            .map(|(column, slot)| add_device(&mut builder, column, slot))
            .collect();
        let switched = self.nvswitch_links();
        for (a, &from) in devices.iter().enumerate() {
            if let (Device::Gpu(gpu), Some(links)) = (from, switched) {
                builder.gpu_mut(gpu).nvswitch_links = links;
            }
            for (b, &to) in devices[..a].iter().enumerate() {
                match (self.cell(a, b), from, to) {
                    (Some(Cell::Path(path)), ..) => builder.state_path(from, to, path),
                    (Some(Cell::NvLink(links)), Device::Gpu(a), Device::Gpu(b))
                        if switched.is_none() =>
                    {
                        builder.set_nvlinks(a, b, links);
                    }
                    _ => {}
                }
            }
        }
        if self.rows.len() < self.columns.len() {
            builder
                .note("the NICs' rows are missing: paths between NICs follow from the GPUs' rows");
        }
        builder.build()
    }

    fn cell(&self, a: usize, b: usize) -> Option<Cell> {
        self.rows.get(a.min(b)).map(|row| row[a.max(b)])
    }

    fn path(&self, a: usize, b: usize) -> Option<PathType> {
        match self.cell(a, b)? {
            Cell::Path(path) => Some(path),
            Cell::NvLink(_) => None,
        }
    }

    /// The matrix does not show NVSwitches. They are there if all pairs of GPUs have the same
    /// number of links, and a GPU could not have that many to each of the others.
    fn nvswitch_links(&self) -> Option<u32> {
        let gpus: Vec<usize> =
            (0..self.columns.len()).filter(|&at| self.columns[at].is_gpu).collect();
        let Cell::NvLink(links) = self.cell(*gpus.first()?, *gpus.get(1)?)? else {
            return None;
        };
        let is_same = |a, b| a == b || self.cell(a, b) == Some(Cell::NvLink(links));
        let all_same = gpus.iter().all(|&a| gpus.iter().all(|&b| is_same(a, b)));
        (all_same && links * (gpus.len() as u32 - 1) > MAX_NVLINKS).then_some(links)
    }

    /// Returns the slot of each column.
    fn add_trees(&self, builder: &mut TopologyBuilder) -> Vec<VertexId> {
        let unknown = PcieLink::default();
        let mut slots = vec![0; self.columns.len()];
        for numa_group in self.numa_groups() {
            let numa = builder.add_numa_node(self.numa_node(&numa_group));
            for bridge_group in self.groups(&numa_group, PathType::Phb) {
                let bridge = builder.add_host_bridge(numa);
                for switched in self.groups(&bridge_group, PathType::Pxb) {
                    let leaves = self.groups(&switched, PathType::Pix);
                    let top = match leaves.len() {
                        1 => bridge,
                        _ => builder.add_switch(bridge, "", unknown),
                    };
                    for leaf in leaves {
                        let parent = match switched.len() {
                            1 => top,
                            _ => builder.add_switch(top, "", unknown),
                        };
                        for column in leaf {
                            slots[column] = builder.add_slot(parent, "", unknown);
                        }
                    }
                }
            }
        }
        slots
    }

    /// NVLink hides the PCIe path between two GPUs. Where no NIC gives it away either, GPUs of
    /// the same NUMA affinity are put together.
    fn numa_groups(&self) -> Vec<Vec<usize>> {
        let all: Vec<usize> = (0..self.columns.len()).collect();
        let mut merged: Vec<Vec<usize>> = Vec::new();
        for group in self.groups(&all, PathType::Node) {
            let fits = |other: &&mut Vec<usize>| {
                let is_hidden = |&a| group.iter().all(|&b| self.path(a, b).is_none());
                self.numa_node(other) == self.numa_node(&group) && other.iter().all(is_hidden)
            };
            match merged.iter_mut().find(fits) {
                Some(other) => other.extend(group),
                None => merged.push(group),
            }
        }
        merged
    }

    fn numa_node(&self, group: &[usize]) -> Option<u32> {
        group.iter().find_map(|&at| self.columns[at].numa_node)
    }

    /// Splits `columns` into the groups that paths no longer than `limit` connect.
    fn groups(&self, columns: &[usize], limit: PathType) -> Vec<Vec<usize>> {
        let mut left = columns.to_vec();
        let mut groups = Vec::new();
        while !left.is_empty() {
            let mut group = vec![left.remove(0)];
            let mut reached = 0;
            while let Some(&from) = group.get(reached) {
                let is_near = |to: &mut usize| self.path(from, *to).is_some_and(|p| p <= limit);
                group.extend(left.extract_if(.., is_near));
                reached += 1;
            }
            groups.push(group);
        }
        groups
    }
}

fn add_device(builder: &mut TopologyBuilder, column: &Column, slot: VertexId) -> Device {
    if column.is_gpu {
        let gpu = TopologyGpu { numa_node: column.numa_node, ..TopologyGpu::default() };
        Device::Gpu(builder.add_gpu(slot, gpu))
    } else {
        Device::Nic(builder.add_nic(slot, TopologyNic::named(&column.name)))
    }
}
