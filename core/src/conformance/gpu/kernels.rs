//! gdrkit's kernels against the CPU code that defines them (K1 to K3, K5).

use half::{bf16, f16};
use strum::VariantArray;

use super::LEN;
use crate::backend::Span;
use crate::backend::gpu::{Kernel, UserKernel};
use crate::conformance::rig::{Check, Rig, Stream, require};
use crate::{Backend, DataType, Gpu, Pattern, ReduceOp, Reduction};

cases! { Gpu:
    Legal [K1] fill_writes_exactly_its_range;
    Legal [K1] compare_counts_wrong_elements;
    Legal [K2] copy_moves_exactly_its_range;
    Legal [K1 K2] kernels_cover_more_than_four_gibibytes;
    Legal [K3] reduce_equals_the_cpu_bit_for_bit;
    Legal [K5] a_users_kernel_runs_in_the_streams_order;
}

/// Lengths around a vector and a block of threads.
const LENGTHS: [u64; 8] = [0, 1, 15, 16, 37, 4096, 4099, 20_001];
const GUARD: u8 = 0xa5;

/// Bytes with no short period.
fn noise(seed: u64, len: u64) -> Vec<u8> {
    let tiles = (seed << 32..).flat_map(|seed| Pattern::seeded(seed).to_vec(248));
    tiles.take(len as usize).collect()
}

fn put<B: Backend>(rig: &Rig<B>, span: Span, bytes: &[u8]) -> Check {
    // SAFETY: the memory is the rig's, and the slice checks the length.
    Ok(unsafe { rig.cuda.upload(span.slice(0, bytes.len() as u64).ptr, bytes) }?)
}

/// Runs `kernel` on a range amid guard bytes, and expects it to leave `expected` and no more.
fn writes_exactly<B: Backend>(
    rig: &Rig<B>,
    (stream, room): (&Stream<B>, Span),
    offset: u64,
    expected: &[u8],
    kernel: impl FnOnce(Span) -> Kernel,
) -> Check {
    let len = expected.len() as u64;
    let room = room.slice(0, offset + len + 32);
    rig.memset(room, GUARD)?;
    let kernel = kernel(room.slice(offset, len));
    rig.run(stream, kernel.clone())?;
    let whole = [&vec![GUARD; offset as usize], expected, &[GUARD; 32]].concat();
    let actual = rig.fetch(stream, room)?;
    let wrong = (actual != whole).then(|| (0..).find(|&at| actual[at] != whole[at]));
    rig.expect(format_args!("the first wrong byte after {kernel:?}"), wrong.flatten(), None);
    Ok(())
}

fn fill_writes_exactly_its_range<B: Backend>(rig: &Rig<B>) -> Check {
    let bench = (&rig.cuda.default_stream(rig.gpu())?, rig.device(LEN)?);
    for period in [1, 3, 16, 248, 1021, 1024] {
        let pattern = Pattern::new(&noise(period, period))?.advanced(5);
        for (offset, len) in [16, 17, 30].into_iter().flat_map(|at| LENGTHS.map(|len| (at, len))) {
            let (expected, pattern) = (pattern.to_vec(len as usize), pattern.clone());
            writes_exactly(rig, bench, offset, &expected, |target| Kernel::Fill {
                target,
                pattern,
            })?;
        }
    }
    Ok(())
}

/// Launches a comparison, and returns its count.
fn count_wrong<B: Backend>(
    rig: &Rig<B>,
    (stream, counter): (&Stream<B>, Span),
    actual: Span,
    pattern: Pattern,
    element_bytes: u32,
) -> Check<u64> {
    const BEFORE: u64 = 1000;
    put(rig, counter, &BEFORE.to_ne_bytes())?;
    rig.run(stream, Kernel::Compare { actual, pattern, element_bytes, mismatches: counter.ptr })?;
    Ok(bytemuck::pod_read_unaligned::<u64>(&rig.fetch(stream, counter)?).wrapping_sub(BEFORE))
}

fn compare_counts_wrong_elements<B: Backend>(rig: &Rig<B>) -> Check {
    let bench = (&rig.cuda.default_stream(rig.gpu())?, rig.device(8)?);
    let pattern = Pattern::seeded(1).advanced(3);
    for (offset, len) in [0, 1, 4].into_iter().flat_map(|at| LENGTHS.map(|len| (at, len))) {
        // An allocation that ends with the range lets a sanitizer see a read beyond it.
        let actual = rig.device((offset + len).max(1))?.slice(offset, len);
        let mut bytes = pattern.to_vec(len as usize);
        for at in [0, 1, 7, len / 2, len.saturating_sub(1)] {
            if let Some(byte) = bytes.get_mut(at as usize) {
                *byte = byte.wrapping_add(0x80 >> (at % 8));
            }
        }
        put(rig, actual, &bytes)?;
        for size in [1, 2, 4, 8] {
            let counted = count_wrong(rig, bench, actual, pattern.clone(), size)?;
            let what = format_args!("wrong elements of {size} bytes in {len} at offset {offset}");
            rig.expect(what, counted, pattern.mismatches(&bytes, size as usize));
        }
    }
    Ok(())
}

