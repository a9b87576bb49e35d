//! Which NIC each GPU should use.

use super::{Device, PathType, Topology, TopologyError};

impl Topology {
    /// The best NICs for `gpu` among those that are `usable`: the nearest, and of these the
    /// fastest. A transfer may be striped over them all.
    pub fn nearest_nics(&self, gpu: usize, usable: impl Fn(usize) -> bool) -> Vec<usize> {
        let (mut nics, mut nearest) = (Vec::new(), PathType::Sys);
        for nic in (0..self.nics.len()).filter(|&nic| usable(nic)) {
            let path = self.gpu_nic_path(gpu, nic);
            if path < nearest {
                nics.clear();
                nearest = path;
            }
            nics.extend((path == nearest).then_some(nic));
        }
        let rates = nics.iter().filter_map(|&nic| self.nics[nic].gbit_per_s);
        let fastest = rates.fold(0.0, f64::max);
        nics.retain(|&nic| self.nics[nic].gbit_per_s.is_none_or(|rate| rate >= fastest));
        nics
    }

    /// One NIC for each GPU, out of its [`nearest_nics`](Self::nearest_nics), shared out evenly
    /// over ports and then over cards. A GPU gets `None` only if no NIC is `usable`.
    pub fn match_nics(&self, usable: impl Fn(usize) -> bool) -> Vec<Option<usize>> {
        let mut choices: Vec<(usize, Vec<usize>)> =
            (0..self.gpus.len()).map(|gpu| (gpu, self.nearest_nics(gpu, &usable))).collect();
        // In a tree, two GPUs' choices are nested or apart: those with fewest must pick first.
        choices.sort_by_key(|(_, nics)| nics.len());
        let mut port_users = vec![0; self.nics.len()];
        let mut card_users = vec![0; self.vertices.len()];
        let mut matched = vec![None; self.gpus.len()];
        for (gpu, nics) in choices {
            let card = |nic| self.slot(Device::Nic(nic));
            let users = |&nic: &usize| (port_users[nic], card_users[card(nic)]);
            matched[gpu] = nics.into_iter().min_by_key(users);
            if let Some(nic) = matched[gpu] {
                port_users[nic] += 1;
                card_users[card(nic)] += 1;
            }
        }
        matched
    }

    /// The NIC of each GPU by an explicit choice: one name for each GPU (repeats are allowed), or
    /// one name for all.
    ///
    /// # Errors
    /// If the number of names is neither, or a name is unknown.
    pub fn match_named_nics(&self, names: &[impl AsRef<str>]) -> Result<Vec<usize>, TopologyError> {
        let gpus = self.gpus.len();
        if names.len() != gpus && names.len() != 1 {
            let names = names.len();
            return Err(TopologyError::WrongNicCount { names, gpus });
        }
        let names = names.iter().cycle().take(gpus);
        names.map(|name| self.find_nic(name.as_ref())).collect()
    }

    /// The index of the NIC `mlx5_0` (its first port) or `mlx5_0:2` (that port).
    ///
    /// # Errors
    /// If there is none; the error lists the names.
    pub fn find_nic(&self, name: &str) -> Result<usize, TopologyError> {
        let name = name.trim();
        let with_port = name.rsplit_once(':');
        let found = self.nics.iter().position(|nic| {
            nic.name == name
                || with_port
                    .is_some_and(|(of, port)| of == nic.name && port.parse() == Ok(nic.port))
        });
        found.ok_or_else(|| TopologyError::UnknownNic {
            name: name.to_owned(),
            known: self.nics.iter().map(|nic| nic.name.clone()).collect(),
        })
    }
}
