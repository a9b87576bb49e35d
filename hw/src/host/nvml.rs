//! What only NVIDIA's management library knows of a GPU: free BAR1 space, and NVLink.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr;

use crate::library::{functions, text};

type Device = *mut c_void;

const SUCCESS: c_int = 0;
/// Above every GPU's count. A link that a GPU lacks is refused.
const MAX_LINKS: c_uint = 64;
const REMOTE_IS_SWITCH: c_uint = 2;

/// `nvmlBAR1Memory_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bar1 {
    pub(super) total_bytes: u64,
    pub(super) free_bytes: u64,
    used_bytes: u64,
}

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct PciInfo {
    legacy_bus_id: [c_char; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    ids: [c_uint; 2],
    bus_id: [c_char; 32],
}

functions! {
    Functions from "libnvidia-ml.so.1" {
        fn nvmlInit_v2() -> c_int;
        fn nvmlShutdown() -> c_int;
        fn nvmlSystemGetDriverVersion(*mut c_char, c_uint) -> c_int;
        fn nvmlDeviceGetHandleByPciBusId_v2(*const c_char, *mut Device) -> c_int;
        fn nvmlDeviceGetBAR1MemoryInfo(Device, *mut Bar1) -> c_int;
        fn nvmlDeviceGetNvLinkState(Device, c_uint, *mut c_uint) -> c_int;
        fn nvmlDeviceGetNvLinkRemotePciInfo_v2(Device, c_uint, *mut PciInfo) -> c_int;
        fn nvmlDeviceGetNvLinkRemoteDeviceType(Device, c_uint, *mut c_uint) -> c_int;
    }
}

/// What is at the far end of an NVLink.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum NvLink {
    Down,
    Switch,
    /// The device with this PCI address.
    Device(String),
    /// It is up, and NVML does not say more.
    Unknown,
}

pub(super) struct ManagedGpu {
    pub(super) bar1: Option<Bar1>,
    pub(super) nvlinks: Vec<NvLink>,
}

/// The library, initialised until this is dropped.
pub(super) struct Nvml(Functions);

impl Nvml {
    pub(super) fn open() -> Option<Self> {
        let functions = Functions::load().ok()?;
        // SAFETY: the call has no conditions.
        (unsafe { (functions.nvmlInit_v2)() } == SUCCESS).then(|| Self(functions))
    }

    pub(super) fn driver_version(&self) -> Option<String> {
        let mut version = [0; 80];
        // SAFETY: the length is the buffer's.
        let status = unsafe { (self.0.nvmlSystemGetDriverVersion)(version.as_mut_ptr(), 80) };
        (status == SUCCESS).then(|| text(&version))
    }

    pub(super) fn gpu(&self, bus_id: &str) -> Option<ManagedGpu> {
        let bus_id = CString::new(bus_id).ok()?;
        let (mut device, mut bar1) = (ptr::null_mut(), Bar1::default());
        // SAFETY: the pointers are to live values, and the handle is used only if NVML gave it.
        unsafe {
            if (self.0.nvmlDeviceGetHandleByPciBusId_v2)(bus_id.as_ptr(), &mut device) != SUCCESS {
                return None;
            }
            let has_bar1 = (self.0.nvmlDeviceGetBAR1MemoryInfo)(device, &mut bar1) == SUCCESS;
            Some(ManagedGpu {
                bar1: has_bar1.then_some(bar1),
                nvlinks: (0..MAX_LINKS).filter_map(|link| self.nvlink(device, link)).collect(),
            })
        }
    }

    /// # Safety
    /// `device` is a handle that NVML gave.
    unsafe fn nvlink(&self, device: Device, link: c_uint) -> Option<NvLink> {
        let (mut up, mut kind, mut far) = (0, 0, PciInfo::default());
        // SAFETY: the pointers are to live values.
        unsafe {
            if (self.0.nvmlDeviceGetNvLinkState)(device, link, &mut up) != SUCCESS {
                return None;
            }
            (self.0.nvmlDeviceGetNvLinkRemoteDeviceType)(device, link, &mut kind);
            let has_address =
                (self.0.nvmlDeviceGetNvLinkRemotePciInfo_v2)(device, link, &mut far) == SUCCESS;
            Some(match (up, kind) {
                (0, _) => NvLink::Down,
                (_, REMOTE_IS_SWITCH) => NvLink::Switch,
                _ if has_address => NvLink::Device(format!(
                    "{:04x}:{:02x}:{:02x}.0",
                    far.domain, far.bus, far.device
                )),
                _ => NvLink::Unknown,
            })
        }
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: it pairs with this value's own `nvmlInit_v2`; NVML counts its users.
        unsafe { (self.0.nvmlShutdown)() };
    }
}
