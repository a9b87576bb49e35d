//! Queue pairs and shared receive queues: making, connecting and querying them.

use std::ffi::c_int;
use std::ptr;

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::QpAttributes;
use gdrkit_sim::nic::{Object, QpSetup, Refusal};
use ibverbs_sys::*;

use super::batch::{self, Batch};
use super::{Call, Failure, attributes, call, or_null, status};
use crate::caller::entries;
use crate::shared::Owner;
use crate::wire::message::{Body, Message};
use crate::wire::peer::Pair;

#[repr(C)]
pub struct QueuePair {
    raw: ibv_qp_ex,
    /// Present if it was made for the `ibv_wr_*` calls.
    pub batch: Option<Batch>,
    made_from: ibv_qp_init_attr,
}

#[repr(C)]
struct SharedQueue {
    raw: ibv_srq,
    sizes: ibv_srq_attr,
}

impl Call<'_> {
    fn create_qp(
        &mut self,
        pd: *mut ibv_pd,
        wanted: &mut ibv_qp_init_attr,
        batched: bool,
    ) -> Result<*mut ibv_qp, Failure> {
        match wanted.qp_type {
            ibv_qp_type::IBV_QPT_RC => {}
            ibv_qp_type::IBV_QPT_UD => return Err(Failure::unsupported("UD queue pairs")),
            ibv_qp_type::IBV_QPT_UC => return Err(Failure::unsupported("UC queue pairs")),
            _ => return Err(Failure::unsupported("raw, XRC or vendor queue pairs")),
        }
        let setup = QpSetup {
            domain: self.sibling(pd)?,
            send_cq: self.sibling(wanted.send_cq)?,
            recv_cq: self.sibling(wanted.recv_cq)?,
            srq: self.optional_sibling(wanted.srq)?,
            capacity: attributes::capacity(&wanted.cap),
            signal_all: wanted.sq_sig_all != 0,
        };
        let (nic, device) = (self.name.nic, self.nic().device as u32);
        let (model, wire) = self.model();
        let owner = Owner { member: wire.member.id, node: wire.setup.node as u32, device };
        let number = wire.shared.new_qp(owner);
        let number = number
            .ok_or(Refusal::new(Errno::ENOMEM, "the run has used up its queue pair numbers"))?;
        wanted.cap = attributes::raw_capacity(model.create_qp(wire, number, setup)?);
        wire.pairs.insert(number, Pair::of(nic));
        let base = ibv_qp {
            context: self.context(),
            qp_context: wanted.qp_context,
            pd,
            send_cq: wanted.send_cq,
            recv_cq: wanted.recv_cq,
            srq: wanted.srq,
            handle: number,
            qp_num: number,
            qp_type: wanted.qp_type,
            ..Default::default()
        };
        let pair = QueuePair {
            raw: batch::with_operations(base),
            batch: batched.then(Batch::default),
            made_from: *wanted,
        };
        Ok(self.hand_out(Object::Qp(number), pair))
    }

    fn modify_qp(&mut self, attributes: &QpAttributes) -> Result<(), Failure> {
        self.state.progress();
        self.state.settle();
        let qp = self.id() as u32;
        let (model, wire) = self.model();
        model.modify_qp(wire, qp, attributes).map_err(Failure::of_misuse)?;
        // Whichever end is set up last is heard by one that is ready to compare.
        if let (Some(ours), Some(route)) = (model.fresh_connection(qp), wire.pairs[&qp].route) {
            let body = Body::Connected(ours, wire.call.caller);
            wire.push(route.member, Message { qp: route.qp, body }, None);
        }
        Ok(())
    }

    fn query_qp(&mut self) -> ibv_qp_attr {
        let qp = self.id() as u32;
        attributes::to_raw(&self.nic().model.query_qp(qp).unwrap_or_default())
    }
}

