//! Which GPUs and NICs a machine has, and where sysfs keeps each.
//!
//! The libraries' lists come first, since indices and names must be theirs. Where a library cannot
//! be used, the kernel's list stands in, so that a report can still say what is plugged in.

use std::path::{Path, PathBuf};

use gdrkit::backend::CudaCode;
use gdrkit::backend::gpu::GpuInfo;
use gdrkit::{Gpu, Verbs};

use super::nvml::{ManagedGpu, Nvml};
use super::sysfs;
use crate::{Cuda, Ibverbs};

const NVIDIA: &str = "0x10de";
/// The PCI classes of VGA and 3D controllers.
const GPU_CLASSES: [&str; 2] = ["0x0300", "0x0302"];

pub(super) struct Inventory {
    pub(super) root: PathBuf,
    pub(super) gpus: Vec<FoundGpu>,
    /// The names of the NICs that the topology holds.
    pub(super) nics: Vec<String>,
    /// NVML's version of the kernel driver.
    pub(super) driver_version: Option<String>,
    pub(super) cuda_version: Option<String>,
    /// The library that listed `nics`, if one did.
    pub(super) verbs: Option<Ibverbs>,
}

pub(super) struct FoundGpu {
    pub(super) bus_id: String,
    pub(super) cuda: Option<GpuInfo>,
    pub(super) nvml: Option<ManagedGpu>,
}

impl Inventory {
    pub(super) fn of_tree(root: &Path) -> Self {
        let functions = root.join("sys/bus/pci/devices");
        let is_gpu = |bus_id: &String| {
            let read = |file| sysfs::text(functions.join(bus_id).join(file)).unwrap_or_default();
            read("vendor") == NVIDIA
                && GPU_CLASSES.iter().any(|class| read("class").starts_with(class))
        };
        let gpus = sysfs::names(&functions).into_iter().filter(is_gpu);
        Self {
            root: root.to_owned(),
            gpus: gpus.map(|bus_id| FoundGpu { bus_id, cuda: None, nvml: None }).collect(),
            nics: sysfs::names(root.join("sys/class/infiniband")),
            driver_version: None,
            cuda_version: None,
            verbs: None,
        }
    }

    pub(super) fn live() -> Self {
        let mut inventory = Self::of_tree(Path::new("/"));
        match Cuda::default().devices() {
            Ok(gpus) => {
                let found = gpus.iter().map(|gpu| FoundGpu {
                    bus_id: gpu.bus_id.clone(),
                    cuda: Some(gpu.clone()),
                    nvml: None,
                });
                inventory.gpus = found.collect();
            }
            // The driver works, and this process was given none of the GPUs.
            Err(error) if error.is(CudaCode::NO_DEVICE) => inventory.gpus.clear(),
            Err(_) => {}
        }
        inventory.cuda_version = Cuda::version();
        if let Some(nvml) = Nvml::open() {
            inventory.driver_version = nvml.driver_version();
            for gpu in &mut inventory.gpus {
                gpu.nvml = nvml.gpu(&gpu.bus_id);
            }
        }
        let verbs = Ibverbs::default();
        if let Some(names) = verbs.device_names().ok().filter(|names| !names.is_empty()) {
            inventory.nics = names.to_vec();
            inventory.verbs = Some(verbs);
        }
        inventory
    }

    /// The resolved folder of a GPU's PCI function.
    pub(super) fn gpu_function(&self, gpu: &FoundGpu) -> Option<PathBuf> {
        let link = self.root.join("sys/bus/pci/devices").join(&gpu.bus_id);
        link.canonicalize().ok()
    }

    pub(super) fn nic_folder(&self, name: &str) -> PathBuf {
        self.root.join("sys/class/infiniband").join(name)
    }

    /// The resolved folder of a NIC's PCI function. A sub-function's is its parent's.
    pub(super) fn nic_function(&self, name: &str) -> Option<PathBuf> {
        let device = self.nic_folder(name).join("device").canonicalize().ok()?;
        let function = device.ancestors().find(|folder| sysfs::is_pci_function(folder));
        function.map(Path::to_owned)
    }
}
