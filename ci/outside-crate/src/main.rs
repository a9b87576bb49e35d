//! A program with its own cudarc, kernel and cuBLAS calls, which sends and receives through gdrkit.

use std::error::Error;

use cudarc::cublas::{CudaBlas, Gemv, GemvConfig, sys::cublasOperation_t};
use cudarc::driver::{CudaContext, CudaSlice, DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use gdrkit::channel::{Config, Endpoint, Lane};
use gdrkit::prelude::*;
use gdrkit::workspace::Workspace;
use gdrkit_hw::{Hardware, SharedStream};

/// The side of a square matrix, which covers many of a workspace's pages.
const N: usize = 2048;

/// `values[blockIdx.x * blockDim.x + threadIdx.x] += 1`.
const ADD_ONE: &str = ".version 6.0 .target sm_60 .address_size 64
.visible .entry add_one(.param .u64 values) {
    .reg .u32 %block, %width, %index; .reg .u64 %at; .reg .f32 %value;
    ld.param.u64 %at, [values];
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %width, %index;
    mad.wide.u32 %at, %index, 4, %at;
    ld.f32 %value, [%at];
    add.f32 %value, %value, 0f3F800000;
    st.f32 [%at], %value;
}";

/// A plain slice goes to a workspace buffer, where a kernel and cuBLAS work on it, and comes back.
fn round_trip(hardware: &Hardware, lane: Lane) -> Result<(), Box<dyn Error>> {
    let context = CudaContext::new(0)?;
    let module = context.load_module(Ptx::from_src(ADD_ONE))?;
    let add_one = module.load_function("add_one")?;
    // The work runs on a stream that gdrkit never sees.
    let (stream, compute) = (context.new_stream()?, context.new_stream()?);
    let (shared, blas) = (
        SharedStream::new(hardware, stream.clone())?,
        CudaBlas::new(compute.clone())?,
    );

    let open = || Endpoint::new(hardware, Config::for_gpu(0).lane(lane));
    let (near, far) = (open()?, open()?);
    far.start_progress_thread()?;
    near.start_progress_thread()?;
    let (there, back) = (near.channel(&far.address()), far.channel(&near.address()));
    let workspace = Workspace::gpu(hardware, 0)?;
    let scope = workspace.enter();

    let values = Vec::from_iter((0..N * N).map(|index| (index % 7) as f32));
    let sent = there.send(shared.adopt(stream.clone_htod(&values)?), None);
    let mut matrix = back.recv(scope.alloc(4 * (N * N) as u64)?, None).wait()?;
    let slice: CudaSlice<f32> = sent.wait()?.into_owner().expect("it was adopted");

    let (address, ones) = (matrix.span().address(), compute.clone_htod(&[1f32; N])?);
    let mut sums = compute.alloc_zeros::<f32>(N)?;
    shared.with_view_mut::<f32, _>(&mut matrix, |mut view| -> Result<(), Box<dyn Error>> {
        assert_eq!(view.device_ptr(&compute).0, address, "the view is a copy");
        let rows_times_ones = GemvConfig {
            trans: cublasOperation_t::CUBLAS_OP_T,
            m: N as i32,
            n: N as i32,
            alpha: 1.0,
            lda: N as i32,
            incx: 1,
            beta: 0.0,
            incy: 1,
        };
        // SAFETY: the kernel's grid and cuBLAS's sizes are those of the matrix and the vectors.
        unsafe {
            let mut launch = compute.launch_builder(&add_one);
            launch.arg(&mut view);
            launch.launch(LaunchConfig::for_num_elems((N * N) as u32))?;
            blas.gemv(rows_times_ones, &view, &ones, &mut sums)?;
        }
        Ok(())
    })??;

    // Nothing has been synchronised: the send itself waits for the kernel.
    let sent = back.send(matrix, None);
    let returned = there.recv(shared.adopt(slice), None).wait()?;
    sent.wait()?;
    let slice: CudaSlice<f32> = returned.into_owner().expect("it was adopted");

    let expected = Vec::from_iter(values.iter().map(|value| value + 1.0));
    assert!(
        stream.clone_dtoh(&slice)? == expected,
        "the matrix is wrong"
    );
    let row_sums = Vec::from_iter(expected.chunks(N).map(|row| row.iter().sum::<f32>()));
    assert!(compute.clone_dtoh(&sums)? == row_sums, "the sums are wrong");
    there.lanes().iter().for_each(|lane| println!("{lane}"));
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let hardware = Hardware::new();
    // Without a driver cudarc panics, and this says what is missing.
    hardware.gpu().devices()?;
    for lane in [Lane::SameProcess, Lane::Tcp] {
        round_trip(&hardware, lane)?;
    }
    println!("a CudaSlice went both ways; a kernel and cuBLAS ran on a workspace buffer in place");
    Ok(())
}
