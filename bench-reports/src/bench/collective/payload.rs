//! What each rank puts in, and what it must get out.
//!
//! All data is a repeating pattern, which the simulator verifies at any size without expanding it.
//! The terms of a reduction are chosen so that no order of adding or multiplying them rounds.

use anyhow::Result;
use gdrkit::collective::Op;
use gdrkit::job::Job;
use gdrkit::memory::Buffer;
use gdrkit::{Backend, DataType, Host, Pattern, Reduction};
use half::{bf16, f16};

use super::case::Case;
use super::with_part;
use crate::bench::What;

/// The elements of a tile: as many as [`Pattern::seeded`] has words. It is a prime, so data at a
/// wrong offset differs.
const TILE_ELEMENTS: usize = 31;

pub struct Payload {
    /// The length of the larger buffer.
    pub bytes: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub input: Pattern,
    /// The output's equal parts. There is none on a rank that gets no result.
    expected: Vec<Pattern>,
    element_bytes: u32,
    rank: u64,
}

/// This rank's terms of a reduction, and its result.
pub struct Reduced {
    terms: Pattern,
    result: Pattern,
}

impl Payload {
    /// The result is worked out over the job's sockets, so no part of the collective has a say in it.
    pub fn of_reduction<H: Host>(case: &Case, job: &Job<H>) -> Result<Option<Reduced>> {
        let Some(op) = case.op else { return Ok(None) };
        let terms = terms(case.data_type, op, job.rank(), case.ranks);
        let last = op.last_step(case.data_type, case.ranks);
        let mut result = job.all_reduce(terms.clone(), |mut left, right| {
            Reduction { divisor: 1, ..last }.apply(&mut left, &right);
            left
        })?;
        if op == Op::Avg {
            last.apply(&mut result, &vec![0; terms.len()]);
        }
        Ok(Some(Reduced { terms: Pattern::new(&terms)?, result: Pattern::new(&result)? }))
    }

    pub fn new(case: &Case, rank: usize, bytes: u64, reduced: Option<&Reduced>) -> Self {
        let share = bytes / case.shares();
        let own_offset = rank as u64 * share;
        let of = |rank: usize| Pattern::seeded(rank as u64);
        let (input, expected) = match (case.what, reduced) {
            (What::Reduce, Some(it)) if rank != case.root => (it.terms.clone(), Vec::new()),
            (What::ReduceScatter, Some(it)) => {
                (it.terms.clone(), vec![it.result.advanced(own_offset)])
            }
            (_, Some(it)) => (it.terms.clone(), vec![it.result.clone()]),
            // The shares make up one pattern, so checking them costs the same for any number of ranks.
            (What::AllGather, _) => (of(0).advanced(own_offset), vec![of(0)]),
            (What::AllToAll, _) => {
                let shares = (0..case.ranks).map(|peer| of(peer).advanced(own_offset));
                (of(rank), shares.collect())
            }
            (What::Broadcast, _) => (of(rank), vec![of(case.root)]),
            _ => (of(rank), vec![of((rank + case.ranks - 1) % case.ranks)]),
        };
        let len = |is_share| if is_share { share } else { bytes };
        Self {
            bytes,
            input_bytes: len(case.what == What::AllGather),
            output_bytes: len(case.what == What::ReduceScatter),
            input,
            expected,
            element_bytes: case.element_bytes() as u32,
            rank: rank as u64,
        }
    }

    /// Counts the wrong elements of an output.
    pub fn wrong_in<B: Backend>(&self, output: &mut Buffer<B>) -> Result<u64> {
        let len = output.len() / self.expected.len().max(1) as u64;
        let wrong = (0..).zip(&self.expected).map(|(index, pattern)| {
            with_part(output, index * len, len, |part| {
                Ok(part.compare(pattern, self.element_bytes)?)
            })
        });
        wrong.sum()
    }

    /// Runs `action` on this rank's input or output, of `len` bytes, in a buffer that is both.
    pub fn with_own<B: Backend, T>(
        &self,
        whole: &mut Buffer<B>,
        len: u64,
        action: impl FnOnce(&mut Buffer<B>) -> Result<T>,
    ) -> Result<T> {
        let offset = if len < self.bytes { self.rank * len } else { 0 };
        with_part(whole, offset, len, action)
    }
}

/// One tile of a rank's input.
fn terms(data_type: DataType, op: Op, rank: usize, ranks: usize) -> Vec<u8> {
    let noise = Pattern::seeded(rank as u64).to_vec(TILE_ELEMENTS * size_of::<u64>());
    let words = noise.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    let mut tile = Vec::new();
    for (index, word) in words.enumerate() {
        let float = |digits| {
            float_term(op, word, (rank + index * ranks / TILE_ELEMENTS) % ranks, ranks, digits)
        };
        match data_type {
            DataType::F16 => tile.extend(f16::from_f64(float(f16::MANTISSA_DIGITS)).to_le_bytes()),
            DataType::Bf16 => {
                tile.extend(bf16::from_f64(float(bf16::MANTISSA_DIGITS)).to_le_bytes())
            }
            DataType::F32 => tile.extend((float(f32::MANTISSA_DIGITS) as f32).to_le_bytes()),
            DataType::F64 => tile.extend(float(f64::MANTISSA_DIGITS).to_le_bytes()),
            // Integers wrap, which is exact in any order. Even factors would soon leave only zeros.
            _ => {
                tile.extend(&(word | u64::from(op == Op::Prod)).to_le_bytes()[..data_type.bytes()])
            }
        }
    }
    tile
}

/// A term for a type with `digits` binary digits. Where the type cannot hold a share of every rank,
/// the ranks with a low `turn` give one; the turns differ from element to element.
fn float_term(op: Op, word: u64, turn: usize, ranks: usize, digits: u32) -> f64 {
    let exact = 1u64 << digits;
    match op {
        Op::Sum | Op::Avg if turn as u64 >= exact => 0.0,
        Op::Sum | Op::Avg => (1 + word % (exact / ranks as u64).max(1)) as f64,
        Op::Prod => [1.0, -1.0][word as usize % 2] * if turn < digits as usize { 2.0 } else { 1.0 },
        Op::Min | Op::Max => (word % exact) as f64 - (exact / 2) as f64,
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn terms_give_one_result_in_any_order_and_it_needs_every_rank() {
        for &data_type in DataType::VARIANTS {
            for (op, ranks) in [(Op::Sum, 3), (Op::Sum, 1000), (Op::Prod, 17), (Op::Prod, 300)] {
                let reduce = |order: &mut dyn Iterator<Item = usize>| {
                    order.map(|rank| terms(data_type, op, rank, ranks)).reduce(|mut left, right| {
                        op.last_step(data_type, ranks).apply(&mut left, &right);
                        left
                    })
                };
                let result = reduce(&mut (0..ranks));
                assert_eq!(result, reduce(&mut (0..ranks).rev()), "{data_type} {op}");
                assert_ne!(result, reduce(&mut (1..ranks)), "{data_type} {op}");
            }
        }
    }
}
