//! How far ahead of a holder the mark should be.

use std::time::{Duration, Instant};

/// A block lasts about this long, so a death skips about this much of the holder's work.
const BLOCK_TIME: Duration = Duration::from_millis(250);
const SMALLEST_BLOCK: u64 = 4096;
/// A short burst says little about the rate to come.
const GREATEST_GROWTH: u64 = 16;

pub struct Pace {
    pub block_size: u64,
    used: u64,
    since: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Self { block_size: SMALLEST_BLOCK, used: 0, since: Instant::now() }
    }

    /// Sizes the next block. `used` is the number of offsets that the holder has taken so far.
    pub fn resize(&mut self, used: u64, now: Instant) {
        let periods = BLOCK_TIME.div_duration_f64(now - self.since);
        let fitting = (used.wrapping_sub(self.used) as f64 * periods) as u64;
        let least = SMALLEST_BLOCK.max(self.block_size / 2);
        let block_size = fitting.clamp(least, self.block_size.saturating_mul(GREATEST_GROWTH));
        *self = Self { block_size, used, since: now };
    }
}

#[test]
fn blocks_follow_the_rate_in_bounded_steps() {
    let mut pace = Pace::new();
    let mut after = |offsets, ms| {
        pace.resize(pace.used + offsets, pace.since + Duration::from_millis(ms));
        pace.block_size
    };
    assert_eq!([after(4000, 1), after(4000, 1), after(4000, 1)], [65_536, 1_000_000, 1_000_000]);
    assert_eq!([after(10, 1000), after(0, 0)], [500_000, 250_000]);
}