entries! {
    #[unsafe(no_mangle)]
    fn ibv_create_qp(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        or_null(call("ibv_create_qp", pd, |call| call.create_qp(pd, &mut *wanted, false)))
    }

    fn create_qp_ex(context: *mut ibv_context, wanted: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
        or_null(call("ibv_create_qp_ex", context, |call| {
            let mut mask = (*wanted).comp_mask & !IBV_QP_INIT_ATTR_PD;
            if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && (*wanted).create_flags == 0 {
                mask &= !IBV_QP_INIT_ATTR_CREATE_FLAGS;
            }
            let batched = mask == IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            if mask != 0 && !(batched && (*wanted).send_ops_flags < IBV_QP_EX_WITH_LOCAL_INV.into()) {
                return Err(Failure::unsupported("queue pairs with offloads, XRC or invalidation"));
            }
            // The extended attributes start with the plain ones.
            call.create_qp((*wanted).pd, &mut *wanted.cast(), batched)
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
        let batch = &(*qp.cast::<QueuePair>()).batch;
        batch.as_ref().map_or(ptr::null_mut(), |_| qp.cast())
    }

    #[unsafe(no_mangle)]
    fn ibv_modify_qp(qp: *mut ibv_qp, raw: *mut ibv_qp_attr, mask: u32) -> c_int {
        status(call("ibv_modify_qp", qp, |call| {
            call.modify_qp(&attributes::from_raw(&*raw, mask)?)?;
            (*qp).state = call.query_qp().qp_state;
            Ok(())
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_query_qp(
        qp: *mut ibv_qp,
        raw: *mut ibv_qp_attr,
        _mask: c_int,
        initial: *mut ibv_qp_init_attr,
    ) -> c_int {
        status(call("ibv_query_qp", qp, |call| {
            call.state.progress();
            let made_from = (*qp.cast::<QueuePair>()).made_from;
            raw.write(ibv_qp_attr { cap: made_from.cap, ..call.query_qp() });
            initial.write(made_from);
            (*qp).state = (*raw).qp_state;
            Ok(())
        }))
    }

    // The kernel's copy promises no order of bytes (V24).
    #[unsafe(no_mangle)]
    fn ibv_query_qp_data_in_order() -> c_int {
        0
    }

    #[unsafe(no_mangle)]
    fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
        status(call("ibv_destroy_qp", qp, |call| call.destroy()))
    }

    #[unsafe(no_mangle)]
    fn ibv_create_srq(pd: *mut ibv_pd, wanted: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        or_null(call("ibv_create_srq", pd, |call| {
            let (srq_context, sizes, domain) = ((*wanted).srq_context, &mut (*wanted).attr, call.id());
            let (model, wire) = call.model();
            let (id, depth) = model.create_srq(wire, domain, sizes.max_wr, sizes.max_sge)?;
            sizes.max_wr = depth;
            let (context, handle) = (call.context(), id as u32);
            let raw = ibv_srq { context, srq_context, pd, handle, ..Default::default() };
            Ok(call.hand_out(Object::Srq(id), SharedQueue { raw, sizes: *sizes }))
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_modify_srq(srq: *mut ibv_srq, wanted: *mut ibv_srq_attr, mask: u32) -> c_int {
        status(call("ibv_modify_srq", srq, |call| {
            let (id, limit) = (call.id(), (*wanted).srq_limit);
            match mask {
                0 => Ok(()),
                IBV_SRQ_LIMIT => call.nic().model.arm_srq(id, limit).map_err(Failure::of_misuse),
                _ => Err(Failure::unsupported("resizing of shared receive queues")),
            }
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_query_srq(srq: *mut ibv_srq, raw: *mut ibv_srq_attr) -> c_int {
        status(call("ibv_query_srq", srq, |call| {
            let id = call.id();
            let srq_limit = call.nic().model.srq_limit(id);
            raw.write(ibv_srq_attr { srq_limit, ..(*srq.cast::<SharedQueue>()).sizes });
            Ok(())
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
        status(call("ibv_destroy_srq", srq, |call| call.destroy()))
    }
}
