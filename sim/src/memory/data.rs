//! A run of bytes that is cheap to copy: shared chunks, patterns and unwritten gaps.

use std::ops::Range;
use std::rc::Rc;

use gdrkit::{Pattern, Reduction};
use smallvec::{SmallVec, smallvec};

use super::{Chunk, RangeMap, Splittable};

/// What unwritten memory reads as.
const POISON: u8 = 0xcd;
/// Runs this short are held in place, so that flags and control messages allocate nothing.
const SHORT_BYTES: usize = 24;

/// Why bytes mean nothing, the gravest last. Copies carry it along; only using them is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Taint {
    None,
    Unwritten,
    Unknown,
    Undefined,
}

impl Taint {
    /// What to report of an operand. Unknown bytes give an unknown result, which is no mistake.
    pub fn of_operand(self) -> Self {
        if self == Self::Unknown { Self::None } else { self }
    }
}

#[derive(Clone)]
enum Bytes {
    Poison,
    Short([u8; SHORT_BYTES]),
    Shared(Rc<Chunk>, usize),
    Pattern(Pattern),
}

/// The contents of a range whose length is kept elsewhere.
#[derive(Clone)]
pub(crate) struct Extent {
    bytes: Bytes,
    taint: Taint,
}

impl Splittable for Extent {
    fn after(&self, offset: u64) -> Self {
        let bytes = match &self.bytes {
            same if offset == 0 => same.clone(),
            Bytes::Poison => Bytes::Poison,
            &Bytes::Short(mut bytes) => {
                bytes.copy_within(offset as usize.., 0);
                Bytes::Short(bytes)
            }
            Bytes::Shared(chunk, start) => Bytes::Shared(Rc::clone(chunk), start + offset as usize),
            Bytes::Pattern(pattern) => Bytes::Pattern(pattern.advanced(offset)),
        };
        Self { bytes, ..*self }
    }
}

impl Bytes {
    fn copy_to(&self, target: &mut [u8]) {
        match self {
            Self::Poison => target.fill(POISON),
            Self::Short(bytes) => target.copy_from_slice(&bytes[..target.len()]),
            Self::Shared(chunk, start) => target.copy_from_slice(&chunk[*start..][..target.len()]),
            Self::Pattern(pattern) => pattern.fill(target),
        }
    }

    fn tile_len(&self) -> Option<usize> {
        match self {
            Self::Poison => Some(1),
            Self::Pattern(pattern) => Some(pattern.tile().len()),
            Self::Short(_) | Self::Shared(..) => None,
        }
    }
}

/// A run of bytes.
#[derive(Clone, Default)]
pub(crate) struct Data {
    parts: SmallVec<[(u64, Extent); 1]>,
}

impl Data {
    fn of(len: u64, bytes: Bytes, taint: Taint) -> Self {
        let parts = if len == 0 { smallvec![] } else { smallvec![(len, Extent { bytes, taint })] };
        Self { parts }
    }

    pub fn from_slice(bytes: &[u8]) -> Self {
        if bytes.len() <= SHORT_BYTES {
            let mut short = [0; SHORT_BYTES];
            short[..bytes.len()].copy_from_slice(bytes);
            return Self::of(bytes.len() as u64, Bytes::Short(short), Taint::None);
        }
        let mut chunk = Chunk::new(bytes.len());
        chunk.copy_from_slice(bytes);
        Self::from_chunk(chunk)
    }

    pub fn from_chunk(chunk: Chunk) -> Self {
        Self::of(chunk.len() as u64, Bytes::Shared(Rc::new(chunk), 0), Taint::None)
    }

    pub fn from_word(word: u64) -> Self {
        Self::from_slice(&word.to_ne_bytes())
    }

    pub fn from_pattern(pattern: &Pattern, len: u64) -> Self {
        Self::of(len, Bytes::Pattern(pattern.clone()), Taint::None)
    }

    pub fn meaningless(len: u64, taint: Taint) -> Self {
        Self::of(len, Bytes::Poison, taint)
    }

    pub fn len(&self) -> u64 {
        self.parts.iter().map(|(len, _)| len).sum()
    }

    /// The gravest taint of any byte.
    pub fn taint(&self) -> Taint {
        self.parts.iter().map(|(_, extent)| extent.taint).max().unwrap_or(Taint::None)
    }

    pub fn tainted(mut self, taint: Taint) -> Self {
        self.parts.iter_mut().for_each(|(_, extent)| extent.taint = taint);
        self
    }

    pub fn append(&mut self, other: Self) {
        self.parts.extend(other.parts);
    }

