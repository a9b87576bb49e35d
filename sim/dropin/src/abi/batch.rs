//! The `ibv_wr_*` calls, which build requests one field at a time and post them together.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::slice;

use gdrkit::backend::verbs::{Immediate, Operation, Payload, SendFlags, SendRequest};
use ibverbs_sys::*;
use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;
use smallvec::SmallVec;

use super::post::{Sges, remote, sge, sges};
use super::queue_pair::QueuePair;
use super::{Failure, call, status};
use crate::caller::entries;

struct Draft {
    id: u64,
    operation: Operation,
    flags: SendFlags,
    sges: Sges,
    /// The setter copies these, so the caller's buffer is free once it returns.
    inline: Option<SmallVec<[u8; 64]>>,
}

pub struct Batch {
    /// Held from `ibv_wr_start` to the batch's end; it guards `drafts`.
    lock: RawMutex,
    drafts: UnsafeCell<Vec<Draft>>,
}

impl Default for Batch {
    fn default() -> Self {
        Self { lock: RawMutex::INIT, drafts: UnsafeCell::default() }
    }
}

/// # Safety
/// `qp` is from `ibv_qp_to_qp_ex`.
unsafe fn batch<'a>(qp: *mut ibv_qp_ex) -> &'a Batch {
    // SAFETY: see above.
    unsafe { (*qp.cast::<QueuePair>()).batch.as_ref() }.expect("the queue pair was made for it")
}

/// # Safety
/// The caller has started a batch on `qp`.
unsafe fn drafts<'a>(qp: *mut ibv_qp_ex) -> &'a mut Vec<Draft> {
    // SAFETY: so it holds the lock.
    unsafe { &mut *batch(qp).drafts.get() }
}

/// Defines C functions that are called within a batch, with valid pointers.
macro_rules! steps {
    ($($name:ident($qp:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name($qp: *mut ibv_qp_ex $(, $argument: $type)*) {
            // SAFETY: see above.
            unsafe { $body }
        }
    )*};
}

/// # Safety
/// As for [`drafts`].
unsafe fn add(qp: *mut ibv_qp_ex, operation: Operation) {
    // SAFETY: see above.
    unsafe {
        let flags = SendFlags::from_bits_truncate((*qp).wr_flags) - SendFlags::INLINE;
        drafts(qp).push(Draft {
            id: (*qp).wr_id,
            operation,
            flags,
            sges: Sges::new(),
            inline: None,
        });
    }
}

steps! {
    start(qp) { batch(qp).lock.lock() }
    abort(qp) {
        drafts(qp).clear();
        batch(qp).lock.unlock();
    }
    send(qp) { add(qp, Operation::Send) }
    send_imm(qp, value: u32) { add(qp, Operation::SendWithImmediate(Immediate::from_raw(value))) }
    write(qp, key: u32, address: u64) { add(qp, Operation::Write(remote(address, key))) }
    write_imm(qp, key: u32, address: u64, value: u32) {
        add(qp, Operation::WriteWithImmediate(remote(address, key), Immediate::from_raw(value)));
    }
    read(qp, key: u32, address: u64) { add(qp, Operation::Read(remote(address, key))) }
    fetch_add(qp, key: u32, address: u64, value: u64) {
        add(qp, Operation::FetchAdd { word: remote(address, key), add: value });
    }
    compare_swap(qp, key: u32, address: u64, expected: u64, swap: u64) {
        add(qp, Operation::CompareSwap { word: remote(address, key), expected, swap });
    }
    set_sge(qp, key: u32, address: u64, len: u32) {
        if let Some(draft) = drafts(qp).last_mut() {
            draft.sges.push(sge(address, len.into(), key));
        }
    }
    set_sge_list(qp, count: usize, list: *const ibv_sge) {
        if let Some(draft) = drafts(qp).last_mut() {
            draft.sges = sges(list, count);
        }
    }
    set_inline(qp, address: *mut c_void, len: usize) {
        if let Some(draft) = drafts(qp).last_mut().filter(|_| len > 0) {
            let bytes = slice::from_raw_parts(address.cast(), len);
            draft.inline.get_or_insert_default().extend_from_slice(bytes);
        }
    }
    set_inline_list(qp, count: usize, list: *const ibv_data_buf) {
        for index in 0..count {
            let ibv_data_buf { addr, length } = list.add(index).read();
            set_inline(qp, addr, length);
        }
    }
}

entries! {
    fn complete(qp: *mut ibv_qp_ex) -> c_int {
        let outcome = call("ibv_wr_complete", qp, |call| {
            call.begin_posts();
            let (number, drafts) = (call.id() as u32, drafts(qp));
            call.nic().model.check_room(number, drafts.len() as u64).map_err(Failure::of_misuse)?;
            drafts.iter().try_for_each(|&Draft { id, operation, flags, ref sges, ref inline }| {
                let payload = inline.as_deref().map_or(Payload::Registered(sges), Payload::Inline);
                call.post_send(&SendRequest { id, operation, payload, flags })
            })?;
            call.state.wire.announce();
            Ok(())
        });
        abort(qp);
        status(outcome)
    }
}

pub fn with_operations(qp_base: ibv_qp) -> ibv_qp_ex {
    ibv_qp_ex {
        qp_base,
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_rdma_write: Some(write),
        wr_rdma_write_imm: Some(write_imm),
        wr_rdma_read: Some(read),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_sge_list),
        wr_set_inline_data: Some(set_inline),
        wr_set_inline_data_list: Some(set_inline_list),
        ..Default::default()
    }
}
