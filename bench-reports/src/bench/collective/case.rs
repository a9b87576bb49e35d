//! One curve: an operation with its type, reduction and root.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::Result;
use gdrkit::collective::{self, Buffers, Communicator, Op};
use gdrkit::memory::Stream;
use gdrkit::{Backend, DataType};
use strum::VariantArray;

use super::refuse;
use crate::bench::{Options, What};
use crate::run_file::Measurement;

/// nccl-tests rounds each rank's share down to this.
const SHARE_ALIGNMENT: u64 = 16;

pub struct Case {
    pub what: What,
    pub ranks: usize,
    pub data_type: DataType,
    /// `None` where nothing is reduced.
    pub op: Option<Op>,
    pub root: usize,
}

/// The value that a flag names.
pub fn choose<T: FromStr + VariantArray + Display>(flag: &str, name: &str) -> Result<T> {
    name.trim().parse().or_else(|_| {
        let names: Vec<_> = T::VARIANTS.iter().map(T::to_string).collect();
        refuse(format!("{flag} {name}: choose from {}", names.join(", ")))
    })
}

fn choose_some<T: FromStr + VariantArray + Display + Copy>(
    flag: &str,
    name: Option<&str>,
    default: T,
) -> Result<Vec<T>> {
    match name {
        None => Ok(vec![default]),
        Some(name) if name.eq_ignore_ascii_case("all") => Ok(T::VARIANTS.to_vec()),
        Some(name) => Ok(vec![choose(flag, name)?]),
    }
}

impl Case {
    /// The curves that the flags ask for.
    pub fn all(what: What, options: &Options, ranks: usize) -> Result<Vec<Self>> {
        let types = choose_some("-d", options.data_type.as_deref(), DataType::F32)?;
        let ops = choose_some("-o", options.op.as_deref(), Op::Sum)?;
        let ops = match what {
            What::AllReduce | What::ReduceScatter | What::Reduce => {
                ops.into_iter().map(Some).collect()
            }
            _ => vec![None],
        };
        let root = options.root.unwrap_or(0);
        if root >= ranks {
            return refuse(format!("--root {root}: the ranks are 0 to {}", ranks - 1));
        }
        let case = |data_type, op| Self { what, ranks, data_type, op, root };
        let of_type = |data_type| ops.iter().map(move |&op| case(data_type, op));
        Ok(types.into_iter().flat_map(of_type).collect())
    }

    pub fn describe(&self, result: &mut Measurement) {
        result.set("type", self.data_type);
        if let Some(op) = self.op {
            result.set("op", op);
        }
        if matches!(self.what, What::Broadcast | What::Reduce) {
            result.set("root", self.root);
        }
    }

    pub fn element_bytes(&self) -> u64 {
        self.data_type.bytes() as u64
    }

    /// How many shares the larger buffer has.
    pub fn shares(&self) -> u64 {
        match self.what {
            What::AllGather | What::ReduceScatter | What::AllToAll => self.ranks as u64,
            _ => 1,
        }
    }

    /// The requested sizes, rounded down to whole shares, without those that become 0 or equal.
    pub fn sizes(&self, requested: &[u64]) -> Result<Vec<u64>> {
        let unit = match self.shares() {
            1 => self.element_bytes(),
            shares => shares * SHARE_ALIGNMENT,
        };
        let rounded = requested.iter().map(|size| size - size % unit);
        let mut sizes: Vec<_> = rounded.filter(|&size| size > 0).collect();
        sizes.dedup();
        if sizes.is_empty() {
            let Self { what, ranks, data_type, .. } = self;
            return refuse(format!(
                "{what} of {data_type} among {ranks} ranks needs at least {unit} bytes: raise -e"
            ));
        }
        Ok(sizes)
    }

    pub fn enqueue<B: Backend>(
        &self,
        world: &mut Communicator<B>,
        buffers: Buffers<'_, B>,
        stream: Option<&Stream<B>>,
    ) -> collective::Result<()> {
        let (data_type, op) = (self.data_type, self.op.unwrap_or(Op::Sum));
        let work = match (self.what, buffers) {
            (What::AllReduce, buffers) => world.all_reduce(buffers, data_type, op, stream),
            (What::AllGather, buffers) => world.all_gather(buffers, stream),
            (What::ReduceScatter, buffers) => world.reduce_scatter(buffers, data_type, op, stream),
            (What::Broadcast, buffers) => world.broadcast(buffers, self.root, stream),
            (What::Reduce, buffers) => world.reduce(buffers, data_type, op, self.root, stream),
            (What::AllToAll, buffers) => world.all_to_all(buffers, stream),
            (What::Sendrecv, Buffers::Apart(input, output)) => {
                let [next, previous] =
                    [1, self.ranks - 1].map(|by| (world.rank() + by) % self.ranks);
                world.exchange(&[(next, input)], &mut [(previous, output)], stream)
            }
            (what, _) => unreachable!("{what} is no collective on these buffers"),
        };
        work.map(drop)
    }
}
