//! What a device says of itself and its ports.

use std::ffi::{c_int, c_uint};
use std::mem::offset_of;

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::{
    DeviceInfo, Family, GidEntry, GidKind, LinkLayer, PortInfo, PortState,
};
use ibverbs_sys::*;

use super::{Call, call, minus_one, status, text};
use crate::caller::entries;

const DEFAULT_PKEY: u16 = 0xffff;

impl Call<'_> {
    fn device_info(&mut self) -> DeviceInfo {
        let setup = self.state.wire.setup;
        setup.machine.device_info(setup.node, self.nic().device)
    }

    /// The topology's index of a port.
    fn locate(&mut self, port: u32) -> Result<usize, Errno> {
        let port = port.try_into().map_err(|_| Errno::EINVAL)?;
        self.state.wire.setup.machine.nic_of(self.nic().device, port)
    }

    fn gids(&mut self, port: u32) -> Result<Vec<ibv_gid_entry>, Errno> {
        let (setup, nic) = (self.state.wire.setup, self.locate(port)?);
        let entry = |GidEntry { index, gid, kind }| ibv_gid_entry {
            gid: ibv_gid { raw: gid.0 },
            gid_index: index.into(),
            port_num: port,
            gid_type: match kind {
                GidKind::InfiniBand => IBV_GID_TYPE_IB,
                GidKind::RoceV1 => IBV_GID_TYPE_ROCE_V1,
                GidKind::RoceV2 => IBV_GID_TYPE_ROCE_V2,
            },
            ndev_ifindex: 0,
        };
        Ok(setup.machine.gids(setup.node, nic).into_iter().map(entry).collect())
    }
}

fn query_gid(context: *mut ibv_context, port: u32, index: u32) -> Result<ibv_gid_entry, Errno> {
    let table = call("ibv_query_gid", context, |call| Ok(call.gids(port)?))?;
    table.get(index as usize).copied().ok_or(Errno::EINVAL)
}

