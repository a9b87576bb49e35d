//! A queue pair's attributes, between C and the model.

use gdrkit::backend::verbs::{Access, Capacity, Gid, PeerAddress, QpAttributes, QpState, Route};
use ibverbs_sys::ibv_qp_state::*;
use ibverbs_sys::*;

use super::Failure;

const STATES: [(ibv_qp_state::Type, QpState); 6] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::ReadyToReceive),
    (IBV_QPS_RTS, QpState::ReadyToSend),
    (IBV_QPS_SQD, QpState::SendQueueDrained),
    (IBV_QPS_ERR, QpState::Error),
];

fn state(raw: ibv_qp_state::Type) -> Result<QpState, Failure> {
    let state = STATES.iter().find(|pair| pair.0 == raw).map(|pair| pair.1);
    state.ok_or_else(|| Failure::invalid("there is no such state"))
}

fn raw_state(state: QpState) -> ibv_qp_state::Type {
    STATES.iter().find(|pair| pair.1 == state).expect("all are listed").0
}

/// What is out of range stays so.
fn mtu_bytes(raw: ibv_mtu) -> u32 {
    128 << raw.min(IBV_MTU_4096 + 1)
}

pub fn raw_mtu(bytes: u32) -> ibv_mtu {
    (bytes / 128).ilog2()
}

pub fn capacity(raw: &ibv_qp_cap) -> Capacity {
    Capacity {
        send_depth: raw.max_send_wr,
        recv_depth: raw.max_recv_wr,
        send_sges: raw.max_send_sge,
        recv_sges: raw.max_recv_sge,
        inline_bytes: raw.max_inline_data,
    }
}

pub fn raw_capacity(capacity: Capacity) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacity.send_depth,
        max_recv_wr: capacity.recv_depth,
        max_send_sge: capacity.send_sges,
        max_recv_sge: capacity.recv_sges,
        max_inline_data: capacity.inline_bytes,
    }
}

fn address(raw: &ibv_ah_attr) -> PeerAddress {
    PeerAddress {
        port: raw.port_num,
        lid: raw.dlid,
        service_level: raw.sl,
        route: (raw.is_global != 0).then_some(Route {
            // SAFETY: a GID is any 16 bytes.
            gid: Gid(unsafe { raw.grh.dgid.raw }),
            source_gid_index: raw.grh.sgid_index,
            hop_limit: raw.grh.hop_limit,
            traffic_class: raw.grh.traffic_class,
        }),
    }
}

fn raw_address(peer: PeerAddress) -> ibv_ah_attr {
    let mut raw = ibv_ah_attr::default();
    (raw.port_num, raw.dlid, raw.sl) = (peer.port, peer.lid, peer.service_level);
    if let Some(route) = peer.route {
        (raw.is_global, raw.grh.dgid) = (1, ibv_gid { raw: route.gid.0 });
        (raw.grh.sgid_index, raw.grh.hop_limit) = (route.source_gid_index, route.hop_limit);
        raw.grh.traffic_class = route.traffic_class;
    }
    raw
}

/// Writes both directions from one table, of the attributes that C and the model hold alike.
macro_rules! conversions {
    ($($bit:ident: $raw:ident = $field:ident,)*) => {
        /// The attributes that `mask` names.
        pub fn from_raw(raw: &ibv_qp_attr, mask: u32) -> Result<QpAttributes, Failure> {
            use ibv_qp_attr_mask as Mask;
            let has = |bits: Mask| mask & bits.0 != 0;
            if has(Mask::IBV_QP_ALT_PATH | Mask::IBV_QP_CAP | Mask::IBV_QP_RATE_LIMIT) {
                return Err(Failure::unsupported("alternate paths, resizing or rate limits"));
            }
            if has(Mask::IBV_QP_QKEY) {
                return Err(Failure::invalid("a connected queue pair takes no Q_Key"));
            }
            let access = Access::from_bits_truncate(raw.qp_access_flags);
            Ok(QpAttributes {
                state: has(Mask::IBV_QP_STATE).then(|| state(raw.qp_state)).transpose()?,
                access: has(Mask::IBV_QP_ACCESS_FLAGS).then_some(access),
                peer: has(Mask::IBV_QP_AV).then(|| address(&raw.ah_attr)),
                mtu_bytes: has(Mask::IBV_QP_PATH_MTU).then(|| mtu_bytes(raw.path_mtu)),
                $($field: has(Mask::$bit).then_some(raw.$raw),)*
            })
        }

        pub fn to_raw(attributes: &QpAttributes) -> ibv_qp_attr {
            let state = raw_state(attributes.state.unwrap_or_default());
            ibv_qp_attr {
                qp_state: state,
                cur_qp_state: state,
                qp_access_flags: attributes.access.unwrap_or_default().bits(),
                ah_attr: raw_address(attributes.peer.unwrap_or_default()),
                path_mtu: attributes.mtu_bytes.map_or(0, raw_mtu),
                $($raw: attributes.$field.unwrap_or_default(),)*
                ..Default::default()
            }
        }
    };
}

conversions! {
    IBV_QP_PKEY_INDEX: pkey_index = pkey_index,
    IBV_QP_PORT: port_num = port,
    IBV_QP_DEST_QPN: dest_qp_num = peer_qp,
    IBV_QP_RQ_PSN: rq_psn = recv_psn,
    IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = max_dest_rd_atomic,
    IBV_QP_MIN_RNR_TIMER: min_rnr_timer = min_rnr_timer,
    IBV_QP_SQ_PSN: sq_psn = send_psn,
    IBV_QP_TIMEOUT: timeout = timeout,
    IBV_QP_RETRY_CNT: retry_cnt = retry_count,
    IBV_QP_RNR_RETRY: rnr_retry = rnr_retry,
    IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = max_rd_atomic,
}
