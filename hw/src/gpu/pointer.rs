//! What the driver knows of an address. Asking needs no context.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
use gdrkit::backend::gpu::{MemoryKind, PointerInfo};
use gdrkit::backend::{Ptr, Result};

use super::driver::call;
use crate::Errors;

/// The attributes of an address, each in the low bytes of its word; all zero if CUDA does not know it.
#[track_caller]
fn attributes<const N: usize>(
    errors: Errors,
    ptr: Ptr,
    mut names: [Attribute; N],
) -> Result<[u64; N]> {
    const { assert!(cfg!(target_endian = "little")) };
    let mut values = [0; N];
    let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each place is as wide as the widest attribute asked for.
    unsafe {
        call!(
            errors,
            cuPointerGetAttributes(N as u32, names.as_mut_ptr(), places.as_mut_ptr(), ptr.address)
        )?;
    }
    Ok(values)
}

fn kind_of(memory_type: u64, ordinal: u64) -> MemoryKind {
    match memory_type {
        0 => MemoryKind::Host,
        host if host == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u64 => MemoryKind::Pinned,
        _ => MemoryKind::Gpu(ordinal as usize),
    }
}

#[track_caller]
pub(super) fn kind(errors: Errors, ptr: Ptr) -> Result<MemoryKind> {
    let names = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let [memory_type, ordinal] = attributes(errors, ptr, names)?;
    Ok(kind_of(memory_type, ordinal))
}

/// What lies at an address, and whether it is a mapping of virtual memory.
#[track_caller]
pub(super) fn info(errors: Errors, ptr: Ptr) -> Result<(PointerInfo, bool)> {
    let names = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        Attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
        Attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
        Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
    ];
    let [memory_type, ordinal, mut start, mut len, buffer_id, rdma_capable, context, pool] =
        attributes(errors, ptr, names)?;
    let kind = kind_of(memory_type, ordinal);
    let on_gpu = matches!(kind, MemoryKind::Gpu(_));
    let is_virtual = on_gpu && context == 0 && pool == 0;
    if is_virtual {
        // The range of virtual memory is its whole reservation.
        let names = [
            Attribute::CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        ];
        [start, len] = attributes(errors, ptr, names)?;
    } else if kind == MemoryKind::Host {
        (start, len) = (ptr.address, 0);
    }
    let info = PointerInfo {
        kind,
        range: Ptr::from_address(start).span(len),
        buffer_id,
        rdma_capable: on_gpu && rdma_capable != 0,
    };
    Ok((info, is_virtual))
}

/// How many pinned allocations start at the addresses that share a slot. Pinned memory has its own
/// free, and an empty slot spares most frees the 80 ns of asking the driver which one applies.
#[inline]
fn pinned_count(address: u64) -> &'static AtomicU32 {
    static COUNTS: [AtomicU32; 1 << 10] = [const { AtomicU32::new(0) }; 1 << 10];
    &COUNTS[(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize]
}

pub(super) fn note_pinned(address: u64) {
    pinned_count(address).fetch_add(1, Ordering::Relaxed);
}

/// Whether memory that is about to be freed is pinned.
#[inline]
#[track_caller]
pub(super) fn take_pinned(errors: Errors, ptr: Ptr) -> Result<bool> {
    let count = pinned_count(ptr.address);
    let is_pinned = count.load(Ordering::Relaxed) > 0 && kind(errors, ptr)? == MemoryKind::Pinned;
    if is_pinned {
        count.fetch_sub(1, Ordering::Relaxed);
    }
    Ok(is_pinned)
}
