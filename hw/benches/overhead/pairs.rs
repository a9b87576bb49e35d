//! Timing two forms of one call in turn.

use std::time::Instant;

const ROUNDS: usize = 1001;

/// What a trait's call may cost beyond the bare one.
#[derive(Clone, Copy)]
pub struct Target {
    pub nanoseconds: f64,
    /// Or this share of the bare call, if that is more.
    pub share: f64,
}

pub struct Table {
    missed: bool,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Table {
    pub fn start() -> Self {
        println!(
            "{:<34}{:>12}{:>12}{:>10}",
            "ns a call", "bare", "trait", "more"
        );
        Self { missed: false }
    }

    pub fn missed(&self) -> bool {
        self.missed
    }

    pub fn miss(&mut self, what: std::fmt::Arguments<'_>) {
        self.missed = true;
        println!("MISSED: {what}");
    }

    /// Times batches of `calls`. `settle` runs between them, outside the timing.
    pub fn compare(
        &mut self,
        name: &str,
        (calls, target): (u32, Target),
        settle: &dyn Fn(),
        mut bare: impl FnMut(),
        mut through_trait: impl FnMut(),
    ) {
        let pairs: Vec<(f64, f64)> = (0..ROUNDS)
            .map(|round| {
                if round % 2 == 0 {
                    (
                        time(calls, settle, &mut bare),
                        time(calls, settle, &mut through_trait),
                    )
                } else {
                    let ours = time(calls, settle, &mut through_trait);
                    (time(calls, settle, &mut bare), ours)
                }
            })
            .collect();
        let bare = median(pairs.iter().map(|pair| pair.0));
        let ours = median(pairs.iter().map(|pair| pair.1));
        let more = median(pairs.iter().map(|(bare, ours)| ours - bare));
        println!("{name:<34}{bare:>12.1}{ours:>12.1}{more:>10.1}");
        let allowed = target.nanoseconds.max(target.share * bare);
        if more > allowed {
            self.miss(format_args!("{name} may cost {allowed:.1} ns more"));
        }
    }
}

#[inline(never)]
fn time(calls: u32, settle: &dyn Fn(), call: &mut impl FnMut()) -> f64 {
    settle();
    let start = Instant::now();
    (0..calls).for_each(|_| call());
    start.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
}
