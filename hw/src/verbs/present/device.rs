//! Finding and opening NICs, and reading what they say of themselves.

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;

use gdrkit::backend::verbs::{
    AsyncEvent, DeviceInfo, Family, Gid, GidEntry, GidKind, LinkLayer, PortInfo, PortState,
};
use gdrkit::backend::{Errno, Result};
use ibverbs_sys::*;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::handles::{Device, Object};
use super::library::Library;
use crate::Errors;
use crate::host::sysfs;
use crate::library::text;

const MELLANOX: u32 = 0x02c9;
const SOFT_ROCE: u32 = 0xff_ffff;
/// `IBV_QPF_GRH_REQUIRED`.
const ROUTE_REQUIRED: u8 = 1;

/// What the names of error counters hold, over the standard set and mlx5's and rxe's own.
const ERROR_WORDS: [&str; 11] = [
    "err",
    "discard",
    "drop",
    "downed",
    "timeout",
    "retr",
    "nak",
    "out_of",
    "duplicate",
    "invalid",
    "overrun",
];

/// A word counts only where it starts one of the name's, so `ack_deferred` has no `err`.
fn counts_errors(name: &str) -> bool {
    let name = format!("_{name}");
    ERROR_WORDS.iter().any(|word| name.contains(&format!("_{word}")))
}

/// The library's list of NICs.
pub(super) struct DeviceList {
    library: &'static Library,
    list: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    #[track_caller]
    pub(super) fn get(errors: Errors) -> Result<Self> {
        let (library, mut len) = (Library::get(errors)?, 0);
        // SAFETY: the pointer is to a live value.
        let list = errors
            .created("ibv_get_device_list", unsafe { (library.ibv_get_device_list)(&mut len) })?;
        Ok(Self { library, list, len: len as usize })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the list holds `len` devices until it is freed.
        (0..self.len).map(|index| unsafe {
            let device = self.list.add(index).read();
            (text(&(*device).name), device)
        })
    }

    #[track_caller]
    pub(super) fn open(&self, errors: Errors, wanted: &str) -> Result<Device> {
        let Some((name, device)) = self.entries().find(|(name, _)| name == wanted) else {
            let detail = format!("libibverbs lists no NIC named {wanted}");
            return Err(errors.of("ibv_open_device", Errno::ENODEV).with_detail(detail));
        };
        let library = self.library;
        // SAFETY: the device is in the list, and an open one outlives it.
        unsafe {
            let raw = errors.created("ibv_open_device", (library.ibv_open_device)(device));
            let raw = raw.map_err(|error| error.with_detail(wanted))?;
            let object = Object::new(raw, library, library.ibv_close_device, Vec::new());
            never_block(errors, raw.as_ref().async_fd)?;
            Ok(Device { object, name, sysfs: text(&(*device).ibdev_path).into() })
        }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: this value owns the list.
        unsafe { (self.library.ibv_free_device_list)(self.list.as_ptr()) }
    }
}

/// # Safety
/// The descriptor is open.
#[track_caller]
pub(super) unsafe fn never_block(errors: Errors, fd: RawFd) -> Result<()> {
    // SAFETY: see above.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    errors.os("fcntl", fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop))
}

impl Device {
    #[track_caller]
    pub(super) fn info(&self, errors: Errors) -> Result<DeviceInfo> {
        let mut raw = ibv_device_attr::default();
        // SAFETY: the handle is live, and the pointer is to a live value.
        errors.status("ibv_query_device", unsafe {
            (self.object.library.ibv_query_device)(self.as_raw(), &mut raw)
        })?;
        Ok(DeviceInfo {
            name: self.name.clone(),
            family: match (raw.vendor_id, raw.vendor_part_id) {
                // Connect-IB and ConnectX-4 onwards, and BlueField.
                (MELLANOX, 0x1011..0x1100 | 0xa2d0..0xa300) => Family::Mlx5,
                (SOFT_ROCE, _) => Family::Rxe,
                _ => Family::Other,
            },
            firmware: text(&raw.fw_ver),
            guid: u64::from_be(raw.node_guid),
            ports: raw.phys_port_cnt,
            max_queue_depth: raw.max_qp_wr as u32,
            max_sges: raw.max_sge as u32,
            max_cq_entries: raw.max_cqe as u32,
            max_srq_depth: if raw.max_srq > 0 { raw.max_srq_wr as u32 } else { 0 },
            max_rd_atomic: raw
                .max_qp_rd_atom
                .min(raw.max_qp_init_rd_atom)
                .try_into()
                .unwrap_or(u8::MAX),
            atomics: raw.atomic_cap != IBV_ATOMIC_NONE,
        })
    }

    #[track_caller]
    fn raw_port(&self, errors: Errors, port: u8) -> Result<ibv_port_attr> {
        let mut raw = ibv_port_attr::default();
        // SAFETY: the handle is live, and the pointer is to a live value.
        errors.status("ibv_query_port", unsafe {
            (self.object.library.ibv_query_port)(self.as_raw(), port, &mut raw)
        })?;
        Ok(raw)
    }

