//! How many operations to time, and how they become a point.

use std::time::Duration;

use anyhow::Result;
use gdrkit::Backend;

use super::Context;
use crate::bench::catalogue::{Scope, What};
use crate::run_file::Point;
use crate::statistics::quantile;

/// The separate estimates that a point gets, which is what `gdrkit compare` does well with.
pub const SAMPLES: u64 = 12;

/// How long to measure at one size when `-n` does not say, and the fewest and most operations.
struct Budget {
    time: Duration,
    fewest: u64,
    most: u64,
}

/// `iterations` split as evenly as can be into at most `samples` batches, none of them empty.
fn batches(iterations: u64, samples: u64) -> impl Iterator<Item = u64> {
    let samples = samples.min(iterations);
    (0..samples).map(move |index| iterations / samples + u64::from(index < iterations % samples))
}

/// The median, the spread and each batch's median, of times in the order measured.
pub fn latency_point(bytes: u64, times_us: &[f64]) -> Point {
    let at = |times_us, share| quantile(times_us, share).max(1e-6);
    let mut rest = times_us;
    let median_of_next = |count: u64| at(rest.split_off(..count as usize).unwrap_or_default(), 0.5);
    Point {
        iterations: Some(times_us.len() as u64),
        samples_us: batches(times_us.len() as u64, SAMPLES).map(median_of_next).collect(),
        min_us: Some(at(times_us, 0.0)),
        p99_us: Some(at(times_us, 0.99)),
        max_us: Some(at(times_us, 1.0)),
        ..Point::new(bytes, at(times_us, 0.5))
    }
}

impl<B: Backend> Context<'_, B> {
    /// Virtual time has no noise: it only has to be long beside the time that a pipeline takes to fill.
    fn budget(&self) -> Budget {
        let (time, fewest, most) = match (self.simulated, self.what.scope()) {
            (false, _) => (Duration::from_millis(120), SAMPLES, 1_200_000),
            (true, Scope::All) => (Duration::ZERO, 4, 4),
            (true, _) => (Duration::from_micros(600), SAMPLES, 3_000),
        };
        Budget { time, fewest, most }
    }

    /// How many operations to time: `-n`, or as many as fill the time budget. To find that, it calls
    /// `run`, which does some operations and returns their time.
    pub fn iterations(&self, mut run: impl FnMut(u64) -> Result<Duration>) -> Result<u64> {
        let budget = self.budget();
        let fixed = (budget.fewest == budget.most).then_some(budget.most);
        if let Some(iterations) = self.options.iterations.or(fixed) {
            return Ok(iterations);
        }
        let mut tried = 1;
        loop {
            // One operation brings the ranks into step, and the first also sets things up.
            run(1)?;
            let time = self.job.all_reduce(run(tried)?, Duration::max)?;
            if time >= budget.time / 10 || tried * 10 >= budget.most {
                let fitting = budget.time.as_secs_f64() / time.as_secs_f64() * tried as f64;
                return Ok((fitting as u64).clamp(budget.fewest, budget.most));
            }
            tried *= 8;
        }
    }

    /// Times `run`, which does some operations back to back and returns their time: the warm-up,
    /// then the iterations in up to `SAMPLES` batches (one, in virtual time), each as the mean over
    /// the ranks. No barrier stands between them, since ranks leave one at different times.
    pub fn measure(
        &self,
        bytes: u64,
        mut run: impl FnMut(u64) -> Result<Duration>,
    ) -> Result<Point> {
        let iterations = self.iterations(&mut run)?;
        let samples = if self.simulated { 1 } else { SAMPLES };
        self.job.barrier()?;
        let warmup = self.options.warmup.unwrap_or(match self.what {
            // The slow link between two nodes holds back one more neighbour with each exchange.
            What::Sendrecv => self.job.ranks().div_ceil(self.job.nodes()) as u64,
            // The first operation may open connections, which leaves the ranks out of step.
            _ => 2,
        });
        if warmup > 0 {
            run(warmup)?;
        }
        let own = batches(iterations, samples).map(|batch| Ok(run(batch)?.as_secs_f64()));
        let add = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        let (own, bottleneck) = self.watching(|| own.collect::<Result<Vec<f64>>>())?;
        let seconds = self.job.all_reduce(own, add)?;
        // A run file's times are above 0, which a clock too coarse for the work would not give.
        let mean_us = |seconds: f64, count: u64| {
            (seconds * 1e6 / self.job.ranks() as f64 / count as f64).max(1e-6)
        };
        let samples_us = seconds.iter().zip(batches(iterations, samples));
        Ok(Point {
            iterations: Some(iterations),
            samples_us: samples_us.map(|(&seconds, batch)| mean_us(seconds, batch)).collect(),
            bottleneck,
            ..Point::new(bytes, mean_us(seconds.iter().sum(), iterations))
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn batches_add_up_and_differ_by_at_most_one() {
        for iterations in 1..100 {
            let batches: Vec<u64> = super::batches(iterations, 12).collect();
            assert_eq!(batches.iter().sum::<u64>(), iterations);
            assert_eq!(batches.len() as u64, iterations.min(12));
            assert!(batches[0] - batches[batches.len() - 1] <= 1);
        }
    }
}
