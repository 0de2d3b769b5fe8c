//! An array that is computed as it is read.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, cast_slice_mut};
use rayon::prelude::*;

use super::{Dtype, Element, Shape};
use crate::base::error::{Result, ensure, error};

/// Below this many bytes, waking other threads costs more than they save.
const PARALLEL_BYTES: usize = 1 << 18;

/// An array of random values that are computed as they are read, in bounded memory.
///
/// Neither the sizes of the reads nor the number of threads has any effect on the values.
#[must_use]
pub struct Sample {
    shape: Shape,
    dtype: Dtype,
    /// What is left to read, in order.
    parts: Vec<Part>,
}

/// A stretch of an array that has to be computed in order, but needs nothing from the others.
pub struct Part {
    bytes_left: u64,
    source: Box<Source>,
}

type Source = dyn FnMut(&mut [u8]) -> Result<()> + Send;

impl Sample {
    pub(crate) fn new(shape: Shape, dtype: Dtype, parts: impl IntoIterator<Item = Part>) -> Self {
        Self { shape, dtype, parts: parts.into_iter().filter(|it| it.bytes_left > 0).collect() }
    }

    /// An array that `source` computes from start to end.
    pub(crate) fn sequential<T: Element>(
        shape: Shape,
        source: impl FnMut(&mut [T]) + Send + 'static,
    ) -> Self {
        let part = Part::new(shape.count(), source);
        Self::new(shape, T::DTYPE, [part])
    }

    /// The dimensions of the whole array.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of its values.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The number of values not yet read.
    pub fn remaining(&self) -> u64 {
        self.parts.iter().map(Part::bytes_left).sum::<u64>() / self.dtype.size() as u64
    }

    /// Computes the next values, on rayon's threads where it can, and says how many. That is
    /// fewer than `out` holds only at the end.
    pub fn read<T: Element>(&mut self, out: &mut [T]) -> Result<usize> {
        self.read_unless(out, &AtomicBool::new(false))
    }

    /// Like [`read`](Self::read), but fails soon after another thread sets `stop`. The sample is
    /// of no use after that.
    pub fn read_unless<T: Element>(&mut self, out: &mut [T], stop: &AtomicBool) -> Result<usize> {
        let (dtype, asked) = (self.dtype, T::DTYPE);
        ensure!(dtype == asked, InvalidArgument, "the values are {dtype}, not {asked}");
        let mut rest: &mut [u8] = cast_slice_mut(out);
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        for part in &mut self.parts {
            let (piece, after) = rest.split_at_mut(part.bytes_left.min(rest.len() as u64) as usize);
            if piece.is_empty() {
                break;
            }
            bytes += piece.len();
            jobs.push((part, piece));
            rest = after;
        }
        let compute = |(part, piece): (&mut Part, &mut [u8])| {
            piece.chunks_mut(PARALLEL_BYTES).try_for_each(|step| {
                ensure!(!stop.load(Relaxed), Io, "the sample was stopped");
                part.read(step).map(drop)
            })
        };
        if jobs.len() > 1 && bytes >= PARALLEL_BYTES {
            jobs.into_par_iter().try_for_each(compute)?;
        } else {
            jobs.into_iter().try_for_each(compute)?;
        }
        self.parts.retain(|part| part.bytes_left > 0);
        Ok(bytes / dtype.size())
    }

    /// Computes all the values not yet read.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        let count = self.remaining();
        let mut values = (count.try_into().ok())
            .and_then(|count| bytemuck::try_zeroed_vec(count).ok())
            .ok_or_else(|| error!(LimitExceeded, "there is no memory for {count} values"))?;
        self.read(&mut values)?;
        Ok(values)
    }

    pub(crate) fn into_parts(self) -> Vec<Part> {
        self.parts
    }
}

impl Part {
    /// `source` is asked for `count` values in all, a slice at a time.
    pub fn new<T: Pod>(count: u64, mut source: impl FnMut(&mut [T]) + Send + 'static) -> Self {
        Self::fallible(count, move |out| {
            source(out);
            Ok(())
        })
    }

    pub fn fallible<T: Pod>(
        count: u64,
        mut source: impl FnMut(&mut [T]) -> Result<()> + Send + 'static,
    ) -> Self {
        let source = Box::new(move |out: &mut [u8]| source(cast_slice_mut(out)));
        Self { bytes_left: count * size_of::<T>() as u64, source }
    }

    pub fn bytes_left(&self) -> u64 {
        self.bytes_left
    }

    /// Computes as much as fits. `buffer` must be aligned for the values, and hold whole ones.
    pub fn read<'b>(&mut self, buffer: &'b mut [u8]) -> Result<&'b [u8]> {
        let length = self.bytes_left.min(buffer.len() as u64);
        let piece = &mut buffer[..length as usize];
        (self.source)(piece)?;
        self.bytes_left -= length;
        if self.bytes_left == 0 {
            // Frees the source's buffers while other parts are still at work.
            self.source = Box::new(|_| Ok(()));
        }
        Ok(piece)
    }
}

/// Fills `out` from a source that makes its values in pairs, up to `batch` pairs at a time. `spare`
/// holds the second of a pair that a read stopped within.
pub(super) fn fill_from_pairs<T: Copy + Default>(
    mut out: &mut [T],
    spare: &mut Option<T>,
    batch: usize,
    mut source: impl FnMut(&mut [[T; 2]]),
) {
    if let Some(value) = spare.take_if(|_| !out.is_empty()) {
        out[0] = value;
        out = &mut out[1..];
    }
    let (pairs, odd) = out.as_chunks_mut();
    pairs.chunks_mut(batch).for_each(&mut source);
    if let [last] = odd {
        let mut pair = [[T::default(); 2]];
        source(&mut pair);
        (*last, *spare) = (pair[0][0], Some(pair[0][1]));
    }
}

impl fmt::Debug for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sample")
            .field("shape", &self.shape)
            .field("dtype", &self.dtype)
            .field("remaining", &self.remaining())
            .finish()
    }
}