    #[track_caller]
    pub(super) fn port(&self, errors: Errors, port: u8) -> Result<PortInfo> {
        let raw = self.raw_port(errors, port)?;
        Ok(PortInfo {
            state: match raw.state {
                ibv_port_state::IBV_PORT_INIT => PortState::Init,
                ibv_port_state::IBV_PORT_ARMED => PortState::Armed,
                ibv_port_state::IBV_PORT_ACTIVE | ibv_port_state::IBV_PORT_ACTIVE_DEFER => {
                    PortState::Active
                }
                _ => PortState::Down,
            },
            link_layer: match u32::from(raw.link_layer) {
                IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            lid: raw.lid,
            mtu_bytes: 128 << raw.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096),
            max_message_bytes: raw.max_msg_sz.into(),
            rate_mbps: rate_mbps(&raw),
            route_required: raw.flags & ROUTE_REQUIRED != 0,
        })
    }

    /// A route names its GID by one byte, so entries past the first 256 are of no use.
    #[track_caller]
    pub(super) fn gids(&self, errors: Errors, port: u8) -> Result<Vec<GidEntry>> {
        let query = self.object.library._ibv_query_gid_ex;
        let mut entries = Vec::new();
        for index in (0..=u8::MAX).take(self.raw_port(errors, port)?.gid_tbl_len as usize) {
            let mut raw = ibv_gid_entry::default();
            let size = size_of_val(&raw);
            // SAFETY: the handle is live, and the size is the entry's.
            match unsafe { query(self.as_raw(), port.into(), index.into(), &mut raw, 0, size) } {
                libc::ENODATA => continue,
                status => errors.status("ibv_query_gid_ex", status)?,
            }
            // SAFETY: a GID is any 16 bytes.
            let gid = Gid(unsafe { raw.gid.raw });
            let kind = match raw.gid_type {
                IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            };
            // An unused InfiniBand entry can keep its subnet prefix.
            if gid.0[8..] != [0; 8] {
                entries.push(GidEntry { index, gid, kind });
            }
        }
        Ok(entries)
    }

    #[track_caller]
    pub(super) fn error_counters(&self, errors: Errors, port: u8) -> Result<Vec<(String, u64)>> {
        self.raw_port(errors, port)?;
        let mut counters = Vec::new();
        for group in ["counters", "hw_counters"] {
            let folder = self.sysfs.join(format!("ports/{port}/{group}"));
            let names = sysfs::names(&folder).into_iter();
            let names = names.filter(|name| counts_errors(name));
            counters.extend(
                names.filter_map(|name| {
                    sysfs::number(folder.join(&name)).map(|count| (name, count))
                }),
            );
        }
        counters.sort();
        Ok(counters)
    }

    #[track_caller]
    pub(super) fn next_event(&self, errors: Errors) -> Result<Option<AsyncEvent>> {
        let (library, mut raw) = (self.object.library, ibv_async_event::default());
        // SAFETY: the handle is live, and the event's object cannot go before it is acknowledged.
        unsafe {
            match errors.status(
                "ibv_get_async_event",
                (library.ibv_get_async_event)(self.as_raw(), &mut raw),
            ) {
                Err(error) if error.is(Errno::EAGAIN) => return Ok(None),
                outcome => outcome?,
            }
            let event = event(&raw);
            (library.ibv_ack_async_event)(&mut raw);
            Ok(Some(event))
        }
    }
}

/// The nominal rate, which is the one that sysfs and `ibstat` show.
fn rate_mbps(port: &ibv_port_attr) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const LANE_MBPS: [u32; 9] =
        [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    // Each is a mask of one bit.
    let by_bit =
        |table: &[u32], mask: u32| table.get(mask.trailing_zeros() as usize).copied().unwrap_or(0);
    let speed = port.active_speed_ex.max(port.active_speed.into());
    by_bit(&LANES, port.active_width.into()) * by_bit(&LANE_MBPS, speed)
}

/// # Safety
/// The event has been fetched and not yet acknowledged.
unsafe fn event(raw: &ibv_async_event) -> AsyncEvent {
    // SAFETY: the event's type says which field of the union is set.
    let qp = || unsafe { (*raw.element.qp).qp_num };
    // SAFETY: as above.
    let port = || unsafe { raw.element.port_num } as u8;
    match raw.event_type {
        IBV_EVENT_QP_FATAL => AsyncEvent::QpFatal { qp: qp() },
        IBV_EVENT_QP_REQ_ERR => AsyncEvent::QpRequestError { qp: qp() },
        IBV_EVENT_QP_ACCESS_ERR => AsyncEvent::QpAccessError { qp: qp() },
        IBV_EVENT_COMM_EST => AsyncEvent::CommunicationEstablished { qp: qp() },
        IBV_EVENT_SQ_DRAINED => AsyncEvent::SendQueueDrained { qp: qp() },
        IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::LastReceiveReached { qp: qp() },
        IBV_EVENT_CQ_ERR => AsyncEvent::CqError,
        IBV_EVENT_SRQ_ERR => AsyncEvent::SrqError,
        IBV_EVENT_SRQ_LIMIT_REACHED => AsyncEvent::SrqLimitReached,
        IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortActive { port: port() },
        IBV_EVENT_PORT_ERR => AsyncEvent::PortError { port: port() },
        IBV_EVENT_GID_CHANGE => AsyncEvent::GidChange { port: port() },
        IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFatal,
        other => AsyncEvent::Other(other),
    }
}
