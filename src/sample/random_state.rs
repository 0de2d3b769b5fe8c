//! NumPy's legacy `RandomState`.
//!
//! `f64::ln` calls the system's `log`, as NumPy does. Any other logarithm, the `libm` crate's
//! included, differs from it in the last bit of some values.

use std::sync::{Arc, Mutex};

use strum::{Display, EnumString, VariantArray};

use super::array::fill_from_pairs;
use super::{Sample, Shape};
use crate::base::error::{Result, ensure, error};
use crate::rng::Mt19937;

/// Candidate pairs for `normal` in one go. Their words stay in the first-level cache.
const BATCH_PAIRS: usize = 256;

/// One of `RandomState`'s methods, in the order in which AKG lists them.
///
/// Each takes a `miu` and a `sigma`. For `Uniform` they are the low and the high end, in either
/// order, and `Tomaxint` ignores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Function {
    /// The normal distribution.
    Normal,
    /// The logistic distribution.
    Logistic,
    /// The Laplace distribution.
    Laplace,
    /// The uniform distribution.
    Uniform,
    /// Integers from 0 to 2^63 - 1.
    Tomaxint,
}

impl Function {
    /// Refuses what NumPy does, and also what would make every value NaN or infinite.
    pub(super) fn check(self, miu: f64, sigma: f64) -> Result<()> {
        ensure!(miu.is_finite(), InvalidArgument, "miu must be finite, not {miu}");
        ensure!(sigma.is_finite(), InvalidArgument, "sigma must be finite, not {sigma}");
        match self {
            Self::Normal | Self::Logistic | Self::Laplace => ensure!(
                sigma.is_sign_positive(),
                InvalidArgument,
                "sigma must not be negative for {self}, and it is {sigma}"
            ),
            Self::Uniform => ensure!(
                (sigma - miu).is_finite(),
                InvalidArgument,
                "the range from miu ({miu:e}) to sigma ({sigma:e}) is too wide for float64"
            ),
            Self::Tomaxint => {}
        }
        Ok(())
    }
}

/// A `numpy.random.RandomState`.
#[derive(Clone, Debug, PartialEq)]
pub struct RandomState {
    engine: Mt19937,
    cached_normal: Option<f64>,
}

impl RandomState {
    /// `RandomState(seed)`.
    pub fn from_seed(seed: u32) -> Self {
        Self::from_parts(Mt19937::from_seed(seed), None)
    }

    /// Resumes from what `get_state` gives.
    pub fn from_parts(engine: Mt19937, cached_normal: Option<f64>) -> Self {
        Self { engine, cached_normal }
    }

    /// The engine.
    pub fn engine(&self) -> &Mt19937 {
        &self.engine
    }

    /// Standard normal values come in pairs. This is the second, until `normal` uses it.
    pub fn cached_normal(&self) -> Option<f64> {
        self.cached_normal
    }

    /// Draws from `function`. The integers of `Tomaxint` are rounded; see [`Self::tomaxint`].
    pub fn fill(
        &mut self,
        function: Function,
        miu: f64,
        sigma: f64,
        out: &mut [f64],
    ) -> Result<()> {
        function.check(miu, sigma)?;
        self.fill_checked(function, miu, sigma, out);
        Ok(())
    }

    /// Draws integers from 0 to 2^63 - 1.
    pub fn tomaxint(&mut self, out: &mut [i64]) {
        out.fill_with(|| self.next_i63());
    }

