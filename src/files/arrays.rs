//! Arrays on disk: saving a sample in bounded memory, and loading a pool.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::cast_slice_mut;
use rayon::prelude::*;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::Output;
use crate::base::error::{Error, Result, ensure};
use crate::base::limits::POOL_FILE_BYTES;
use crate::formats::npy;
use crate::sample::{Dtype, Part, Pool, Sample, Shape};

/// What each thread holds at a time.
const BUFFER_BYTES: usize = 192 << 10;

/// Hears the number of bytes of each write, from any thread. An error stops the work.
pub type Progress<'a> = dyn Fn(u64) -> Result<()> + Sync + 'a;

impl Sample {
    /// Writes a `.npy` file. If that fails, `path` holds what it held before.
    pub fn save_npy(self, path: impl AsRef<Path>) -> Result<()> {
        let file = ArrayFile::npy(Output::create(path.as_ref())?, self.shape(), self.dtype())?;
        file.write(self, &|_| Ok(()))
    }

    /// Writes the bare values, little-endian. If that fails, `path` holds what it held before.
    pub fn save_raw(self, path: impl AsRef<Path>) -> Result<()> {
        let file = ArrayFile::raw(Output::create(path.as_ref())?, self.shape(), self.dtype())?;
        file.write(self, &|_| Ok(()))
    }
}

impl Pool {
    /// Reads a file of raw little-endian float64, of up to 1 GiB.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |cause| Error::io("read", path, &cause);
        let mut file = File::open(path).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        let (name, length) = (path.display(), metadata.len());
        ensure!(metadata.is_file(), InvalidArgument, "{name}: the pool is not a regular file");
        ensure!(
            length.is_multiple_of(8),
            InvalidArgument,
            "{name}: the pool is ragged: {length} bytes are not a whole number of float64 values"
        );
        ensure!(
            length <= POOL_FILE_BYTES,
            LimitExceeded,
            "{name}: the pool is over the limit of {POOL_FILE_BYTES} bytes"
        );
        let mut values = vec![0.0; length as usize / 8];
        file.read_exact(cast_slice_mut(&mut values)).map_err(failed)?;
        Self::new(values).map_err(|cause| cause.within(name))
    }
}

/// A file with room for an array. It is made first, so that a bad path or a full disk is found
/// before a generator moves.
pub struct ArrayFile {
    output: Output,
    header: Vec<u8>,
}

impl ArrayFile {
    pub fn npy(output: Output, shape: &Shape, dtype: Dtype) -> Result<Self> {
        Self { output, header: npy::header(shape, dtype) }.with_room(shape, dtype)
    }

    pub fn raw(output: Output, shape: &Shape, dtype: Dtype) -> Result<Self> {
        Self { output, header: Vec::new() }.with_room(shape, dtype)
    }

    /// Writes a sample of the shape and dtype that the file was made for.
    pub fn write(self, sample: Sample, progress: &Progress) -> Result<()> {
        ensure!(
            sample.remaining() == sample.shape().count(),
            InvalidArgument,
            "the sample cannot be saved, since some of it has been read"
        );
        let mut file = self.output.file();
        file.write_all(&self.header).map_err(self.output.failed())?;
        let mut next_start = self.header.len() as u64;
        let mut placed = sample.into_parts().into_iter().map(|part| {
            let start = next_start;
            next_start += part.bytes_left();
            (start, part)
        });
        if self.output.is_seekable() {
            placed.collect::<Vec<_>>().into_par_iter().try_for_each(|(start, part)| {
                self.drain(part, progress, |done, piece| file.write_all_at(piece, start + done))
            })?;
        } else {
            placed
                .try_for_each(|(_, part)| self.drain(part, progress, |_, it| file.write_all(it)))?;
        }
        self.output.commit()
    }

    fn with_room(self, shape: &Shape, dtype: Dtype) -> Result<Self> {
        let length = self.header.len() as u64 + shape.count() * dtype.size() as u64;
        // Any other failure means only that this file system cannot set room aside.
        if self.output.is_seekable()
            && let Err(full @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) =
                fallocate(self.output.file(), FallocateFlags::empty(), 0, length)
        {
            return Err(self.output.failed()(full.into()));
        }
        Ok(self)
    }

    /// `write` is given the bytes of the part that are done, and the piece that follows them.
    fn drain(
        &self,
        mut part: Part,
        progress: &Progress,
        mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let (mut aligned_buffer, mut done) = (vec![0_u64; BUFFER_BYTES / 8], 0);
        while part.bytes_left() > 0 {
            let piece = part.read(cast_slice_mut(&mut aligned_buffer))?;
            write(done, piece).map_err(self.output.failed())?;
            done += piece.len() as u64;
            progress(piece.len() as u64)?;
        }
        Ok(())
    }
}