fn device_attributes(info: &DeviceInfo) -> ibv_device_attr {
    const PLENTY: c_int = 1 << 17;
    // Programs choose their habits by these: a ConnectX-7, or Soft-RoCE.
    let (vendor_id, vendor_part_id) = match info.family {
        Family::Mlx5 => (0x02c9, 4129),
        _ => (0xff_ffff, 0),
    };
    let reads = c_int::from(info.max_rd_atomic);
    ibv_device_attr {
        fw_ver: text(&info.firmware),
        node_guid: info.guid.to_be(),
        sys_image_guid: info.guid.to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id,
        vendor_part_id,
        max_qp: PLENTY,
        max_qp_wr: info.max_queue_depth.cast_signed(),
        device_cap_flags: IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN,
        max_sge: info.max_sges.cast_signed(),
        max_sge_rd: info.max_sges.cast_signed(),
        max_cq: PLENTY,
        max_cqe: info.max_cq_entries.cast_signed(),
        max_mr: PLENTY << 7,
        max_pd: PLENTY,
        max_qp_rd_atom: reads,
        max_res_rd_atom: reads * PLENTY,
        max_qp_init_rd_atom: reads,
        atomic_cap: if info.atomics { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
        max_srq: PLENTY,
        max_srq_wr: info.max_srq_depth.cast_signed(),
        max_srq_sge: info.max_sges.cast_signed(),
        max_pkeys: 1,
        phys_port_cnt: info.ports,
        ..Default::default()
    }
}

/// The width and the speed, each a mask of one bit, that come nearest to a rate.
fn width_and_speed(rate_mbps: u32) -> (u8, u8) {
    const WIDTHS: [(u8, u32); 5] = [(2, 4), (1, 1), (16, 2), (4, 8), (8, 12)];
    const LANE_MBPS: [u32; 8] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let choices = WIDTHS.into_iter().flat_map(|(width, lanes)| {
        (0..8).map(move |bit| ((lanes * LANE_MBPS[bit]).abs_diff(rate_mbps), (width, 1 << bit)))
    });
    choices.min_by_key(|&(error, _)| error).expect("there are some").1
}

fn port_attributes(info: &PortInfo, gids: usize) -> ibv_port_attr {
    /// `IBV_QPF_GRH_REQUIRED`.
    const ROUTE_REQUIRED: u8 = 1;
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    let (state, phys_state) = match info.state {
        PortState::Active => (ibv_port_state::IBV_PORT_ACTIVE, LINK_UP),
        _ => (ibv_port_state::IBV_PORT_DOWN, POLLING),
    };
    let (active_width, active_speed) = width_and_speed(info.rate_mbps);
    ibv_port_attr {
        state,
        max_mtu: IBV_MTU_4096,
        active_mtu: super::attributes::raw_mtu(info.mtu_bytes),
        gid_tbl_len: gids as c_int,
        max_msg_sz: info.max_message_bytes.try_into().unwrap_or(u32::MAX),
        pkey_tbl_len: 1,
        lid: info.lid,
        sm_lid: info.lid.min(1),
        max_vl_num: 1,
        active_width,
        active_speed,
        phys_state,
        link_layer: match info.link_layer {
            LinkLayer::InfiniBand => IBV_LINK_LAYER_INFINIBAND as u8,
            LinkLayer::Ethernet => IBV_LINK_LAYER_ETHERNET as u8,
        },
        flags: if info.route_required { ROUTE_REQUIRED } else { 0 },
        ..Default::default()
    }
}

entries! {
    #[unsafe(no_mangle)]
    fn ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int {
        let info = call("ibv_query_device", context, |call| Ok(call.device_info()));
        status(info.map(|info| attributes.write(device_attributes(&info))))
    }

    #[unsafe(no_mangle)]
    fn ibv_query_port(context: *mut ibv_context, port: u8, attributes: *mut u8) -> c_int {
        status(call("ibv_query_port", context, |call| {
            call.state.follow_script();
            let (setup, nic) = (call.state.wire.setup, call.locate(port.into())?);
            let is_down = call.state.wire.faults.is_down((setup.node, nic));
            let info = setup.machine.port_info(setup.node, nic, is_down);
            let raw = port_attributes(&info, call.gids(port.into())?.len());
            // This symbol fills in the structure as it was at first.
            attributes.copy_from((&raw const raw).cast(), offset_of!(ibv_port_attr, port_cap_flags2));
            Ok(())
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_query_gid(context: *mut ibv_context, port: u8, index: c_uint, gid: *mut ibv_gid) -> c_int {
        // Callers pass any 16 bytes.
        minus_one(query_gid(context, port.into(), index).map(|entry| gid.write_unaligned(entry.gid)))
    }

    #[unsafe(no_mangle)]
    fn ibv_query_gid_type(context: *mut ibv_context, port: u8, index: c_uint, kind: *mut c_uint) -> c_int {
        let is_v2 = query_gid(context, port.into(), index).map(|entry| entry.gid_type == IBV_GID_TYPE_ROCE_V2);
        minus_one(is_v2.map(|is_v2| kind.write(is_v2.into())))
    }

    #[unsafe(no_mangle)]
    fn _ibv_query_gid_ex(context: *mut ibv_context, port: u32, index: u32, entry: *mut ibv_gid_entry) -> c_int {
        status(query_gid(context, port, index).map(|found| entry.write(found)))
    }

    #[unsafe(no_mangle)]
    fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut u8,
        room: usize,
        _flags: u32,
        entry_bytes: usize,
    ) -> isize {
        let count = call("ibv_query_gid_table", context, |call| {
            let ports = 1..=u32::from(call.device_info().ports);
            let table = ports.map(|port| call.gids(port)).collect::<Result<Vec<_>, _>>()?.concat();
            if table.len() > room {
                return Err(Errno::EINVAL.into());
            }
            for (index, entry) in table.iter().enumerate() {
                entries.add(index * entry_bytes).cast::<ibv_gid_entry>().write(*entry);
            }
            Ok(table.len().cast_signed())
        });
        count.unwrap_or_else(|errno| -errno.0 as isize)
    }

    #[unsafe(no_mangle)]
    fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, pkey: *mut u16) -> c_int {
        let found = call("ibv_query_pkey", context, |call| Ok(call.locate(port.into())?));
        minus_one(found.and((index == 0).then(|| pkey.write(DEFAULT_PKEY)).ok_or(Errno::EINVAL)))
    }

    #[unsafe(no_mangle)]
    fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: u16) -> c_int {
        let found = call("ibv_get_pkey_index", context, |call| Ok(call.locate(port.into())?));
        minus_one(found.and((pkey == DEFAULT_PKEY).then_some(()).ok_or(Errno::ENOENT)))
    }
}
