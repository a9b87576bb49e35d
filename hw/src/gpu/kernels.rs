//! Loading and launching the kernels of `kernels.cu`, which are embedded as PTX.

use std::ffi::{CString, c_void};
use std::ptr;

use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUfunction};
use gdrkit::backend::gpu::{Condition, Kernel};
use gdrkit::backend::{CudaCode, Result};
use gdrkit::{DataType, Pattern, ReduceOp};
use strum::VariantArray;

use super::Stream;
use super::device::Device;
use super::driver::call;
use crate::Errors;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const THREADS: u32 = 256;
const BYTES_PER_BLOCK: u64 = 16 * THREADS as u64;

/// The start of a pattern: one period, and enough beyond it for a vector to start at any phase.
type Tile = [u8; Pattern::MAX_TILE_BYTES + 16];

#[derive(Debug)]
pub(super) struct Kernels {
    fill: CUfunction,
    compare: CUfunction,
    copy: CUfunction,
    /// By [`DataType`].
    reduce: Vec<CUfunction>,
    wait_flag: CUfunction,
    set_flag: CUfunction,
    busy: CUfunction,
    /// How many blocks fill the GPU. Pattern kernels loop in that many, since each first loads a tile.
    resident_blocks: u32,
}

/// Blocks, and threads in each.
type Shape = (u32, u32);
const ONE_THREAD: Shape = (1, 1);

impl Kernels {
    /// Loads every kernel into the current context: asking for a function defeats lazy loading.
    pub(super) fn load(device: &Device) -> Result<Self> {
        let (errors, mut module) = (Errors::default(), ptr::null_mut());
        // SAFETY: the text ends with a zero.
        unsafe { call!(errors, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))? };
        let function = |name: &str| {
            let (name, mut function) =
                (CString::new(name).expect("no name has a zero"), ptr::null_mut());
            // SAFETY: the module is never unloaded.
            unsafe { call!(errors, cuModuleGetFunction(&mut function, module, name.as_ptr()))? };
            Ok(function)
        };
        let reduce =
            DataType::VARIANTS.iter().map(|data_type| function(&format!("reduce_{data_type}")));
        let threads = device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            * device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
        Ok(Self {
            fill: function("fill")?,
            compare: function("compare")?,
            copy: function("copy")?,
            reduce: reduce.collect::<Result<_>>()?,
            wait_flag: function("wait_flag")?,
            set_flag: function("set_flag")?,
            busy: function("busy")?,
            resident_blocks: (threads / THREADS).max(1),
        })
    }

    /// # Safety
    /// As for [`Gpu::run`](gdrkit::Gpu::run), with the stream's context current.
    #[inline]
    #[track_caller]
    pub(super) unsafe fn launch(
        &self,
        errors: Errors,
        stream: &Stream,
        kernel: &Kernel,
    ) -> Result<()> {
        // The arguments are those of the kernel in `kernels.cu`, in order and in size.
        macro_rules! launch {
            ($function:expr, $shape:expr, $($argument:expr),*) => {
                match $shape {
                    (0, _) => Ok(()),
                    // SAFETY: the caller vouches for the memory, and the arguments outlive the call.
                    (blocks, threads) => unsafe {
                        call!(errors, cuLaunchKernel(
                            $function, blocks, 1, 1, threads, 1, 1, 0, stream.raw,
                            [$(ptr::from_ref(&$argument).cast::<c_void>().cast_mut()),*].as_mut_ptr(),
                            ptr::null_mut(),
                        ))
                    },
                }
            };
        }
        match *kernel {
            Kernel::Fill { target, ref pattern } => {
                let (period, tile) = tile(pattern);
                launch!(
                    self.fill,
                    shape(target.len, self.resident_blocks),
                    target.address(),
                    target.len,
                    period,
                    tile
                )
            }
            Kernel::Compare {
                actual,
                ref pattern,
                element_bytes: size @ (1 | 2 | 4 | 8),
                mismatches,
            } => {
                let (shape, (period, tile)) =
                    (shape(actual.len, self.resident_blocks), tile(pattern));
                launch!(
                    self.compare,
                    shape,
                    actual.address(),
                    actual.len,
                    size,
                    mismatches.address,
                    period,
                    tile
                )
            }
            Kernel::Compare { element_bytes, .. } => {
                let detail = format!("an element has 1, 2, 4 or 8 bytes, not {element_bytes}");
                Err(errors.of("cuLaunchKernel", CudaCode::INVALID_VALUE).with_detail(detail))
            }
            Kernel::Copy { target, source } => {
                launch!(
                    self.copy,
                    shape(source.len, u32::MAX),
                    target.address,
                    source.address(),
                    source.len
                )
            }
            Kernel::Reduce { target, left, right, reduction } => {
                let op: u32 = match reduction.op {
                    ReduceOp::Sum => 0,
                    ReduceOp::Prod => 1,
                    ReduceOp::Min => 2,
                    ReduceOp::Max => 3,
                };
                let (function, shape) =
                    (self.reduce[reduction.data_type as usize], shape(target.len, u32::MAX));
                launch!(
                    function,
                    shape,
                    target.address(),
                    left.address,
                    right.address,
                    target.len,
                    op,
                    reduction.divisor
                )
            }
            Kernel::WaitFlag { flag, condition } => {
                let (test, value) = encode(condition);
                launch!(self.wait_flag, ONE_THREAD, flag.address, test, value)
            }
            Kernel::SetFlag { flag, value } => {
                launch!(self.set_flag, ONE_THREAD, flag.address, value)
            }
            Kernel::Busy(duration) => {
                launch!(
                    self.busy,
                    ONE_THREAD,
                    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
                )
            }
        }
    }
}

/// A condition's test, as both `wait_flag` and `cuStreamWaitValue64` number them, and its operand.
#[inline]
pub(super) fn encode(condition: Condition) -> (u32, u64) {
    match condition {
        Condition::AtLeast(value) => (0, value),
        Condition::Equal(value) => (1, value),
        Condition::And(value) => (2, value),
        Condition::Nor(value) => (3, value),
    }
}

/// A thread for each vector of `len` bytes, in at most `max_blocks` blocks.
#[inline]
fn shape(len: u64, max_blocks: u32) -> Shape {
    (len.div_ceil(BYTES_PER_BLOCK).min(max_blocks.into()) as u32, THREADS)
}

fn tile(pattern: &Pattern) -> (u32, Tile) {
    let (period, mut tile) = (pattern.tile().len(), [0; size_of::<Tile>()]);
    pattern.fill(&mut tile[..period + 16]);
    (period as u32, tile)
}