    /// Appends `range` of a store's contents.
    pub fn append_from(&mut self, contents: &RangeMap<Extent>, range: Range<u64>) {
        let mut reached = range.start;
        for (held, extent) in contents.overlapping(range.clone()) {
            if reached < held.start {
                self.append(Self::meaningless(held.start - reached, Taint::Unwritten));
                reached = held.start;
            }
            let end = held.end.min(range.end);
            self.parts.push((end - reached, extent.after(reached - held.start)));
            reached = end;
            if reached == range.end {
                return;
            }
        }
        self.append(Self::meaningless(range.end - reached, Taint::Unwritten));
    }

    /// Takes runs from the front, in time proportional to what is taken.
    pub fn reader(&self) -> Reader<'_> {
        Reader { parts: &self.parts, skipped: 0 }
    }

    pub fn slice(&self, offset: u64, len: u64) -> Self {
        let mut reader = self.reader();
        reader.take(offset);
        reader.take(len)
    }

    /// Fills `target`, which has this length.
    pub fn copy_to(&self, mut target: &mut [u8]) {
        for (len, extent) in &self.parts {
            let part;
            (part, target) = target.split_at_mut(*len as usize);
            extent.bytes.copy_to(part);
        }
    }

    pub fn to_chunk(&self) -> Chunk {
        let mut chunk = Chunk::new(self.len() as usize);
        self.copy_to(&mut chunk);
        chunk
    }

    /// The bytes in one piece, as a range of a chunk; without a copy if they already are.
    pub fn contiguous(&self) -> (Rc<Chunk>, Range<usize>) {
        let len = self.len() as usize;
        match &self.parts[..] {
            [(_, Extent { bytes: Bytes::Shared(chunk, start), .. })] => {
                (Rc::clone(chunk), *start..start + len)
            }
            _ => (Rc::new(self.to_chunk()), 0..len),
        }
    }

    pub fn to_word(&self) -> u64 {
        let mut word = [0; 8];
        self.copy_to(&mut word);
        u64::from_ne_bytes(word)
    }

    /// Counts the elements that differ from a pattern.
    pub fn mismatches(&self, expected: &Pattern, element_bytes: usize) -> u64 {
        let (mut reader, mut offset, mut wrong) = (self.reader(), 0, 0);
        while let Some(len) = reader.next_run(element_bytes) {
            let (run, expected) = (reader.take(len), expected.advanced(offset));
            let count = |len| {
                let (chunk, range) = run.slice(0, len).contiguous();
                expected.mismatches(&chunk[range], element_bytes)
            };
            wrong += match (&run.parts[..], run.period(&[expected.tile().len(), element_bytes])) {
                ([(_, Extent { bytes: Bytes::Pattern(actual), .. })], _) if *actual == expected => {
                    0
                }
                (_, Some(period)) if period < len => {
                    count(period) * (len / period) + count(len % period)
                }
                _ => count(len),
            };
            offset += len;
        }
        wrong
    }

    /// The reduction of two runs of one length. Patterns give a pattern, by arithmetic on one tile.
    pub fn reduce(&self, right: &Self, reduction: Reduction) -> Self {
        let element_bytes = reduction.data_type.bytes();
        let (mut lefts, mut rights, mut result) = (self.reader(), right.reader(), Self::default());
        while let (Some(a), Some(b)) =
            (lefts.next_run(element_bytes), rights.next_run(element_bytes))
        {
            let len = a.min(b);
            let (left, right) = (lefts.take(len), rights.take(len));
            let period =
                right.period(&[]).and_then(|other| left.period(&[other as usize, element_bytes]));
            let bytes = match period.map(|period| period as usize) {
                Some(period @ ..=Pattern::MAX_TILE_BYTES) => {
                    let [mut tile, mut other] = [[0; Pattern::MAX_TILE_BYTES]; 2];
                    left.parts[0].1.bytes.copy_to(&mut tile[..period]);
                    right.parts[0].1.bytes.copy_to(&mut other[..period]);
                    reduction.apply(&mut tile[..period], &other[..period]);
                    Bytes::Pattern(Pattern::new(&tile[..period]).expect("the period fits a tile"))
                }
                _ => {
                    let (mut chunk, (other, range)) = (left.to_chunk(), right.contiguous());
                    reduction.apply(&mut chunk, &other[range]);
                    Bytes::Shared(Rc::new(chunk), 0)
                }
            };
            result.append(Self::of(len, bytes, left.taint().max(right.taint())));
        }
        result
    }

    /// If this is one repeating part, the shortest length at which it and `others` all repeat.
    fn period(&self, others: &[usize]) -> Option<u64> {
        let [(_, extent)] = &self.parts[..] else {
            return None;
        };
        let multiple = |period: usize, &other: &usize| {
            let (mut a, mut b) = (period, other);
            while b > 0 {
                (a, b) = (b, a % b);
            }
            period / a * other
        };
        Some(others.iter().fold(extent.bytes.tile_len()?, multiple) as u64)
    }
}

