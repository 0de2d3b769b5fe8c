//! Backup files, which are written in one pass so that they can go into a pipe.
//! `docs/formats.md` specifies them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use super::Output;
use crate::base::error::{Error, Result, bail, ensure, error};
use crate::model::names::check_name;

const MAGIC: &[u8; 16] = b"seedbank-backup\n";
const FORMAT_VERSION: u32 = 1;
/// More than a piece with the largest record.
const FRAME_BYTES: u32 = 32 << 20;

// What a frame holds.
const TIME: u8 = b'T';
const RUN: u8 = b'R';
const PIECE: u8 = b'P';
const END_OF_RUN: u8 = b'E';
const CHECKSUM: u8 = b'S';

pub struct BackupWriter {
    output: Output,
    buffer: BufWriter<File>,
    sha256: Sha256,
    runs: usize,
    bytes: u64,
}

/// A file that has been checked from end to end.
pub struct Backup {
    path: PathBuf,
    file: File,
    /// The start of its checksum, and never 0.
    pub id: u64,
    pub created_at: SystemTime,
    pub runs: BTreeMap<String, Vec<Piece>>,
}

/// Where a piece lies in the file.
#[derive(Clone, Copy)]
pub struct Piece {
    offset: u64,
    pub length: usize,
}

struct Frames<'a> {
    reader: BufReader<&'a File>,
    sha256: Sha256,
    offset: u64,
}

impl BackupWriter {
    pub fn new(output: Output, now: SystemTime) -> Result<Self> {
        let buffer = BufWriter::new(output.file().try_clone().map_err(output.failed())?);
        let mut writer = Self { output, buffer, sha256: Sha256::new(), runs: 0, bytes: 0 };
        writer.write(&[&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat())?;
        writer.frame(TIME, Timestamp::try_from(now).unwrap_or_default().to_string().as_bytes())?;
        Ok(writer)
    }

    /// A run that was begun and not ended counts for nothing, so a broken download can start over.
    pub fn begin_run(&mut self, name: &str) -> Result<()> {
        self.frame(RUN, name.as_bytes())
    }

    pub fn add_piece(&mut self, piece: &[u8]) -> Result<()> {
        self.frame(PIECE, piece)
    }

    pub fn end_run(&mut self) -> Result<()> {
        self.runs += 1;
        self.frame(END_OF_RUN, &[])
    }

    /// Returns the number of runs, and of bytes.
    pub fn finish(mut self) -> Result<(usize, u64)> {
        self.frame(CHECKSUM, &self.sha256.clone().finalize())?;
        self.buffer.flush().map_err(self.output.failed())?;
        self.output.commit().map(|()| (self.runs, self.bytes))
    }

    fn frame(&mut self, kind: u8, contents: &[u8]) -> Result<()> {
        self.write(&[kind])?;
        self.write(&(contents.len() as u32).to_le_bytes())?;
        self.write(contents)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.sha256.update(bytes);
        self.bytes += bytes.len() as u64;
        self.buffer.write_all(bytes).map_err(self.output.failed())
    }
}

impl Backup {
    /// A pipe is first copied to a temporary file, since nothing is used before all is checked.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| Error::io("read", path, &cause);
        let mut file = File::open(path).map_err(failed)?;
        if !file.metadata().map_err(failed)?.is_file() {
            file = spooled(file)
                .map_err(|cause| Error::io("make a temporary copy of", path, &cause))?;
        }
        Self::check(path.to_owned(), file).map_err(|cause| cause.within(path.display()))
    }

    pub fn read(&self, piece: Piece) -> Result<Bytes> {
        let mut bytes = vec![0; piece.length];
        let outcome = self.file.read_exact_at(&mut bytes, piece.offset);
        outcome.map(|()| bytes.into()).map_err(|cause| Error::io("read", &self.path, &cause))
    }

