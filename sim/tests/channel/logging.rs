//! What the channel tells a `tracing` subscriber.

use std::cell::RefCell;
use std::fmt::Debug;

use gdrkit_sim::Defect;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::setup::{Setup, as_side};

thread_local!(static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

/// Keeps each thread's warnings. It is global, since `tracing` caches its interest across threads.
struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= LevelFilter::WARN
    }
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                WARNINGS.with_borrow_mut(|warnings| warnings.push(format!("{value:?}")));
            }
        });
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn each_endpoint_logs_a_fallback_once_with_its_reason() {
    tracing::subscriber::set_global_default(Warnings).unwrap();
    let no_gdr = [Defect::NoPeerMemory, Defect::NoDmaBuf];
    for (defects, expected) in [(&no_gdr[..], 2), (&[], 0)] {
        let sim = defects.iter().fold(Setup::Gdr.sim(), |sim, &defect| sim.defect(defect));
        sim.run(|rank| {
            let mut part = Setup::Gdr.part(rank);
            part.config.lane = None;
            as_side(rank, part, |side| (0..3).for_each(|_| side.exchange(&side.channel)));
        });
        let warnings = WARNINGS.take();
        assert_eq!(warnings.len(), expected, "{warnings:?}");
        assert!(warnings.iter().all(|it| it.contains("staged-rdma") && it.contains("peermem")));
    }
}
