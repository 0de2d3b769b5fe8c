//! Short seeds that never collide. `docs/formats.md` is the specification; a change here that
//! alters any output needs a new version.

use super::Order;
use crate::base::error::{Result, ensure};
use crate::base::limits::{SEED_BITS, SEEDS};

/// The numbers from 1 to 2^bits - 1, in the order that belongs to one generator's seed. Each offset
/// of the generator stands for one of them, so whoever has the offset has the number to itself.
///
/// 0 is left out, since many programs take it to mean "pick a seed".
///
/// ```
/// let mut seeds = seedbank::rng::SeedOrder::v1(42, 3)?.seeds(0, 7)?;
/// seeds.sort();
/// assert_eq!(seeds, [1, 2, 3, 4, 5, 6, 7]);
/// # Ok::<(), seedbank::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SeedOrder {
    bits: u32,
    order: Order,
}

impl SeedOrder {
    /// What [`v1`](Self::v1) computes.
    pub(crate) const VERSION: u32 = 1;

    /// Orders with version 1. A seed may have from 1 to 62 bits.
    pub fn v1(generator_seed: u64, bits: u32) -> Result<Self> {
        Ok(Self { bits, order: Order::v1(generator_seed, length(bits)?, &["seeds".into()])? })
    }

    /// The seeds of `count` offsets, from `offset` on. That may be up to 2^24 at a time.
    pub fn seeds(&self, offset: u64, count: u64) -> Result<Vec<u64>> {
        Self::check(self.bits, offset, count)?;
        let mut seeds = vec![0; count as usize];
        self.order.fill(offset, &mut seeds);
        seeds.iter_mut().for_each(|seed| *seed += 1);
        Ok(seeds)
    }

    /// Fails if those offsets could not be turned into seeds.
    pub(crate) fn check(bits: u32, offset: u64, count: u64) -> Result<()> {
        let length = length(bits)?;
        ensure!(
            offset.checked_add(count).is_some_and(|end| end <= length),
            OutOfRange,
            "the seeds of {bits} bits have run out: there are {length}, and this asks for {count} \
             from offset {offset} on"
        );
        ensure!(
            count <= SEEDS,
            LimitExceeded,
            "{count} seeds are over the limit of {SEEDS} at a time"
        );
        Ok(())
    }
}

fn length(bits: u32) -> Result<u64> {
    ensure!(
        (1..=SEED_BITS).contains(&bits),
        InvalidArgument,
        "a seed has from 1 to {SEED_BITS} bits, not {bits}"
    );
    Ok((1 << bits) - 1)
}