fn copy_moves_exactly_its_range<B: Backend>(rig: &Rig<B>) -> Check {
    let bench = (&rig.cuda.default_stream(rig.gpu())?, rig.device(LEN)?);
    for (from, len) in [0, 1, 4, 7].into_iter().flat_map(|at| LENGTHS.map(|len| (at, len))) {
        let (source, bytes) = (rig.device((from + len).max(1))?.slice(from, len), noise(from, len));
        put(rig, source, &bytes)?;
        for to in [16, 17, 24, 30] {
            writes_exactly(rig, bench, to, &bytes, |target| Kernel::Copy {
                target: target.ptr,
                source,
            })?;
        }
    }
    Ok(())
}

fn kernels_cover_more_than_four_gibibytes<B: Backend>(rig: &Rig<B>) -> Check {
    let (len, free_bytes) = ((4 << 30) + 4099, rig.cuda.memory_use(rig.gpu())?.free_bytes);
    require(free_bytes > 3 * len, "less than 12 GiB of the GPU is free")?;
    let bench = (&rig.cuda.default_stream(rig.gpu())?, rig.device(8)?);
    let (source, target) = (rig.device(len)?, rig.device(len)?);
    rig.produce(bench.0, source, 1)?;
    rig.consume(bench.0, target, source)?;
    rig.expect("wrong bytes", count_wrong(rig, bench, target, Pattern::seeded(1), 1)?, 0);
    let end = Pattern::seeded(1).advanced(len - LEN);
    let wrong = end.mismatches(&rig.fetch(bench.0, target.slice(len - LEN, LEN))?, 1);
    rig.expect("wrong bytes at the end", wrong, 0);
    Ok(())
}

/// Every pair of some awkward numbers, then noise.
fn operands(data_type: DataType) -> [Vec<u8>; 2] {
    const AWKWARD: [f64; 11] =
        [0.0, -0.0, 1.0, -1.0, 0.1, 255.0, 65504.0, 1e-40, 3e38, f64::NEG_INFINITY, f64::NAN];
    let encode = |value: f64| match data_type {
        DataType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        DataType::Bf16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        DataType::F32 => (value as f32).to_le_bytes().to_vec(),
        DataType::F64 => value.to_le_bytes().to_vec(),
        _ => (value as i64).to_le_bytes()[..data_type.bytes()].to_vec(),
    };
    [(1, 1), (2, AWKWARD.len())].map(|(seed, stride)| {
        let awkward = (0..AWKWARD.len().pow(2)).map(|at| AWKWARD[at / stride % AWKWARD.len()]);
        awkward.flat_map(encode).chain(noise(seed, 4200)).collect()
    })
}

/// Processors differ in the bits of a NaN.
fn is_nan(data_type: DataType, bytes: &[u8]) -> bool {
    match data_type {
        DataType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).is_nan(),
        DataType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).is_nan(),
        DataType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).is_nan(),
        DataType::F64 => bytemuck::pod_read_unaligned::<f64>(bytes).is_nan(),
        _ => false,
    }
}

fn reduce_equals_the_cpu_bit_for_bit<B: Backend>(rig: &Rig<B>) -> Check {
    let stream = rig.cuda.default_stream(rig.gpu())?;
    let rooms = [rig.device(LEN)?, rig.device(LEN)?, rig.device(LEN)?];
    for &data_type in DataType::VARIANTS {
        let ([left, right], size) = (operands(data_type), data_type.bytes());
        let steps = ReduceOp::VARIANTS.iter().map(|&op| (op, 1)).chain([(ReduceOp::Sum, 3)]);
        for (op, divisor) in steps {
            let (reduction, mut expected) = (Reduction { data_type, op, divisor }, left.clone());
            reduction.apply(&mut expected, &right);
            // The operands' offsets in elements, and which of the three takes the result.
            for (offsets, into) in [([0, 0, 0], 2), ([1, 2, 3], 2), ([1, 1, 0], 0), ([0, 3, 0], 1)]
            {
                let places: [Span; 3] = std::array::from_fn(|index| {
                    rooms[index].slice(offsets[index] * size as u64, left.len() as u64)
                });
                put(rig, places[0], &left)?;
                put(rig, places[1], &right)?;
                let (target, left, right) = (places[into], places[0].ptr, places[1].ptr);
                rig.run(&stream, Kernel::Reduce { target, left, right, reduction })?;
                let actual = rig.fetch(&stream, target)?;
                let mut pairs = actual.chunks(size).zip(expected.chunks(size)).enumerate();
                let wrong = pairs.find(|(_, (actual, expected))| {
                    actual != expected
                        && !(is_nan(data_type, actual) && is_nan(data_type, expected))
                });
                let what = format_args!("the first wrong element of {reduction:?} at {offsets:?}");
                rig.expect(what, wrong, None);
            }
        }
    }
    Ok(())
}

fn a_users_kernel_runs_in_the_streams_order<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, source, target) = (rig.stream()?, rig.device(LEN)?, rig.device(LEN)?);
    rig.delay(&stream)?;
    rig.produce(&stream, source, 1)?;
    let kernel = UserKernel::new("copy", |_| rig.copy_async(&stream, target, source));
    let copy = |inputs: &[&[u8]], outputs: &mut [&mut [u8]]| outputs[0].copy_from_slice(inputs[0]);
    // SAFETY: the memory is the rig's, and the model names both ranges.
    unsafe { rig.cuda.launch(&stream, kernel.computes(&[source], &[target], copy))? };
    rig.gpu_holds("its output", &stream, target, 1)
}
