//! Values that follow from their index in a whole array. `docs/formats.md` is the specification,
//! and `gpu/portable.cu` mirrors this; a change that alters any output needs a new version.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

use super::{Distribution, Window};
use crate::base::error::{Result, ensure};
use crate::rng::simd::Level;
use crate::rng::{Derivation, PathElement, Philox4x32};

/// Words that are drawn and then converted while they are still in the first-level cache.
const BATCH: usize = 2048;
/// The least that is worth a thread.
const PART: usize = 64 * BATCH;

/// What a [`PortableFill`] draws.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields' names say it all")]
pub enum PortableDistribution {
    /// From `low` up to but not including `high`, also after rounding to a narrow type.
    Uniform { low: f32, high: f32 },
    /// Within 6.77 standard deviations of the mean.
    Normal { mean: f32, std: f32 },
    /// 1 with this probability, and otherwise 0.
    Bernoulli { probability: f32 },
}

/// A random array whose every element follows from a root seed, a path and its own index. Any part
/// of it can be computed alone, with the same bits on every CPU and [GPU](crate::gpu::Gpu).
///
/// ```
/// use seedbank::sample::{PortableDistribution, PortableFill, Window};
///
/// let normal = PortableDistribution::Normal { mean: 0.0, std: 0.02 };
/// let weight = PortableFill::v1(1234, &["init".into()], 0, normal)?;
/// let (mut whole, mut column) = ([0_f32; 6], [0_f32; 2]);
/// weight.fill(&Window::whole(&[2, 3])?, &mut whole)?;
/// weight.fill(&Window::new(&[2, 3], &[0, 1], &[2, 1])?, &mut column)?;
/// assert_eq!(column, [whole[1], whole[4]]);
/// # Ok::<(), seedbank::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct PortableFill {
    pub(crate) words: Philox4x32,
    distribution: PortableDistribution,
}

/// How a word becomes a value, with the fields that `gpu/portable.cu` declares.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Recipe {
    kind: Kind,
    scale: f32,
    shift: f32,
    least: f32,
    greatest: f32,
}

#[derive(Clone, Copy, Debug)]
#[repr(u32)]
enum Kind {
    Uniform,
    Normal,
    Bernoulli,
}

