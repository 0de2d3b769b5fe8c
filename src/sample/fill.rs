//! Arrays from a Philox seed and offset.

use super::array::fill_from_pairs;
use super::{Distribution, Dtype, GpuModel, Part, Sample, Shape, launch};
use crate::base::error::{Result, ensure};
use crate::rng::Philox4x32;

/// Words that are drawn and then converted while they are still in the first-level cache.
const BATCH_WORDS: usize = 4096;
/// The least that is worth a thread.
const PART_WORDS: u64 = 48 * BATCH_WORDS as u64;
const MOST_PARTS: u64 = 256;

/// Says which Philox4x32-10 values go where in an array. [`sample`](Self::sample) computes them
/// on the CPU, and [`Gpu`](crate::gpu::Gpu) on a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fill {
    pub(crate) distribution: Distribution,
    pub(crate) seed: u64,
    pub(crate) offset: u64,
    pub(crate) layout: Layout,
    shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Consecutive values of one subsequence.
    Stream { subsequence: u64 },
    /// Value `i` is number `i / threads` of subsequence `i % threads`.
    Launch { threads: u64 },
}

impl Fill {
    /// What one thread draws after `curand_init(seed, subsequence, offset)`. The offset counts
    /// 32-bit words, and may be any number.
    pub fn stream(
        distribution: Distribution,
        seed: u64,
        subsequence: u64,
        offset: u64,
        shape: Shape,
    ) -> Self {
        Self { distribution, seed, offset, layout: Layout::Stream { subsequence }, shape }
    }

    /// The contiguous tensor that `torch.rand` or `torch.randn` fills on a GPU of this model, from
    /// a generator at `seed` and `offset`. Uniform values are in [0, 1), as in torch.
    pub fn launch(
        distribution: Distribution,
        seed: u64,
        offset: u64,
        model: GpuModel,
        shape: Shape,
    ) -> Result<Self> {
        ensure!(
            offset.is_multiple_of(4),
            InvalidArgument,
            "torch needs an offset that is a multiple of 4, not {offset}; reserve with alignment 4"
        );
        let threads = model.threads(&shape, distribution.dtype())?;
        Ok(Self { distribution, seed, offset, layout: Layout::Launch { threads }, shape })
    }

    /// The dimensions of the array.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of its values.
    pub fn dtype(&self) -> Dtype {
        self.distribution.dtype()
    }

    /// The offsets that the fill uses up: the count to reserve for it.
    pub fn increment(&self) -> u64 {
        match self.layout {
            Layout::Launch { threads } => launch::increment(self.words(), threads),
            Layout::Stream { .. } if self.distribution == Distribution::Normal => {
                self.words().next_multiple_of(2)
            }
            Layout::Stream { .. } => self.words(),
        }
    }

    /// Computes the array on the CPU.
    pub fn sample(&self) -> Sample {
        let parts = match self.layout {
            Layout::Stream { subsequence } => self.stream_parts(subsequence),
            Layout::Launch { threads } => launch::parts(self, threads),
        };
        Sample::new(self.shape.clone(), self.dtype(), parts)
    }

    /// The size of the array in 32-bit words.
    pub(crate) fn words(&self) -> u64 {
        self.shape.count() * self.distribution.words_per_value()
    }

    fn stream_parts(&self, subsequence: u64) -> Vec<Part> {
        let (words, distribution) = (self.words(), self.distribution);
        let part_words = words.div_ceil(MOST_PARTS).max(1).next_multiple_of(PART_WORDS);
        let part = |start: u64| {
            let mut engine = Philox4x32::new(self.seed, subsequence, self.offset);
            engine.skip(start);
            let mut spare = None;
            Part::new(part_words.min(words - start), move |out| {
                fill_from_pairs(out, &mut spare, BATCH_WORDS / 2, |pairs| {
                    engine.fill(pairs.as_flattened_mut());
                    distribution.convert(pairs);
                });
            })
        };
        (0..words).step_by(part_words as usize).map(part).collect()
    }
}
