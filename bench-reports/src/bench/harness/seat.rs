//! The GPU and the NIC of one rank.

use anyhow::Result;
use gdrkit::backend::gpu::MemoryKind;
use gdrkit::nic::Nic;
use gdrkit::topology::Device;
use gdrkit::viability::{Settings, Viability};
use gdrkit::{Backend, Host};

use super::{Refusal, Session};
use crate::bench::{Memory, What};

pub struct Seat {
    pub settings: Settings,
    pub viability: Viability,
    pub gpu: Option<usize>,
    pub memory: Memory,
}

impl Seat {
    pub fn take<B: Backend>(backend: &B, session: &Session, local_rank: usize) -> Result<Self> {
        let options = &session.options;
        let settings = Settings {
            nics: nth(&options.nics, local_rank).into_iter().collect(),
            nic: options.nic_settings,
            ..Settings::default()
        };
        let viability = Viability::check(backend, &settings);
        let viability = viability.map_err(|error| Refusal(format!("--nic: {error}")))?;
        let visible = viability.gpus().map_or(0, <[_]>::len);
        if let Some(gpu) = options.gpus.iter().find(|&&gpu| gpu >= visible && visible > 0) {
            let last = visible - 1;
            return Err(Refusal(format!("--gpu {gpu}: this process sees GPUs 0 to {last}")).into());
        }
        let gpu =
            (visible > 0).then(|| nth(&options.gpus, local_rank).unwrap_or(local_rank % visible));
        let only_a_nic = gpu.is_none() && viability.nic_for(None).is_ok();
        let memory = options.memory.unwrap_or(if session.is_suite() && only_a_nic {
            Memory::Host
        } else {
            Memory::Gpu
        });
        Ok(Self { settings, viability, gpu, memory })
    }

    /// The hardware that `what` needs and this rank lacks, one line for each part.
    pub fn lacks(&self, what: What) -> Vec<String> {
        let mut lines = Vec::new();
        let nic = self.viability.nic_for(self.gpu);
        if let (Err(obstacle), true) =
            (self.viability.gpus(), self.memory == Memory::Gpu || what == What::Copy)
        {
            let instead =
                if nic.is_ok() && what != What::Copy { "; or pass --memory host" } else { "" };
            lines.push(format!("no GPU: {obstacle} (fix: {}{instead})", obstacle.fix()));
        }
        if let (Err(not_viable), true) = (nic, what.is_raw_verbs()) {
            lines.push(not_viable.to_string());
        }
        lines
    }

    pub fn memory_kind(&self) -> MemoryKind {
        match (self.memory, self.gpu) {
            (Memory::Gpu, Some(gpu)) => MemoryKind::Gpu(gpu),
            _ => MemoryKind::Host,
        }
    }

    pub fn open_nic<B: Backend>(&self, backend: &B) -> Result<Nic<B>> {
        Ok(self.viability.open(backend, self.viability.nic_for(self.gpu)?)?)
    }

    /// Keeps the calling thread on the CPUs next to its NIC, or without one next to its GPU.
    pub fn pin_thread(&self, host: &impl Host) {
        let topology = self.viability.topology();
        let nic = self.viability.nic_for(self.gpu).ok().map(Device::Nic);
        let gpu = self.gpu.filter(|&gpu| gpu < topology.gpus().len()).map(Device::Gpu);
        let device = nic.or(gpu);
        if let Some(node) = device.and_then(|device| super::machine::numa_node(topology, device)) {
            // A launcher may have bound this process to other CPUs, and then its choice stands.
            let _ = host.pin_thread(node);
        }
    }
}

fn nth<T: Clone>(list: &[T], index: usize) -> Option<T> {
    list.get(index.checked_rem(list.len())?).cloned()
}
