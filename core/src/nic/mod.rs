//! An open NIC port: what every user of verbs needs before its first request.
//!
//! A [`Nic`] holds the three pieces of policy that the raw layer leaves out: which GID to use, how
//! memory gets registered ([`Nic::register`]), and how a queue pair gets connected
//! ([`Nic::connect`]).
//!
//! ```
//! use gdrkit::backend::verbs::{Access, QpConfig};
//! use gdrkit::nic::{Nic, NicError, NicSettings, QpAddress};
//!
//! fn connect<B: gdrkit::Backend>(
//!     backend: &B,
//!     swap_with_peer: impl FnOnce(QpAddress) -> QpAddress,
//! ) -> Result<(), NicError> {
//!     let nic = Nic::open(backend, "mlx5_0", &NicSettings::default())?;
//!     let cq = nic.create_cq(128)?;
//!     let qp = nic.create_qp(&QpConfig::new(&cq, 64), Access::ALL_RIGHTS)?;
//!     let link = nic.connect(&qp, &swap_with_peer(nic.address(&qp)))?;
//!     println!("connected with an MTU of {}", link.mtu_bytes);
//!     Ok(())
//! }
//! ```

mod connect;
mod error;
mod gid;
mod register;
mod settings;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

pub use connect::{Link, PortAddress, QpAddress};
pub use error::NicError;
pub use gid::{GidReach, GidTable, best_gid};
pub use register::{GpuRoute, Registration};
pub use settings::NicSettings;

use crate::backend::host::MachineFacts;
use crate::backend::verbs::{DeviceInfo, GidEntry, PortInfo, PortState};
use crate::{Backend, Host, Verbs};

/// A backend's completion queue.
pub type Cq<B> = <<B as Backend>::Verbs as Verbs>::Cq;
/// A backend's queue pair.
pub type Qp<B> = <<B as Backend>::Verbs as Verbs>::Qp;
/// A backend's shared receive queue.
pub type Srq<B> = <<B as Backend>::Verbs as Verbs>::Srq;

/// Tells one opened [`Nic`], with its clones, from every other in the process. Keys are valid only
/// on the `Nic` that made them, so this is what a registration cache looks up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NicId(u64);

/// One active port of an open device, with a GID and a protection domain. Clones share them all.
#[derive(Clone)]
pub struct Nic<B: Backend>(Arc<Opened<B>>);

struct Opened<B: Backend> {
    domain: <B::Verbs as Verbs>::Domain,
    device: <B::Verbs as Verbs>::Device,
    backend: B,
    id: NicId,
    name: Arc<str>,
    info: DeviceInfo,
    port: u8,
    port_info: PortInfo,
    gid: GidEntry,
    takes_dmabuf: bool,
    facts: Arc<MachineFacts>,
    settings: NicSettings,
}

impl<B: Backend> Nic<B> {
    /// Opens the first active port of the device `name`.
    ///
    /// # Errors
    /// If the device does not open, no port is active, or the settings do not fit it.
    #[track_caller]
    pub fn open(backend: &B, name: &str, settings: &NicSettings) -> Result<Self, NicError> {
        Self::open_on(backend, name, None, settings)
    }

    /// Opens one port, counted from 1, of the device `name`.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    #[track_caller]
    pub fn open_port(
        backend: &B,
        name: &str,
        port: u8,
        settings: &NicSettings,
    ) -> Result<Self, NicError> {
        Self::open_on(backend, name, Some(port), settings)
    }

    #[track_caller]
    fn open_on(
        backend: &B,
        name: &str,
        port: Option<u8>,
        settings: &NicSettings,
    ) -> Result<Self, NicError> {
        settings.check()?;
        let verbs = backend.verbs();
        let name: Arc<str> = name.into();
        let device = verbs.open(&name)?;
        let info = verbs.query_device(&device)?;
        let (mut port, last_port) = port.map_or((1, info.ports), |port| (port, port));
        let mut port_info = verbs.query_port(&device, port)?;
        while port_info.state != PortState::Active && port < last_port {
            port += 1;
            port_info = verbs.query_port(&device, port)?;
        }
        if port_info.state != PortState::Active {
            let (nic, state) = (name, port_info.state);
            return Err(NicError::PortNotActive { nic, port, state });
        }
        let table = GidTable(verbs.query_gids(&device, port)?);
        let Some(gid) = table.choose(settings.gid_index) else {
            return Err(NicError::NoGid { nic: name, port, wanted: settings.gid_index, table });
        };
        let domain = verbs.create_domain(&device)?;
        Ok(Self(Arc::new(Opened {
            takes_dmabuf: verbs.supports_dmabuf(&domain),
            domain,
            device,
            backend: backend.clone(),
            id: NicId(backend.host().random()),
            name,
            info,
            port,
            port_info,
            gid,
            facts: backend.host().facts(),
            settings: *settings,
        })))
    }

    /// What tells it from the process's other opened NICs.
    pub fn id(&self) -> NicId {
        self.0.id
    }

    /// The backend that it was opened on.
    pub fn backend(&self) -> &B {
        &self.0.backend
    }

    /// The device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device's identity and limits.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The port's number, from 1.
    pub fn port(&self) -> u8 {
        self.0.port
    }

    /// The port as it was when it was opened.
    pub fn port_info(&self) -> &PortInfo {
        &self.0.port_info
    }

    /// The GID that its queue pairs use.
    pub fn gid(&self) -> GidEntry {
        self.0.gid
    }

    /// Whether the library, the kernel and the NIC all take dma-buf registrations (G2).
    pub fn takes_dmabuf(&self) -> bool {
        self.0.takes_dmabuf
    }

    /// What it was opened with.
    pub fn settings(&self) -> &NicSettings {
        &self.0.settings
    }

    /// The raw device.
    pub fn device(&self) -> &<B::Verbs as Verbs>::Device {
        &self.0.device
    }

    /// The raw protection domain.
    pub fn domain(&self) -> &<B::Verbs as Verbs>::Domain {
        &self.0.domain
    }

    /// A polled completion queue of at least `entries` entries.
    ///
    /// # Errors
    /// If the device refuses.
    #[track_caller]
    pub fn create_cq(&self, entries: u32) -> Result<Cq<B>, NicError> {
        let cq = self.verbs().create_cq(self.device(), entries, None);
        cq.map_err(|error| self.blame_memlock(error, None))
    }

    fn verbs(&self) -> &B::Verbs {
        self.0.backend.verbs()
    }
}

impl<B: Backend> fmt::Debug for Nic<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Nic({})", self.port_address())
    }
}