/// What is left of a [`Data`].
pub(crate) struct Reader<'a> {
    parts: &'a [(u64, Extent)],
    skipped: u64,
}

impl Reader<'_> {
    fn next(&mut self, at_most: u64) -> Option<(u64, Extent)> {
        let ((len, extent), rest) = self.parts.split_first().filter(|_| at_most > 0)?;
        let part = ((len - self.skipped).min(at_most), extent.after(self.skipped));
        self.skipped += part.0;
        if self.skipped == *len {
            (self.parts, self.skipped) = (rest, 0);
        }
        Some(part)
    }

    /// The length of the whole elements in the next part, or of one element that straddles parts.
    fn next_run(&self, element_bytes: usize) -> Option<u64> {
        let element = element_bytes as u64;
        let first = self.parts.first()?.0 - self.skipped;
        let left = || {
            self.parts.iter().take(element_bytes).map(|(len, _)| len).sum::<u64>() - self.skipped
        };
        Some(if first >= element { first - first % element } else { element.min(left()) })
    }

    pub fn take(&mut self, mut len: u64) -> Data {
        let mut data = Data::default();
        while let Some(part) = self.next(len) {
            len -= part.0;
            data.parts.push(part);
        }
        data
    }

    /// Moves the next bytes into `range` of a store's contents.
    pub fn write_to(&mut self, contents: &mut RangeMap<Extent>, mut range: Range<u64>) {
        while let Some((len, extent)) = self.next(range.end - range.start) {
            contents.set(range.start..range.start + len, extent);
            range.start += len;
        }
    }
}

#[cfg(test)]
mod tests {
    use gdrkit::{DataType, ReduceOp};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: u64 = 4096;

    #[derive(Clone, Debug)]
    enum Step {
        Write(Vec<u8>),
        Fill(Vec<u8>, u64),
        Copy(u64, u64),
        Reduce(u64, u64, DataType),
    }

    fn step() -> impl Strategy<Value = (u64, Step)> {
        let tile = prop::sample::select(vec![1, 3, 8, 24, 31])
            .prop_flat_map(|len| prop::collection::vec(any::<u8>(), len));
        let types = prop::sample::select(vec![DataType::U8, DataType::I32, DataType::U64]);
        let step = prop_oneof![
            prop::collection::vec(any::<u8>(), 0..60).prop_map(Step::Write),
            (tile, 0..SIZE / 2).prop_map(|(tile, len)| Step::Fill(tile, len)),
            (0..SIZE / 2, 0..SIZE / 2).prop_map(|(from, len)| Step::Copy(from, len)),
            (0..SIZE / 2, 0..SIZE / 16, types).prop_map(|(from, words, kind)| Step::Reduce(
                from,
                words * 8,
                kind
            )),
        ];
        (0..SIZE / 2, step)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..Default::default() })]

        #[test]
        fn sparse_contents_equal_plain_bytes(steps in prop::collection::vec(step(), 1..25)) {
            let (mut sparse, mut plain) = (RangeMap::default(), vec![POISON; SIZE as usize]);
            let load = |sparse: &RangeMap<Extent>, at, len| {
                let mut data = Data::default();
                data.append_from(sparse, at..at + len);
                data
            };
            let mut last_fill = Pattern::byte(0);
            for (at, step) in steps {
                let bytes = |at: u64, len: u64| plain[at as usize..(at + len) as usize].to_vec();
                let (data, expected) = match step {
                    Step::Write(bytes) => (Data::from_slice(&bytes), bytes),
                    Step::Fill(tile, len) => {
                        let pattern = Pattern::new(&tile).unwrap();
                        last_fill = pattern.advanced(tile.len() as u64 * SIZE - at);
                        (Data::from_pattern(&pattern, len), pattern.to_vec(len as usize))
                    }
                    Step::Copy(from, len) => (load(&sparse, from, len), bytes(from, len)),
                    Step::Reduce(from, len, data_type) => {
                        let (reduction, mut left) = (Reduction::new(data_type, ReduceOp::Sum), bytes(at, len));
                        reduction.apply(&mut left, &bytes(from, len));
                        (load(&sparse, at, len).reduce(&load(&sparse, from, len), reduction), left)
                    }
                };
                data.reader().write_to(&mut sparse, at..at + data.len());
                plain[at as usize..][..expected.len()].copy_from_slice(&expected);

                let all = load(&sparse, 0, SIZE);
                prop_assert_eq!(&all.to_chunk()[..], &plain[..]);
                for element in [1, 4] {
                    prop_assert_eq!(all.mismatches(&last_fill, element), last_fill.mismatches(&plain, element));
                }
            }
        }
    }
}
