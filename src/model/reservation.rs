//! Asking for offsets, and getting them.

use std::fmt::Debug;

use super::names::check_key;
use crate::base::error::{Result, ensure};
use crate::rng::{Confined, SeedOrder};

/// What to reserve. A plain `u64` count converts into one.
///
/// ```
/// let request = seedbank::Reserve::new(50257).alignment(4).key("step17/slot3");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Reserve {
    pub(crate) count: u64,
    pub(crate) alignment: u32,
    pub(crate) key: Option<String>,
    pub(crate) existing_only: bool,
    pub(crate) seed_bits: Option<u32>,
}

impl Reserve {
    /// Asks for `count` offsets: the 32-bit words that each GPU thread will use, not a number
    /// of elements.
    #[inline]
    pub fn new(count: u64) -> Self {
        Self { count, alignment: 1, key: None, existing_only: false, seed_bits: None }
    }

    /// Rounds the start and the length up to a multiple of this. PyTorch needs 4.
    #[inline]
    pub fn alignment(self, alignment: u32) -> Self {
        Self { alignment: alignment.max(1), ..self }
    }

    /// Names the reservation, so that asking again returns the same range.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Refuses a key that has not been reserved before.
    pub fn existing_only(self) -> Self {
        Self { existing_only: true, ..self }
    }

    /// Refuses, and takes nothing, unless the range has [seeds](Reservation::seeds) of this many bits.
    pub fn seed_bits(self, bits: u32) -> Self {
        Self { seed_bits: Some(bits), ..self }
    }

    /// The count after rounding, unless that would pass 2^64 - 1.
    pub(crate) fn length(&self) -> Option<u64> {
        self.count.checked_next_multiple_of(self.alignment.into())
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.count > 0, InvalidArgument, "the count is 0; reserve one offset or more");
        ensure!(
            self.key.is_some() || !self.existing_only,
            InvalidArgument,
            "existing_only needs a key"
        );
        self.key.as_deref().map_or(Ok(()), |key| check_key("key", key))
    }

    /// Refuses a range that cannot give the seeds that are asked for.
    pub(crate) fn check_seeds(&self, range: Reservation) -> Result<()> {
        self.seed_bits.map_or(Ok(()), |bits| SeedOrder::check(bits, range.offset, range.count))
    }
}

impl From<u64> for Reserve {
    #[inline]
    fn from(count: u64) -> Self {
        Self::new(count)
    }
}

/// The offsets from `offset` up to but not including `offset + count`, in every subsequence of
/// `seed`: what a kernel passes to `curand_init`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Reservation {
    /// The Philox key.
    pub seed: u64,
    /// The first offset, in 32-bit words.
    pub offset: u64,
    /// The length, after rounding up to the alignment.
    pub count: u64,
}

impl Reservation {
    /// An engine for `rand` and `rand_distr`. It draws the reserved words of subsequence 0, then
    /// those of subsequence 1 and so on, so it never runs out and never meets another reservation.
    ///
    /// ```
    /// use rand::RngExt;
    ///
    /// fn roll(range: seedbank::Reservation) -> u8 {
    ///     range.rng().random_range(1..=6)
    /// }
    /// ```
    pub fn rng(&self) -> impl rand_core::Rng + Clone + Debug + Send + Sync + use<> {
        Confined { seed: self.seed, offset: self.offset, count: self.count, drawn: 0 }
    }

    /// A seed from 1 to 2^bits - 1 for each offset, by [`SeedOrder::v1`], for a program that takes
    /// nothing but a seed. No other offset of this generator gives any of them for the same `bits`.
    pub fn seeds(&self, bits: u32) -> Result<Vec<u64>> {
        SeedOrder::v1(self.seed, bits)?.seeds(self.offset, self.count)
    }

    /// The first aligned range at or after `next`, unless it would pass 2^64 - 1. Wrapping
    /// around would give offset 0 a second owner.
    #[inline]
    pub(crate) fn place(seed: u64, next: u64, count: u64, alignment: u32) -> Option<Self> {
        let alignment = u64::from(alignment);
        // Two divisions would take longer than the rest of a leased reservation.
        let round_up = |number: u64| match alignment.is_power_of_two() {
            true => number.checked_add(alignment - 1).map(|it| it & !(alignment - 1)),
            false => number.checked_next_multiple_of(alignment),
        };
        let (offset, count) = (round_up(next)?, round_up(count)?);
        offset.checked_add(count).map(|_| Self { seed, offset, count })
    }

    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.count
    }
}
