//! The checks that belong to no one device: libraries, drivers and limits.

use super::{Notes, Verdict, Viability, iommu_mode, size};
use crate::backend::host::{Iommu, Memlock};

/// What the benchmarks and a channel's staging buffers lock with their default sizes.
const MEMLOCK_NEEDED_BYTES: u64 = 256 << 20;

pub(super) fn diagnose(viability: &Viability, notes: &mut Notes) {
    drivers(viability, notes);
    memlock(viability, notes);
    iommu(viability, notes);
}

fn drivers(viability: &Viability, notes: &mut Notes) {
    let facts = viability.facts();
    let known = |version: &Option<String>| version.clone().unwrap_or_else(|| "unknown".into());
    notes.pass("kernel", format!("Linux {}", known(&facts.kernel_release)));
    match viability.gpus() {
        Ok(gpus) => {
            let (driver, cuda) = (known(&facts.gpu_driver_version), known(&facts.cuda_version));
            let evidence = format!("driver {driver}, CUDA {cuda}; GPUs visible: {}", gpus.len());
            notes.pass("CUDA", evidence);
        }
        Err(obstacle) => {
            let evidence = match facts.gpus.len() {
                0 => obstacle.to_string(),
                count => format!("{obstacle}; NVIDIA GPUs on the PCI bus: {count}"),
            };
            notes.fail("CUDA", evidence, &obstacle.fix());
        }
    }
    match &viability.no_nics {
        Some(obstacle) => notes.obstacle("verbs", Verdict::Fail, obstacle),
        None => {
            let working = viability.ports.iter().flatten().count();
            let evidence = format!("libibverbs loads; ports that work: {working}");
            match viability.nic_for(None) {
                Ok(_) => notes.pass("verbs", evidence),
                Err(_) => notes.fail("verbs", evidence, "see each NIC's check"),
            }
        }
    }
    if let Some(module) = &facts.peer_memory_module {
        notes.pass("peer memory", format!("a module is loaded ({module})"));
    }
}

fn memlock(viability: &Viability, notes: &mut Notes) {
    const SUBJECT: &str = "locked memory";
    const FIX: &str = "`ulimit -l unlimited` (memlock in /etc/security/limits.conf); for a \
        container, `--ulimit memlock=-1` or `--cap-add IPC_LOCK`; for Slurm, \
        LimitMEMLOCK=infinity in slurmd's unit and `srun --propagate=NONE`";
    let Memlock::Bytes(limit) = viability.facts().memlock else {
        return notes.pass(SUBJECT, "this process may lock any amount");
    };
    let seen = format!("this process may lock {} (memlock)", size(limit));
    if limit >= MEMLOCK_NEEDED_BYTES {
        let evidence = format!("{seen}; registering more host memory than that in all will fail");
        return notes.warn(SUBJECT, evidence, FIX);
    }
    let evidence = format!(
        "{seen}, where queues and staging buffers need {}; registration will fail as out of memory",
        size(MEMLOCK_NEEDED_BYTES)
    );
    // With no NIC, nothing runs into the limit yet.
    if viability.ports.is_empty() && viability.facts().nics.is_empty() {
        notes.warn(SUBJECT, evidence, FIX);
    } else {
        notes.fail(SUBJECT, evidence, FIX);
    }
}

fn iommu(viability: &Viability, notes: &mut Notes) {
    const SUBJECT: &str = "IOMMU";
    let facts = viability.facts();
    let gpus = facts.gpus.iter().enumerate();
    let gpus = gpus.map(|(index, gpu)| (&gpu.pci, format!("GPU {index}")));
    let nics = (facts.nics.iter()).filter_map(|nic| Some((nic.pci.as_ref()?, nic.name.clone())));
    let devices: Vec<_> = gpus.chain(nics).collect();
    if facts.gpus.is_empty() {
        return;
    }
    let modes = devices.iter().map(|(pci, name)| (iommu_mode(pci), name.clone()));
    let seen = super::list_groups(&super::group(modes));
    let any = |mode| devices.iter().any(|(pci, _)| pci.iommu == mode);
    if any(Some(Iommu::Translated)) {
        let evidence = format!("{seen}; remapped peer traffic can fault or deliver zeros");
        let fix = if facts.virtual_machine == Some(true) {
            "this is a virtual machine, so leave it on; ask its provider whether ATS is enabled on \
             the NIC, and test with `gdrkit bench write-bw`"
        } else {
            "boot with `iommu=pt` (`iommu.passthrough=1` on Arm)"
        };
        notes.warn(SUBJECT, evidence, fix);
    } else if any(None) {
        let how = "`cat /sys/bus/pci/devices/*/iommu_group/type`: DMA means translated";
        notes.unknown(SUBJECT, seen, how);
    } else {
        notes.pass(SUBJECT, seen);
    }
}
