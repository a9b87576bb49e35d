//! Values over disjoint ranges.

use std::collections::BTreeMap;
use std::ops::Range;

/// A value that covers a range, and can cover the rest of it when the start is cut off.
pub(crate) trait Splittable {
    fn after(&self, offset: u64) -> Self;
}

/// Keyed by each range's end, so that one search finds the first range that reaches past a point.
pub(crate) struct RangeMap<V>(BTreeMap<u64, (u64, V)>);

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<V: Splittable + Clone> RangeMap<V> {
    /// The entries that overlap `range`, with their whole ranges.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &V)> {
        let entries = self.0.range(range.start + 1..);
        let entries = entries.map(|(&end, (start, value))| (*start..end, value));
        entries.take_while(move |(entry, _)| entry.start < range.end && !range.is_empty())
    }

    fn exact(&mut self, range: &Range<u64>) -> Option<&mut V> {
        let (start, value) = self.0.get_mut(&range.end)?;
        (*start == range.start).then_some(value)
    }

    fn split_at(&mut self, point: u64) {
        if let Some((_, (start, value))) = self.0.range_mut(point + 1..).next()
            && *start < point
        {
            let rest = value.after(point - *start);
            let front = (std::mem::replace(start, point), std::mem::replace(value, rest));
            self.0.insert(point, front);
        }
    }

    pub fn set(&mut self, range: Range<u64>, value: V) {
        if let Some(old) = self.exact(&range) {
            *old = value;
        } else if !range.is_empty() {
            self.split_at(range.start);
            self.split_at(range.end);
            self.0.extract_if(range.start + 1..range.end, |_, _| true).for_each(drop);
            self.0.insert(range.end, (range.start, value));
        }
    }

    /// Changes every value in `range`, starting from the default in its gaps.
    pub fn update(&mut self, range: Range<u64>, mut change: impl FnMut(&mut V))
    where
        V: Default,
    {
        if let Some(value) = self.exact(&range) {
            return change(value);
        }
        if range.is_empty() {
            return;
        }
        self.split_at(range.start);
        self.split_at(range.end);
        let (mut gaps, mut reached) = (Vec::new(), range.start);
        for (&end, (start, value)) in self.0.range_mut(range.start + 1..=range.end) {
            gaps.extend((reached < *start).then_some(reached..*start));
            change(value);
            reached = end;
        }
        for gap in gaps.into_iter().chain((reached < range.end).then_some(reached..range.end)) {
            let mut value = V::default();
            change(&mut value);
            self.0.insert(gap.end, (gap.start, value));
        }
    }
}
