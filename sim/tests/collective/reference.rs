//! One call on random bytes, and a plain reference for it that shares no arithmetic with gdrkit.

use gdrkit::DataType;
use gdrkit::collective::{Algorithm, Buffers, Op};
use gdrkit::memory::{Buffer, MemoryKind};
use half::{bf16, f16};
use strum::VariantArray;

use crate::{Member, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Kind {
    AllReduce,
    ReduceScatter,
    Reduce,
    AllGather,
    Broadcast,
    AllToAll,
    Uneven,
    Shift,
}

impl Kind {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub data_type: DataType,
    pub op: Op,
    pub algorithm: Algorithm,
    pub ranks: usize,
    /// The elements of one share, or of all the data where there are no shares.
    pub count: usize,
    /// The root, or how far a shift goes.
    pub root: usize,
    pub in_place: bool,
    pub on_gpu: bool,
    pub on_stream: bool,
    seed: u64,
}

impl Case {
    /// Every choice from the seed, with at most about `bytes` in a buffer.
    pub fn random(seed: u64, ranks: usize, bytes: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            kind: *rng.choice(Kind::VARIANTS).unwrap(),
            data_type: *rng.choice(DataType::VARIANTS).unwrap(),
            op: *rng.choice(Op::VARIANTS).unwrap(),
            algorithm: *rng.choice(Algorithm::VARIANTS).unwrap(),
            ranks,
            count: match rng.u8(..8) {
                0 => rng.usize(..3),
                _ => rng.usize(1..=(bytes / 8 / ranks).max(5)),
            },
            root: rng.usize(..ranks),
            in_place: rng.bool(),
            on_gpu: rng.u8(..3) > 0,
            on_stream: rng.u8(..3) > 0,
            seed,
        }
    }

    /// The bytes that `from` has for `to`, or of the unsliced data.
    fn share(&self, from: usize, to: usize) -> usize {
        let count = match self.kind {
            Kind::Uneven => (self.count + 3 * from + to) % (self.count + 1),
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast | Kind::Shift => {
                self.count * self.ranks - self.root.min(self.count)
            }
            _ => self.count,
        };
        count * self.data_type.bytes()
    }

    pub fn inputs(&self) -> Vec<Vec<u8>> {
        let mut rng = fastrand::Rng::with_seed(!self.seed);
        let input = |rank| {
            let mut bytes = vec![
                0;
                match self.kind {
                    Kind::ReduceScatter | Kind::AllToAll | Kind::Uneven =>
                        (0..self.ranks).map(|to| self.share(rank, to)).sum(),
                    _ => self.share(0, 0),
                }
            ];
            rng.fill(&mut bytes);
            if self.kind.reduces() && digits(self.data_type).is_some() {
                for element in bytes.chunks_mut(self.data_type.bytes()) {
                    // Close to 1, so that no product of 64 leaves the range of any type.
                    let spread = if self.op == Op::Prod { 0.2 } else { 8.0 };
                    let value = ((rng.f64() - 0.5) * spread).exp2();
                    write_float(self.data_type, if rng.bool() { value } else { -value }, element);
                }
            }
            bytes
        };
        (0..self.ranks).map(input).collect()
    }

    /// The bytes of each rank's input that make up `rank`'s output: reduced, or one after another.
    fn sources<'a>(&self, inputs: &'a [Vec<u8>], rank: usize) -> Vec<&'a [u8]> {
        let of = |from: usize| match self.kind {
            Kind::ReduceScatter | Kind::AllToAll | Kind::Uneven => {
                let offset: usize = (0..rank).map(|to| self.share(from, to)).sum();
                &inputs[from][offset..][..self.share(from, rank)]
            }
            _ => &inputs[from][..],
        };
        match self.kind {
            Kind::Broadcast => vec![of(self.root)],
            Kind::Shift => vec![of((rank + self.ranks - self.root) % self.ranks)],
            _ => (0..self.ranks).map(of).collect(),
        }
    }

    /// Makes the call, and returns this rank's output once it has ended.
    pub fn run(&self, member: &mut Member, inputs: &[Vec<u8>]) -> Result<Vec<u8>> {
        let Self { data_type, op, root, ranks, .. } = *self;
        let memory = if self.on_gpu { member.gpu_memory() } else { MemoryKind::Host };
        let Member { world, stream, backend } = member;
        let (rank, stream) = (world.rank(), self.on_stream.then_some(&*stream));
        let lengths: Vec<_> = self.sources(inputs, rank).iter().map(|it| it.len() as u64).collect();
        let own = &inputs[rank];
        let output_len =
            if self.kind.reduces() { lengths[0] } else { lengths.iter().sum() } as usize;
        let in_place = self.in_place && !matches!(self.kind, Kind::Uneven | Kind::Shift);
        let mut start = vec![0x5a; if in_place { output_len.max(own.len()) } else { output_len }];
        let whole = start.len();
        let part = |len: usize| {
            if len < whole { rank * len..(rank + 1) * len } else { 0..len }
        };
        if in_place {
            start[part(own.len())].copy_from_slice(own);
        }
        let input = Buffer::from_slice(backend, memory, own)?;
        let mut output = Buffer::from_slice(backend, memory, &start)?;
        let buffers = match in_place {
            true => Buffers::InPlace(&mut output),
            false => Buffers::Apart(&input, &mut output),
        };
        world.set_algorithm(self.algorithm);
        let work = match self.kind {
            Kind::AllReduce => world.all_reduce(buffers, data_type, op, stream),
            Kind::ReduceScatter => world.reduce_scatter(buffers, data_type, op, stream),
            Kind::Reduce => world.reduce(buffers, data_type, op, root, stream),
            Kind::AllGather => world.all_gather(buffers, stream),
            Kind::Broadcast => world.broadcast(buffers, root, stream),
            Kind::AllToAll => world.all_to_all(buffers, stream),
            Kind::Uneven => {
                let sent: Vec<_> = (0..ranks).map(|to| self.share(rank, to) as u64).collect();
                world.all_to_all_uneven((&input, &sent), (&mut output, &lengths), stream)
            }
            Kind::Shift => {
                let [to, from] = [root, ranks - root].map(|by| (rank + by) % ranks);
                world.exchange(&[(to, &input)], &mut [(from, &mut output)], stream)
            }
        };
        work?.wait()?;
        assert!(input.to_vec()? == *own, "the input changed: {self:?}");
        let output = output.to_vec()?;
        if self.kind == Kind::Reduce && rank != root {
            assert!(output == start, "rank {rank} is not the root of {self:?}");
        }
        Ok(output[part(output_len)].to_vec())
    }

    /// Holds the outputs of the ranks that have one to the reference, and to each other.
    pub fn check<'a>(
        &self,
        inputs: &[Vec<u8>],
        outputs: impl IntoIterator<Item = (usize, &'a Vec<u8>)>,
    ) {
        let mut first = None;
        for (rank, output) in outputs {
            let sources = self.sources(inputs, rank);
            match self.kind {
                Kind::Reduce if rank != self.root => {}
                Kind::AllReduce if first.is_some() => {
                    assert!(first == Some(output), "rank {rank} has other bits: {self:?}");
                }
                kind if kind.reduces() => {
                    assert_eq!(output.len(), sources[0].len());
                    let size = self.data_type.bytes();
                    for (index, actual) in output.chunks(size).enumerate() {
                        let terms = sources.iter().map(|it| &it[index * size..][..size]);
                        assert!(
                            self.is_reduction(actual, terms),
                            "rank {rank}, element {index}: {self:?}"
                        );
                    }
                    first = Some(output);
                }
                _ => assert!(*output == sources.concat(), "rank {rank}: {self:?}"),
            }
        }
    }

    fn is_reduction<'a>(
        &self,
        actual: &[u8],
        terms: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> bool {
        let Self { data_type, op, ranks, .. } = *self;
        let Some(digits) = digits(data_type) else {
            let wrapped =
                |value: i128| read_integer(data_type, &value.to_le_bytes()[..actual.len()]);
            let terms = terms.map(|it| read_integer(data_type, it));
            let expected = match op {
                Op::Sum => wrapped(terms.sum()),
                Op::Avg => wrapped(terms.sum()) / ranks as i128,
                Op::Prod => wrapped(terms.fold(1, i128::wrapping_mul)),
                Op::Min => terms.min().unwrap(),
                Op::Max => terms.max().unwrap(),
            };
            return read_integer(data_type, actual) == expected;
        };
        let terms = terms.map(|it| read_float(data_type, it));
        let magnitude: f64 = terms.clone().map(f64::abs).sum();
        let (expected, scale) = match op {
            Op::Sum => (terms.sum(), magnitude),
            Op::Avg => (terms.sum::<f64>() / ranks as f64, magnitude / ranks as f64),
            Op::Prod => (terms.clone().product(), terms.product::<f64>().abs()),
            Op::Min => (terms.fold(f64::MAX, f64::min), 0.0),
            Op::Max => (terms.fold(f64::MIN, f64::max), 0.0),
        };
        // The bound of docs/collectives.md, and the same for this reference's own rounding.
        let bound = |digits: u32| (ranks as f64 * (-f64::from(digits)).exp2()).exp_m1();
        let error = (read_float(data_type, actual) - expected).abs();
        error <= (bound(digits) + bound(f64::MANTISSA_DIGITS)) * scale
    }
}

