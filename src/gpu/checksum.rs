//! The sums behind tensors' checksums, from memory and on a stream that another library owns.

use cudarc::driver::{DeviceRepr, PushKernelArg};

use super::{Gpu, failed_to};
use crate::base::error::Result;

/// What one warp reads at a time.
const TILE_BYTES: u64 = 4 * 4 * 2048;
const LANES: u64 = 32;
/// The table goes as an argument, so that no copy is waited for, and arguments are limited to 4 KiB.
const MOST_STRETCHES: usize = 120;

/// Consecutive bytes of a tensor, which may be all of them.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// The `CUdeviceptr` of the first byte.
    pub address: u64,
    /// How many bytes there are.
    pub length: u64,
    /// How many bytes of the tensor come before them.
    pub offset: u64,
    /// The place, among the sums, of that of the tensor's first block.
    pub first_sum: u32,
}

/// The fields that `checksum.cu` declares.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Entry {
    address: u64,
    begin: u64,
    end: u64,
    first_tile: u32,
    first_sum: u32,
}

#[repr(C)]
struct Table {
    count: u32,
    tiles: u32,
    stretches: [Entry; MOST_STRETCHES],
}

// SAFETY: it is plain numbers in C's layout.
unsafe impl DeviceRepr for Table {}

impl Table {
    fn of(stretches: &[Stretch]) -> Self {
        let mut table = Self { count: 0, tiles: 0, stretches: [Entry::default(); MOST_STRETCHES] };
        for &Stretch { address, length, offset: begin, first_sum } in stretches {
            if length > 0 {
                let (end, first_tile) = (begin + length, table.tiles);
                table.stretches[table.count as usize] =
                    Entry { address, begin, end, first_tile, first_sum };
                table.count += 1;
                table.tiles += (end.div_ceil(TILE_BYTES) - begin / TILE_BYTES) as u32;
            }
        }
        table
    }
}

impl Gpu {
    /// Queues the adding of each stretch's terms to its blocks' sums, and does not wait for it.
    ///
    /// # Safety
    ///
    /// The three pointers are `CUdeviceptr`s: to a 64-bit sum for every block that a stretch reaches,
    /// to 2048 keys of 32 bits for the columns, and to 2048 of 64 bits for the rows. They, the
    /// stretches and the `CUstream` belong to this GPU's primary context, and the memory stays
    /// allocated until the stream has done the work.
    #[doc(hidden)]
    pub unsafe fn add_block_sums(
        &self,
        stretches: &[Stretch],
        [sums, column_keys, row_keys]: [u64; 3],
        stream: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the stream, and the wrapper does not outlive this call.
        let stream = unsafe { self.stream.context().wrap_borrowed_stream(stream as _) };
        for table in stretches.chunks(MOST_STRETCHES).map(Table::of).filter(|it| it.count > 0) {
            let mut launch = stream.launch_builder(&self.add_block_sums);
            launch.arg(&sums).arg(&column_keys).arg(&row_keys).arg(&table);
            // SAFETY: the arguments have the types that the kernel declares. It reads only the
            // stretches and the keys, and writes only the sums, for which the caller vouches.
            unsafe { launch.launch(self.grid(LANES * u64::from(table.tiles))) }
                .map_err(failed_to("run the checksum kernel"))?;
        }
        Ok(())
    }
}
