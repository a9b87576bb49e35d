//! Timing two forms of one call in turn.

use std::hint::black_box;
use std::time::Instant;

const ROUNDS: usize = 1001;
const DEPTHS: usize = 127;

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
        println!("{:<34}{:>12}{:>12}{:>10}", "ns a call", "bare", "trait", "more");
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
                let mut pair = (0.0, 0.0);
                at_depth(round % DEPTHS, &mut || {
                    for ours in [round % 2 == 0, round % 2 == 1] {
                        match ours {
                            true => pair.1 = time(calls, settle, &mut through_trait),
                            false => pair.0 = time(calls, settle, &mut bare),
                        }
                    }
                });
                pair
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

/// Where the stack lies in its page moves a driver call by hundreds of nanoseconds, differently in
/// each process. Rounds at many depths even that out.
#[inline(never)]
fn at_depth(frames: usize, body: &mut dyn FnMut()) {
    let padding = [0u8; 16];
    match frames {
        0 => body(),
        _ => at_depth(frames - 1, body),
    }
    black_box(&padding);
}