/// The binary digits of a floating-point type.
fn digits(data_type: DataType) -> Option<u32> {
    match data_type {
        DataType::F16 => Some(f16::MANTISSA_DIGITS),
        DataType::Bf16 => Some(bf16::MANTISSA_DIGITS),
        DataType::F32 => Some(f32::MANTISSA_DIGITS),
        DataType::F64 => Some(f64::MANTISSA_DIGITS),
        _ => None,
    }
}

fn read_integer(data_type: DataType, bytes: &[u8]) -> i128 {
    let is_signed = matches!(data_type, DataType::I8 | DataType::I32 | DataType::I64);
    let mut wide = [if is_signed && bytes[bytes.len() - 1] > 127 { 255 } else { 0 }; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    i128::from_le_bytes(wide)
}

fn read_float(data_type: DataType, bytes: &[u8]) -> f64 {
    match data_type {
        DataType::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
        DataType::Bf16 => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
        DataType::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => f64::from_le_bytes(bytes.try_into().unwrap()),
    }
}

fn write_float(data_type: DataType, value: f64, bytes: &mut [u8]) {
    match data_type {
        DataType::F16 => bytes.copy_from_slice(&f16::from_f64(value).to_le_bytes()),
        DataType::Bf16 => bytes.copy_from_slice(&bf16::from_f64(value).to_le_bytes()),
        DataType::F32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
        _ => bytes.copy_from_slice(&value.to_le_bytes()),
    }
}