    fn check(path: PathBuf, file: File) -> Result<Self> {
        let mut frames = Frames::new(&file)?;
        let (mut created_at, mut runs, mut open) = (None, BTreeMap::new(), None);
        let sha256 = loop {
            let so_far = frames.sha256.clone();
            let (kind, contents) = frames.next()?;
            let (length, text) = (contents.len(), || String::from_utf8_lossy(&contents));
            match (kind, &mut open) {
                (TIME, _) => {
                    created_at = text().parse::<Timestamp>().and_then(SystemTime::try_from).ok()
                }
                (RUN, _) => open = Some((text().into_owned(), Vec::new())),
                (PIECE, Some((_, pieces))) => {
                    pieces.push(Piece { offset: frames.offset - length as u64, length });
                }
                (END_OF_RUN, Some((_, pieces))) if !pieces.is_empty() => runs.extend(open.take()),
                (CHECKSUM, _) if contents == so_far.finalize()[..] => break contents,
                (CHECKSUM, _) => return Err(damaged("it fails its checksum")),
                _ => return Err(damaged("a frame is out of place")),
            }
        };
        ensure!(frames.is_at_end()?, InvalidSnapshot, "there is more after the end of the backup");
        runs.keys().try_for_each(|name| check_name("run name", name))?;
        let created_at = created_at.ok_or_else(|| damaged("it has no time"))?;
        let id = sha256.first_chunk().map_or(0, |start| u64::from_be_bytes(*start)).max(1);
        Ok(Self { path, file, id, created_at, runs })
    }
}

impl<'a> Frames<'a> {
    fn new(file: &'a File) -> Result<Self> {
        let mut frames = Self { reader: BufReader::new(file), sha256: Sha256::new(), offset: 0 };
        match frames.take(MAGIC.len() as u32) {
            Ok(start) if start == MAGIC => {}
            Err(cause) if cause.kind() == crate::ErrorKind::Io => return Err(cause),
            _ => bail!(
                InvalidSnapshot,
                "this is not a file from `seedbank backup save`; unpack one that is compressed, \
                 and give a snapshot file to `seedbank snapshot restore`"
            ),
        }
        let version = frames.number()?;
        ensure!(
            version <= FORMAT_VERSION,
            InvalidSnapshot,
            "the backup has format version {version}, newer than the {FORMAT_VERSION} that this \
             seedbank reads; upgrade seedbank"
        );
        Ok(frames)
    }

    fn next(&mut self) -> Result<(u8, Vec<u8>)> {
        let (kind, length) = (self.take(1)?[0], self.number()?);
        if length > FRAME_BYTES {
            return Err(damaged("a frame is too long"));
        }
        Ok((kind, self.take(length)?))
    }

    fn number(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into().expect("four bytes were taken")))
    }

    fn take(&mut self, length: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.reader.read_exact(&mut bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it ends too soon"),
            _ => error!(Io, "{cause}"),
        })?;
        self.sha256.update(&bytes);
        self.offset += u64::from(length);
        Ok(bytes)
    }

    fn is_at_end(&mut self) -> Result<bool> {
        self.reader.read(&mut [0]).map(|count| count == 0).map_err(|cause| error!(Io, "{cause}"))
    }
}

fn spooled(mut pipe: File) -> io::Result<File> {
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut pipe, &mut copy)?;
    copy.rewind().map(|()| copy)
}

fn damaged(how: &str) -> Error {
    error!(InvalidSnapshot, "the backup is damaged: {how}")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn written(path: &Path) -> Vec<u8> {
        let output = Output::create_private(path).unwrap();
        let mut writer = BackupWriter::new(output, SystemTime::UNIX_EPOCH).unwrap();
        for (run, piece, is_whole) in
            [("a", "lost", false), ("a", "one", true), ("b", "cut", false)]
        {
            writer.begin_run(run).and_then(|()| writer.add_piece(piece.as_bytes())).unwrap();
            if is_whole {
                writer.end_run().unwrap();
            }
        }
        writer.finish().unwrap();
        fs::read(path).unwrap()
    }

    #[test]
    fn only_a_run_that_was_ended_counts() {
        let file = tempfile::NamedTempFile::new().unwrap();
        written(file.path());
        let backup = Backup::open(file.path()).unwrap();
        assert!(backup.runs.keys().eq(["a"]));
        assert!(backup.runs["a"].iter().map(|&it| backup.read(it).unwrap()).eq(["one"]));
    }

    #[test]
    fn any_flipped_bit_and_any_other_length_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let whole = written(file.path());
        let flipped = (0..8 * whole.len()).map(|bit| {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            bytes
        });
        let cut = (0..whole.len()).map(|length| whole[..length].to_vec());
        for bytes in flipped.chain(cut).chain([whole.repeat(2)]) {
            fs::write(file.path(), bytes).unwrap();
            let refusal = Backup::open(file.path()).err().unwrap();
            assert_eq!(refusal.kind(), crate::ErrorKind::InvalidSnapshot, "{refusal}");
        }
    }
}