    /// Shuffles in place.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.up_to(last as u64) as usize);
        }
    }

    /// Draws an array: int64 for `Tomaxint`, and otherwise float64.
    pub fn into_sample(
        self,
        function: Function,
        miu: f64,
        sigma: f64,
        shape: Shape,
    ) -> Result<Sample> {
        Self::shared_sample(Arc::new(Mutex::new(self)), function, miu, sigma, shape)
    }

    /// For a caller that wants the state back once the sample has been read.
    pub(crate) fn shared_sample(
        state: Arc<Mutex<Self>>,
        function: Function,
        miu: f64,
        sigma: f64,
        shape: Shape,
    ) -> Result<Sample> {
        function.check(miu, sigma)?;
        Ok(match function {
            Function::Tomaxint => Sample::sequential(shape, move |out| {
                state.lock().expect("no holder panics").tomaxint(out);
            }),
            _ => Sample::sequential(shape, move |out| {
                state.lock().expect("no holder panics").fill_checked(function, miu, sigma, out);
            }),
        })
    }

    /// For parameters that have passed [`Function::check`].
    pub(super) fn fill_checked(
        &mut self,
        function: Function,
        miu: f64,
        sigma: f64,
        out: &mut [f64],
    ) {
        match function {
            Function::Normal => {
                let Self { engine, cached_normal } = self;
                fill_from_pairs(out, cached_normal, BATCH_PAIRS, |it| polar_pairs(engine, it));
                out.iter_mut().for_each(|value| *value = miu + sigma * *value);
            }
            Function::Logistic => out.fill_with(|| {
                let u = self.next_positive_unit();
                miu + sigma * (u / (1.0 - u)).ln()
            }),
            Function::Laplace => out.fill_with(|| match self.next_positive_unit() {
                u @ 0.5.. => miu - sigma * (2.0 - u - u).ln(),
                u => miu + sigma * (u + u).ln(),
            }),
            Function::Uniform => out.fill_with(|| miu + (sigma - miu) * self.next_unit()),
            Function::Tomaxint => out.fill_with(|| self.next_i63() as f64),
        }
    }

    /// A value from 0 to `max`, which is at least 1, as `shuffle` and `randint` draw it.
    pub(super) fn up_to(&mut self, max: u64) -> u64 {
        let mask = u64::MAX >> max.leading_zeros();
        loop {
            let bits = if max >> 32 == 0 { self.engine.next_u32().into() } else { self.next_u64() };
            if bits & mask <= max {
                return bits & mask;
            }
        }
    }

    fn next_u64(&mut self) -> u64 {
        u64::from(self.engine.next_u32()) << 32 | u64::from(self.engine.next_u32())
    }

    fn next_i63(&mut self) -> i64 {
        (self.next_u64() >> 1) as i64
    }

    fn next_unit(&mut self) -> f64 {
        unit(self.engine.next_u32(), self.engine.next_u32())
    }

    fn next_positive_unit(&mut self) -> f64 {
        loop {
            let unit = self.next_unit();
            if unit > 0.0 {
                return unit;
            }
        }
    }
}

/// Marsaglia's polar method. The points are all found first, without a branch, since one in
/// five falls outside the circle and the CPU cannot guess which.
fn polar_pairs(engine: &mut Mt19937, pairs: &mut [[f64; 2]]) {
    let mut words = [[0; 4]; BATCH_PAIRS];
    let mut found = 0;
    while found < pairs.len() {
        // No more candidates than are still needed, so the engine ends where NumPy's does.
        let candidates = &mut words[..pairs.len() - found];
        engine.fill(candidates.as_flattened_mut());
        for &mut [a, b, c, d] in candidates {
            let (x, y) = (2.0 * unit(a, b) - 1.0, 2.0 * unit(c, d) - 1.0);
            let square = x * x + y * y;
            pairs[found] = [y, x];
            found += usize::from((0.0 < square) & (square < 1.0));
        }
    }
    for [y, x] in pairs {
        let square = *x * *x + *y * *y;
        let scale = (-2.0 * square.ln() / square).sqrt();
        (*y, *x) = (scale * *y, scale * *x);
    }
}

/// 53 bits in [0, 1).
fn unit(first: u32, second: u32) -> f64 {
    (i64::from(first >> 5) << 26 | i64::from(second >> 6)) as f64 / (1_u64 << 53) as f64
}

/// Narrows a seed that came from outside, refusing what NumPy refuses.
pub fn numpy_seed(seed: impl Into<i128>) -> Result<u32> {
    let seed = seed.into();
    seed.try_into().map_err(|_| {
        error!(InvalidArgument, "a NumPy seed has 32 bits: it is 0 to {}, not {seed}", u32::MAX)
    })
}