impl PortableFill {
    /// Draws with version 1. `place` counts the random operations under this path, from 0.
    pub fn v1(
        root_seed: u64,
        path: &[PathElement<'_>],
        place: u64,
        distribution: PortableDistribution,
    ) -> Result<Self> {
        use PortableDistribution::*;
        match distribution {
            Uniform { low, high } => ensure!(
                low <= high && (high - low).is_finite(),
                InvalidArgument,
                "uniform values need a finite range from low to high, not {low} to {high}"
            ),
            Normal { mean, std } => ensure!(
                mean.is_finite() && std.is_finite() && std >= 0.0,
                InvalidArgument,
                "normal values need a finite mean and a std of 0 or more, not {mean} and {std}"
            ),
            Bernoulli { probability } => ensure!(
                (0.0..=1.0).contains(&probability),
                InvalidArgument,
                "a probability is from 0 to 1, not {probability}"
            ),
        }
        let path = [&[place.into()], path].concat();
        Ok(Self { words: Derivation::v1(root_seed, "portable", &path).words(), distribution })
    }

    /// Computes the elements of `window` in row-major order, on rayon's threads if they are many.
    pub fn fill<T: PortableElement>(&self, window: &Window, out: &mut [T]) -> Result<()> {
        let (count, room) = (window.count(), out.len() as u64);
        ensure!(count == room, InvalidArgument, "the window has {count} values, not {room}");
        let recipe = self.recipe::<T>()?;
        let part = |(number, out)| self.fill_from((number * PART) as u64, window, recipe, out);
        match out.len() {
            ..=PART => part((0, out)),
            _ => out.par_chunks_mut(PART).enumerate().for_each(part),
        }
        Ok(())
    }

    fn fill_from<T: PortableElement>(
        &self,
        mut number: u64,
        window: &Window,
        recipe: Recipe,
        mut out: &mut [T],
    ) {
        let mut batch = Aligned([0; BATCH]);
        while !out.is_empty() {
            // Drawing starts and ends with a whole block, which has both words of a normal pair.
            let (index, left_in_row) = window.locate(number);
            let skew = (index % 4) as usize;
            let (now, later) =
                out.split_at_mut(left_in_row.min(out.len().min(BATCH - skew) as u64) as usize);
            let words = &mut batch.0[..(skew + now.len()).next_multiple_of(4)];
            let mut engine = self.words.clone();
            engine.skip(index - skew as u64);
            engine.fill(words);
            number += now.len() as u64;
            Level::for_words(words.len()).run(
                #[inline(always)]
                || {
                    recipe.convert(words);
                    T::round(&cast_slice(words)[skew..][..now.len()], now);
                },
            );
            out = later;
        }
    }

    pub(crate) fn recipe<T: PortableElement>(&self) -> Result<Recipe> {
        let recipe = |kind, scale, shift| Recipe { kind, scale, shift, least: 0.0, greatest: 0.0 };
        Ok(match self.distribution {
            PortableDistribution::Normal { mean, std } => recipe(Kind::Normal, std, mean),
            PortableDistribution::Bernoulli { probability } => {
                recipe(Kind::Bernoulli, probability, 0.0)
            }
            PortableDistribution::Uniform { low, high } => {
                let fits = low.abs().max(high.abs()) <= T::LARGEST;
                ensure!(
                    fits,
                    InvalidArgument,
                    "the range from {low} to {high} does not fit in {}",
                    T::NAME
                );
                let (least, greatest) = (at_least::<T>(low), -at_least::<T>(-high.next_down()));
                let (least, greatest) =
                    if least <= greatest { (least, greatest) } else { (low, low) };
                Recipe { least, greatest, ..recipe(Kind::Uniform, high - low, low) }
            }
        })
    }
}

#[repr(align(64))]
struct Aligned([u32; BATCH]);

impl Recipe {
    /// Replaces an even number of words with the bits of their float32 values.
    #[inline(always)]
    fn convert(self, words: &mut [u32]) {
        let unit = |word: u32| (word >> 8) as i32 as f32 / (1 << 24) as f32;
        match self.kind {
            Kind::Uniform => {
                for word in words {
                    let value = unit(*word) * self.scale + self.shift;
                    let value = if value < self.least { self.least } else { value };
                    *word = if value > self.greatest { self.greatest } else { value }.to_bits();
                }
            }
            Kind::Normal => {
                Distribution::Normal.convert_portably(cast_slice_mut(words));
                for value in cast_slice_mut::<_, f32>(words) {
                    *value = *value * self.scale + self.shift;
                }
            }
            Kind::Bernoulli => {
                for word in words {
                    *word = if unit(*word) < self.scale { 1_f32 } else { 0.0 }.to_bits();
                }
            }
        }
    }
}

/// The least value of `T` that is not below `bound`.
fn at_least<T: PortableElement>(bound: f32) -> f32 {
    let mut nearest = [T::zeroed()];
    T::round(&[bound], &mut nearest);
    let [nearest] = nearest;
    match nearest.into() {
        value if value >= bound => value,
        value => nearest.step(value.is_sign_positive()).into(),
    }
}

/// `f32`, or `half`'s `bf16` or `f16`. This trait is sealed.
pub trait PortableElement: sealed::Float {}

pub(crate) mod sealed {
    pub trait Float: super::Pod + Send + Into<f32> {
        const NAME: &str;
        /// In `gpu/portable.cu`.
        const NUMBER: u32;
        const LARGEST: f32;
        /// To the nearest, and from a tie to the even one.
        fn round(values: &[f32], out: &mut [Self]);
        /// The neighbour that is further from zero, or else the one that is nearer.
        fn step(self, is_outward: bool) -> Self;
    }
}

macro_rules! elements {
    ($($element:ident: $name:literal, $number:literal, $largest:expr, |$values:ident, $out:ident| $round:expr;)+) => {$(
        impl PortableElement for $element {}
        impl sealed::Float for $element {
            const NAME: &str = $name;
            const NUMBER: u32 = $number;
            const LARGEST: f32 = $largest;

            #[inline(always)]
            fn round($values: &[f32], $out: &mut [Self]) {
                $round
            }

            fn step(self, is_outward: bool) -> Self {
                Self::from_bits(self.to_bits().wrapping_add_signed(if is_outward { 1 } else { -1 }))
            }
        }
    )+};
}
elements! {
    f32: "float32", 0, f32::MAX, |values, out| out.copy_from_slice(values);
    f16: "float16", 2, f16::MAX.to_f32_const(), |values, out| out.convert_from_f32_slice(values);
    // half's own conversion branches on NaN, which never comes up here, and does not vectorize.
    bf16: "bfloat16", 1, bf16::MAX.to_f32_const(), |values, out| {
        for (out, bits) in out.iter_mut().zip(cast_slice::<_, u32>(values)) {
            *out = bf16::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16);
        }
    };
}
