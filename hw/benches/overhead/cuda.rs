//! [`Gpu`] against the driver's own functions, called through plain pointers.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::ptr::null_mut;

use gdrkit::backend::gpu::{Condition, EventKind, Kernel, StreamKind};
use gdrkit::prelude::*;
use gdrkit_hw::Hardware;

use crate::Result;
use crate::pairs::{Table, Target};

const TARGET: Target = Target { nanoseconds: 20.0, share: 0.02 };
const PTX: &str = concat!(include_str!("../../src/gpu/kernels.ptx"), "\0");
const BUFFER_ID: c_int = 7;

type Handle = *mut c_void;

pub fn measure(table: &mut Table) -> Result {
    let hardware = Hardware::new();
    let gpu = hardware.gpu();
    if let Err(error) = gpu.devices() {
        println!("cuda: skipped, {}", error.cause());
        return Ok(());
    }
    let stream = gpu.create_stream(0, StreamKind::NonBlocking)?;
    let event = gpu.create_event(0, EventKind::Ordering)?;
    let (source, target, flag) =
        (gpu.alloc(0, 256 << 20)?, gpu.alloc(0, 256 << 20)?, gpu.alloc(0, 8)?.ptr);
    let pinned = gpu.alloc_pinned(16 << 20)?;
    let (raw_stream, raw_event): (Handle, Handle) = (stream.as_raw().cast(), event.as_raw().cast());
    let settle = || gpu.synchronize_stream(&stream).unwrap();

    // SAFETY: the signatures are `cuda.h`'s, the memory is never freed, and one stream does all work.
    unsafe {
        let library = libloading::Library::new("libcuda.so.1")?;
        macro_rules! bare {
            ($name:ident($($argument:expr => $type:ty),*)) => {{
                let function: unsafe extern "C" fn($($type),*) -> c_int = *library.get(stringify!($name))?;
                move || assert_eq!(function($($argument),*), 0)
            }};
        }
        let mut row = |name: &str, calls, bare: &mut dyn FnMut(), ours: &mut dyn FnMut()| {
            table.compare(name, (calls, TARGET), &settle, bare, ours);
        };
        let (mut module, mut set_flag, mut word): (Handle, Handle, u64) =
            (null_mut(), null_mut(), 0);
        let (module, set_flag, word) = (&raw mut module, &raw mut set_flag, &raw mut word);
        bare!(cuModuleLoadData(module => *mut Handle, PTX.as_ptr() => *const u8))();
        bare!(cuModuleGetFunction(set_flag => *mut Handle, *module => Handle, c"set_flag".as_ptr().cast() => *const u8))(
        );

        row(
            "buffer id",
            1000,
            &mut bare!(cuPointerGetAttribute(word => *mut u64, BUFFER_ID => c_int, flag.address => u64)),
            &mut || _ = black_box(gpu.buffer_id(flag).unwrap()),
        );
        row(
            "event record",
            200,
            &mut bare!(cuEventRecord(raw_event => Handle, raw_stream => Handle)),
            &mut || gpu.record_event(&event, &stream).unwrap(),
        );
        row("event query", 500, &mut bare!(cuEventQuery(raw_event => Handle)), &mut || {
            assert!(gpu.query_event(&event).unwrap())
        });
        row(
            "event wait",
            200,
            &mut bare!(cuStreamWaitEvent(raw_stream => Handle, raw_event => Handle, 0 => u32)),
            &mut || gpu.wait_event(&stream, &event).unwrap(),
        );
        row("stream query", 200, &mut bare!(cuStreamQuery(raw_stream => Handle)), &mut || {
            assert!(gpu.query_stream(&stream).unwrap())
        });
        row(
            "write value",
            50,
            &mut bare!(cuStreamWriteValue64_v2(raw_stream => Handle, flag.address => u64, 1 => u64, 0 => u32)),
            &mut || gpu.write_value(&stream, flag, 1).unwrap(),
        );
        row(
            "wait value",
            50,
            &mut bare!(cuStreamWaitValue64_v2(raw_stream => Handle, flag.address => u64, 1 => u64, 1 => u32)),
            &mut || gpu.wait_value(&stream, flag, Condition::Equal(1), false).unwrap(),
        );

        let values = [flag.address, 1];
        let arguments = [&raw const values[0], &raw const values[1]];
        let arguments = arguments.as_ptr();
        let mut launch = bare!(cuLaunchKernel(
            *set_flag => Handle, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 0 => u32,
            raw_stream => Handle, arguments => *const *const u64, null_mut() => Handle));
        let run = || gpu.run(&stream, black_box(&Kernel::SetFlag { flag, value: 1 })).unwrap();
        let synchronize = bare!(cuStreamSynchronize(raw_stream => Handle));
        row("kernel launch", 50, &mut launch, &mut || run());
        row("launch and synchronise", 10, &mut || (launch(), synchronize()).1, &mut || {
            (run(), settle()).1
        });

        let alloc = bare!(cuMemAlloc_v2(word => *mut u64, 4096 => usize));
        let free = bare!(cuMemFree_v2(*word => u64));
        row("allocate and free 4 KiB", 20, &mut || (alloc(), free()).1, &mut || {
            gpu.free(gpu.alloc(0, 4096).unwrap().ptr).unwrap()
        });

        for (route, to, from, lengths) in [
            ("in the GPU", target, source, [4 << 10, 1 << 20, 256 << 20]),
            ("to the GPU", target, pinned, [4 << 10, 1 << 20, 16 << 20]),
            ("from the GPU", pinned, source, [4 << 10, 1 << 20, 16 << 20]),
        ] {
            for len in lengths {
                let copy = bare!(cuMemcpyAsync(to.address() => u64, from.address() => u64, len as usize => usize, raw_stream => Handle));
                row(
                    &format!("copy {} KiB {route}", len >> 10),
                    if len > 1 << 20 { 1 } else { 8 },
                    &mut || (copy(), synchronize()).1,
                    &mut || {
                        (gpu.copy_async(&stream, to.ptr, from.slice(0, len)).unwrap(), settle()).1
                    },
                );
            }
        }
    }
    Ok(())
}
