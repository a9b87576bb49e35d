//! Creating a queue pair, and its attributes in the library's form.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use gdrkit::backend::Result;
use gdrkit::backend::verbs::{Capacity, PeerAddress, QpAttributes, QpConfig, QpState};
use ibverbs_sys::*;

use super::handles::{Cq, Domain, Object, Parent, Qp, Srq};
use crate::Errors;

/// `mlx5dv_qp_init_attr`. The provider reads only the fields that the mask names.
#[repr(C)]
struct Mlx5Attributes {
    mask: u64,
    create_flags: u32,
    unused: [u64; 4],
}

type Mlx5Create = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_qp_init_attr_ex,
    *const Mlx5Attributes,
) -> *mut ibv_qp;

/// mlx5 would have the CPU copy small payloads out of the completion, even to a GPU address (G16).
static NO_SCATTER_TO_CQE: Mlx5Attributes =
    Mlx5Attributes { mask: 1, create_flags: 1 << 3, unused: [0; 4] };

/// `mlx5dv_create_qp`, if the library that drives this device has it. A NIC's ids would not show
/// that: a stand-in for libibverbs can report the same ones.
fn mlx5_create(context: &ibv_context) -> Option<Mlx5Create> {
    let mut provider = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills in the name of a loaded library, which an open device keeps loaded.
    unsafe {
        if libc::dladdr(context.ops.post_send? as *const c_void, provider.as_mut_ptr()) == 0 {
            return None;
        }
        let library =
            libc::dlopen(provider.assume_init().dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let create = libc::dlsym(library, c"mlx5dv_create_qp".as_ptr());
        libc::dlclose(library);
        std::mem::transmute::<*mut c_void, Option<Mlx5Create>>(create)
    }
}

#[track_caller]
pub(super) fn create(
    errors: Errors,
    domain: &Domain,
    config: &QpConfig<'_, Cq, Srq>,
) -> Result<Qp> {
    let (library, wanted) = (domain.object.library, config.capacity);
    let mut attributes = ibv_qp_init_attr_ex {
        send_cq: config.send_cq.as_raw(),
        recv_cq: config.recv_cq.as_raw(),
        srq: config.srq.map_or(ptr::null_mut(), Srq::as_raw),
        cap: ibv_qp_cap {
            max_send_wr: wanted.send_depth,
            max_recv_wr: wanted.recv_depth,
            max_send_sge: wanted.send_sges,
            max_recv_sge: wanted.recv_sges,
            max_inline_data: wanted.inline_bytes,
        },
        qp_type: ibv_qp_type::IBV_QPT_RC,
        sq_sig_all: config.signal_all.into(),
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd: domain.as_raw(),
        ..Default::default()
    };
    // SAFETY: the handles are live, and the extended attributes start with the plain ones.
    let raw = errors.created("ibv_create_qp", unsafe {
        let context = (*domain.as_raw()).context;
        match mlx5_create(&*context) {
            Some(create) => create(context, &mut attributes, &NO_SCATTER_TO_CQE),
            None => (library.ibv_create_qp)(domain.as_raw(), (&raw mut attributes).cast()),
        }
    })?;
    let mut parents: Vec<Parent> =
        vec![domain.object.clone(), config.send_cq.object.clone(), config.recv_cq.object.clone()];
    parents.extend(config.srq.map(|srq| srq.object.clone() as Parent));
    Ok(Qp {
        // SAFETY: it has just been made.
        number: unsafe { raw.as_ref() }.qp_num,
        object: Object::new(raw, library, library.ibv_destroy_qp, parents),
        capacity: Capacity {
            send_depth: attributes.cap.max_send_wr,
            recv_depth: attributes.cap.max_recv_wr,
            send_sges: attributes.cap.max_send_sge,
            recv_sges: attributes.cap.max_recv_sge,
            inline_bytes: attributes.cap.max_inline_data,
        },
    })
}

pub(super) fn state_of(raw: ibv_qp_state::Type) -> QpState {
    match raw {
        ibv_qp_state::IBV_QPS_RESET => QpState::Reset,
        ibv_qp_state::IBV_QPS_INIT => QpState::Init,
        ibv_qp_state::IBV_QPS_RTR => QpState::ReadyToReceive,
        ibv_qp_state::IBV_QPS_RTS => QpState::ReadyToSend,
        ibv_qp_state::IBV_QPS_SQD => QpState::SendQueueDrained,
        _ => QpState::Error,
    }
}

fn raw_state(state: QpState) -> ibv_qp_state::Type {
    match state {
        QpState::Reset => ibv_qp_state::IBV_QPS_RESET,
        QpState::Init => ibv_qp_state::IBV_QPS_INIT,
        QpState::ReadyToReceive => ibv_qp_state::IBV_QPS_RTR,
        QpState::ReadyToSend => ibv_qp_state::IBV_QPS_RTS,
        QpState::SendQueueDrained => ibv_qp_state::IBV_QPS_SQD,
        QpState::Error => ibv_qp_state::IBV_QPS_ERR,
    }
}

fn raw_address(peer: PeerAddress) -> ibv_ah_attr {
    let route = peer.route.unwrap_or_default();
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid { raw: route.gid.0 },
            flow_label: 0,
            sgid_index: route.source_gid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        },
        dlid: peer.lid,
        sl: peer.service_level,
        is_global: peer.route.is_some().into(),
        port_num: peer.port,
        ..Default::default()
    }
}

/// The attributes and their mask, or `None` if the MTU is not one that the library can name.
pub(super) fn raw_attributes(attributes: &QpAttributes) -> Option<(ibv_qp_attr, c_int)> {
    let (mut raw, mut mask) = (ibv_qp_attr::default(), 0);
    macro_rules! set {
        ($($bit:ident: $field:ident = $value:expr;)*) => {$(
            if let Some(value) = $value {
                raw.$field = value;
                mask |= ibv_qp_attr_mask::$bit.0;
            }
        )*};
    }
    let mtu = match attributes.mtu_bytes {
        Some(bytes) => Some((IBV_MTU_256..=IBV_MTU_4096).find(|mtu| 128 << mtu == bytes)?),
        None => None,
    };
    set! {
        IBV_QP_STATE: qp_state = attributes.state.map(raw_state);
        IBV_QP_PKEY_INDEX: pkey_index = attributes.pkey_index;
        IBV_QP_PORT: port_num = attributes.port;
        IBV_QP_ACCESS_FLAGS: qp_access_flags = attributes.access.map(|access| access.bits());
        IBV_QP_AV: ah_attr = attributes.peer.map(raw_address);
        IBV_QP_PATH_MTU: path_mtu = mtu;
        IBV_QP_DEST_QPN: dest_qp_num = attributes.peer_qp;
        IBV_QP_RQ_PSN: rq_psn = attributes.recv_psn;
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = attributes.max_dest_rd_atomic;
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer = attributes.min_rnr_timer;
        IBV_QP_SQ_PSN: sq_psn = attributes.send_psn;
        IBV_QP_TIMEOUT: timeout = attributes.timeout;
        IBV_QP_RETRY_CNT: retry_cnt = attributes.retry_count;
        IBV_QP_RNR_RETRY: rnr_retry = attributes.rnr_retry;
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = attributes.max_rd_atomic;
    }
    Some((raw, mask as c_int))
}
