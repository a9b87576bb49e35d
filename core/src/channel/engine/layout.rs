//! Where an operation's bytes lie.

use crate::backend::Span;

/// An operation's bytes, in the order in which they travel.
pub(super) enum Layout {
    Whole(Span),
    /// Spans that are not empty, each with its offset in the whole.
    Scattered(Box<[(u64, Span)]>),
}

impl Layout {
    pub fn scattered(spans: impl Iterator<Item = Span>) -> Self {
        let placed = spans.filter(|span| !span.is_empty()).scan(0, |end, span| {
            let offset = std::mem::replace(end, *end + span.len);
            Some((offset, span))
        });
        Self::Scattered(placed.collect())
    }

    #[inline]
    pub fn len(&self) -> u64 {
        match self {
            Self::Whole(span) => span.len,
            Self::Scattered(spans) => spans.last().map_or(0, |(offset, span)| offset + span.len),
        }
    }

    /// The longest contiguous stretch at `offset`, of at most `limit` bytes.
    #[inline]
    pub fn run_at(&self, offset: u64, limit: u64) -> Span {
        let (start, span) = match self {
            Self::Whole(span) => (0, *span),
            Self::Scattered(spans) => spans[spans.partition_point(|&(at, _)| at <= offset) - 1],
        };
        let skip = offset - start;
        span.slice(skip, limit.min(span.len - skip))
    }

    /// The stretches of the `len` bytes at `offset`, each with its distance from there.
    pub fn runs(&self, offset: u64, len: u64) -> impl Iterator<Item = (u64, Span)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let run = (done < len).then(|| self.run_at(offset + done, len - done))?;
            done += run.len;
            Some((done - run.len, run))
        })
    }
}
