//! The sums of `torch/_records/words.py`, which torch would compute ten times slower.

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use seedbank::Device;
use seedbank::gpu::Stretch;
use seedbank::internal::SimdLevel;

use crate::error::Result;
use crate::gpu::on_gpu;

/// The sum of each word times the keys of its column and its row, modulo 2^64.
#[pyfunction]
pub fn weighted_sum(
    words: PyReadonlyArray1<'_, i32>,
    column_keys: PyReadonlyArray1<'_, u32>,
    row_keys: PyReadonlyArray1<'_, i64>,
) -> PyResult<i64> {
    let (words, column_keys) = (words.as_slice()?, column_keys.as_slice()?);
    let (level, mut sum) = (SimdLevel::for_words(words.len()), 0_i64);
    for (row, &key) in words.chunks(column_keys.len()).zip(row_keys.as_slice()?) {
        let of_row = level.run(
            #[inline(always)]
            || row_sum(row, column_keys),
        );
        sum = sum.wrapping_add(of_row.wrapping_mul(key));
    }
    Ok(sum)
}

/// Queues the same sums on a GPU. `memory` has the addresses of the sums and of both kinds of key.
#[pyfunction]
#[allow(unsafe_code)]
pub fn add_block_sums(
    py: Python<'_>,
    stretches: Vec<(u64, u64, u64, u32)>,
    memory: [u64; 3],
    queue: (i64, usize),
) -> Result<()> {
    let stretches: Vec<_> = (stretches.into_iter())
        .map(|(address, length, offset, first_sum)| Stretch { address, length, offset, first_sum })
        .collect();
    let (index, stream) = queue;
    on_gpu(py, Device::new("cuda", index)?, |gpu, _| {
        // SAFETY: the one caller gives the memory of contiguous tensors on this device, with a sum
        // for each block, and torch's current stream, on which torch also frees them.
        Ok(unsafe { gpu.add_block_sums(&stretches, memory, stream) }?)
    })
}

/// No CPU multiplies a signed word by an unsigned one in one step. So the words go in unsigned, and
/// what that adds for the negative ones is taken off at the end.
#[inline(always)]
fn row_sum(words: &[i32], keys: &[u32]) -> i64 {
    let (mut sum, mut excess) = (0_u64, 0_u32);
    for (&word, &key) in words.iter().zip(keys) {
        sum = sum.wrapping_add(u64::from(word as u32) * u64::from(key));
        excess = excess.wrapping_add((word >> 31) as u32 & key);
    }
    sum.wrapping_sub(u64::from(excess) << 32) as i64
}
