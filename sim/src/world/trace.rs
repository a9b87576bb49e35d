//! The record of a run: always as a hash, and event by event on request.

use std::time::Duration;

use super::NANOSECOND;
use crate::fabric::Picos;
use crate::finding::Site;

/// Where an event happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// A thread, by its number in the run.
    Thread(u32),
    /// A stream.
    Stream {
        /// Its process, by its number in the run.
        process: u32,
        /// Its number there; 0 is a default stream.
        number: u32,
    },
    /// A queue pair.
    QueuePair {
        /// Its process, by its number in the run.
        process: u32,
        /// Its number.
        number: u32,
    },
    /// The injected faults.
    Faults,
}

/// One step of a run: a call, a wait, a stream's work, a packet or a fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceEvent {
    /// Where.
    pub track: Track,
    /// What. For a call, the trait method's name.
    pub name: &'static str,
    /// When it began, in virtual time.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
    /// The call that caused it.
    pub site: Option<Site>,
}

pub(crate) struct Trace {
    pub hash: u64,
    pub events: Option<Vec<TraceEvent>>,
}

impl Trace {
    pub fn new(record: bool) -> Self {
        Self { hash: 0, events: record.then(Vec::new) }
    }

    /// Adds to the hash. Sites stay out of it, so that moving code does not change it.
    #[inline]
    pub fn mix(&mut self, time: Picos, code: u64) {
        let mixed = (self.hash ^ time ^ code.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.hash = mixed ^ (mixed >> 32);
    }

    pub fn instant(&mut self, time: Picos, track: Track, name: &'static str) {
        self.record(time, 0, track, name, None);
    }

    #[inline]
    pub fn record(
        &mut self,
        start: Picos,
        duration: Picos,
        track: Track,
        name: &'static str,
        site: Option<Site>,
    ) {
        if let Some(events) = &mut self.events {
            let [start, end] =
                [start, start + duration].map(|time| Duration::from_nanos(time / NANOSECOND));
            events.push(TraceEvent { track, name, start, duration: end - start, site });
        }
    }
}
