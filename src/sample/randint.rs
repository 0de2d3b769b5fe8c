//! Paddle's `randint`, which is libstdc++'s `uniform_int_distribution` as of GCC 11 and 12.

use super::{Dtype, Sample, Shape};
use crate::base::error::{Result, bail, ensure};
use crate::base::limits::REMOTE_SAMPLE_VALUES;
use crate::rng::{MinstdRand, Mt19937_64};

/// Integers from `low` up to but not including `high`.
///
/// ```
/// use seedbank::rng::Mt19937_64;
/// use seedbank::sample::{Dtype, Randint};
///
/// // paddle.seed(42), then paddle.randint(-5, 5, [2, 3])
/// let randint = Randint::new(-5, 5, Dtype::Int64)?;
/// let values = randint.sample(Mt19937_64::from_seed_seq(42), "2,3".parse()?).into_vec::<i64>()?;
/// assert_eq!(values[0], 3);
/// # Ok::<(), seedbank::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Randint {
    low: i64,
    /// The greatest value less the least. Unlike the number of values, it always fits.
    span: u64,
    dtype: Dtype,
}

impl Randint {
    /// `dtype` is int32 or int64. The bounds are wider than either, since `high` may be one past
    /// its greatest value.
    pub fn new(low: i128, high: i128, dtype: Dtype) -> Result<Self> {
        let (least, greatest) = match dtype {
            Dtype::Int32 => (i128::from(i32::MIN), i128::from(i32::MAX)),
            Dtype::Int64 => (i128::from(i64::MIN), i128::from(i64::MAX)),
            _ => bail!(InvalidArgument, "randint makes int32 or int64, not {dtype}"),
        };
        ensure!(low < high, InvalidArgument, "low ({low}) must be less than high ({high})");
        ensure!(
            least <= low && high - 1 <= greatest,
            InvalidArgument,
            "the range [{low}, {high}) does not fit in {dtype}, which holds {least} to {greatest}"
        );
        Ok(Self { low: low as i64, span: (high - 1 - low) as u64, dtype })
    }

    /// Draws one value.
    #[inline]
    pub fn draw(&self, engine: &mut impl Engine) -> i64 {
        self.low.wrapping_add_unsigned(engine.up_to(self.span))
    }

    /// Draws an array.
    pub fn sample(self, mut engine: impl Engine, shape: Shape) -> Sample {
        let mut draw = move || self.draw(&mut engine);
        match self.dtype {
            Dtype::Int32 => Sample::sequential(shape, move |out| out.fill_with(|| draw() as i32)),
            _ => Sample::sequential(shape, move |out| out.fill_with(&mut draw)),
        }
    }

    /// Draws an array from `std::mt19937_64(seed)`, as Paddle's operator does when it has a seed.
    pub fn sample_seeded(self, seed: u64, shape: Shape) -> Sample {
        self.sample(Seeded(rand_mt::Mt64::new(seed)), shape)
    }

    pub(crate) fn span(&self) -> u64 {
        self.span
    }

    /// Refuses more values than the server will move a hosted generator past.
    pub(crate) fn check_hosted(count: u64) -> Result<()> {
        ensure!(
            count <= REMOTE_SAMPLE_VALUES,
            LimitExceeded,
            "the draw has {count} values, and the limit for a hosted generator is \
             {REMOTE_SAMPLE_VALUES}; draws that follow each other join up exactly"
        );
        Ok(())
    }
}

/// Moves `engine` to where drawing `count` values of this span would leave it.
pub fn skip_randint(engine: &mut impl Engine, span: u64, count: u64) {
    (0..count).for_each(|_| _ = engine.up_to(span));
}

/// An engine that [`Randint`] can draw from. This trait is sealed.
pub trait Engine: sealed::Bounded + Send + 'static {}
impl Engine for Mt19937_64 {}
impl Engine for MinstdRand {}
impl Engine for Seeded {}

struct Seeded(rand_mt::Mt64);

mod sealed {
    pub trait Bounded {
        /// A value from 0 to `max`, both included. Even a `max` of 0 uses a draw.
        fn up_to(&mut self, max: u64) -> u64;
    }
}

impl sealed::Bounded for Mt19937_64 {
    #[inline]
    fn up_to(&mut self, max: u64) -> u64 {
        lemire(max, || self.next_u64())
    }
}

impl sealed::Bounded for Seeded {
    #[inline]
    fn up_to(&mut self, max: u64) -> u64 {
        lemire(max, || self.0.next_u64())
    }
}

/// Lemire's method: the high half of a product, unless the low half shows it to be one too many.
#[inline]
fn lemire(max: u64, mut draw: impl FnMut() -> u64) -> u64 {
    let Some(count) = max.checked_add(1) else { return draw() };
    loop {
        let (low, high) = draw().carrying_mul(count, 0);
        // The first test spares most draws the division.
        if low >= count || low >= count.wrapping_neg() % count {
            return high;
        }
    }
}

/// Divides a draw down to a narrow range, and joins several for a wide one.
impl sealed::Bounded for MinstdRand {
    fn up_to(&mut self, max: u64) -> u64 {
        const SPAN: u64 = (MinstdRand::MAX - MinstdRand::MIN) as u64;
        let draw = |engine: &mut Self| u64::from(engine.next_u32() - Self::MIN);
        loop {
            let candidate = match max {
                ..SPAN => Some(draw(self) / (SPAN / (max + 1))),
                SPAN => Some(draw(self)),
                _ => (self.up_to(max / (SPAN + 1)) * (SPAN + 1)).checked_add(draw(self)),
            };
            if let Some(value) = candidate.filter(|&value| value <= max) {
                return value;
            }
        }
    }
}
