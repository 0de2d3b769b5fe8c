//! The commits since the last flush, each made durable by one write and one sync.
//!
//! The file has a fixed size, and every 512-byte sector of it carries a checksum at all times,
//! whether it is blank, current or left from an earlier lap. A disk writes a sector whole or not
//! at all, so a power failure leaves only valid sectors, some of them old. That keeps the two
//! cases apart: a commit with sectors missing was torn and never acknowledged, and a sector that
//! fails its checksum is damage, even in the last commit.
//!
//! `docs/formats.md` gives the layout.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use bytes::{Buf, BufMut};
use prost::Message;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::medium::StoreFile;
use super::meta::Meta;
use super::payload::Payload;
use super::{damaged, failed};
use crate::bank::machine::Changes;
use crate::base::error::Result;
use crate::files::parent_directory;

pub const SECTOR_BYTES: usize = 512;
const CHECKSUM_BYTES: usize = 8;
const PIECE_BYTES: usize = SECTOR_BYTES - CHECKSUM_BYTES - 8 - 4;

pub struct Journal {
    file: StoreFile,
    store_id: u64,
    sector_count: u64,
    next_sector: u64,
}

struct Sector<'a> {
    /// The commit that it belongs to, or 0 if it is blank.
    sequence: u64,
    /// The length of that commit's whole payload.
    payload_bytes: usize,
    piece: &'a [u8],
}

impl Journal {
    pub fn create(path: &Path, meta: Meta) -> Result<()> {
        let mut blank = Vec::new();
        for index in 0..meta.journal_sectors {
            Sector { sequence: 0, payload_bytes: 0, piece: &[] }.encode(
                meta.store_id,
                index,
                &mut blank,
            );
        }
        File::create(path)
            .and_then(|mut file| file.write_all(&blank).and_then(|()| file.sync_all()))
            .map_err(|cause| failed("create", path, cause))
    }

    /// Verifies the file, and returns the whole commits that follow the last flush, in order.
    /// The caller must flush them into the database before it appends.
    pub fn open(file: StoreFile, meta: Meta) -> Result<(Self, Vec<Changes>)> {
        let (path, expected_bytes) = (&file.path, meta.journal_sectors * SECTOR_BYTES as u64);
        let length = file.medium.len().map_err(|cause| failed("read", path, cause))?;
        if length != expected_bytes {
            return Err(damaged(
                path,
                format!("it has {length} bytes instead of {expected_bytes}"),
            ));
        }
        let mut contents = vec![0; length as usize];
        file.medium.read(0, &mut contents).map_err(|cause| failed("read", path, cause))?;
        let sectors = verify(&contents, meta).map_err(|how| damaged(path, how))?;
        let commits = replay(&sectors, meta).map_err(|how| {
            damaged(
                parent_directory(path),
                format!("journal and state.redb do not belong together: {how}"),
            )
        })?;
        let Meta { store_id, journal_sectors: sector_count, .. } = meta;
        Ok((Self { file, store_id, sector_count, next_sector: 0 }, commits))
    }

    /// Makes a commit durable, unless there is no room for it.
    pub fn append(&mut self, sequence: u64, changes: &Changes) -> Result<bool> {
        let payload_bytes = Payload::length(changes);
        let end = self.next_sector + sectors_for(payload_bytes) as u64;
        if end > self.sector_count {
            return Ok(false);
        }

        let payload = Payload::encoded(changes, payload_bytes);
        let mut pieces = payload.chunks(PIECE_BYTES);
        let mut encoded = Vec::with_capacity(sectors_for(payload_bytes) * SECTOR_BYTES);
        for index in self.next_sector..end {
            let piece = pieces.next().unwrap_or_default();
            Sector { sequence, payload_bytes, piece }.encode(self.store_id, index, &mut encoded);
        }
        let StoreFile { path, medium } = &self.file;
        (medium.write(self.next_sector * SECTOR_BYTES as u64, &encoded))
            .and_then(|()| medium.sync())
            .map_err(|cause| failed("write", path, cause))?;
        self.next_sector = end;
        Ok(true)
    }

    /// Starts a lap with an empty commit, which is the evidence that flush `sequence - 1`
    /// was reached, should the database ever turn up without it.
    pub fn start_lap(&mut self, sequence: u64) -> Result<()> {
        self.next_sector = 0;
        self.append(sequence, &Changes::new()).map(drop)
    }
}

impl<'a> Sector<'a> {
    fn encode(&self, store_id: u64, index: u64, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u64_le(self.sequence);
        out.put_u32_le(self.payload_bytes as u32);
        out.put_slice(self.piece);
        out.put_bytes(0, PIECE_BYTES - self.piece.len());
        out.put_u64_le(checksum(&out[start..], store_id, index));
    }

    fn decode(bytes: &'a [u8], store_id: u64, index: u64) -> Option<Self> {
        let (mut body, mut stated) = bytes.split_at(SECTOR_BYTES - CHECKSUM_BYTES);
        (stated.get_u64_le() == checksum(body, store_id, index)).then(|| Self {
            sequence: body.get_u64_le(),
            payload_bytes: body.get_u32_le() as usize,
            piece: body,
        })
    }
}

/// The seed exposes a sector that is sound but in the wrong place or from another store.
fn checksum(body: &[u8], store_id: u64, index: u64) -> u64 {
    xxh3_64_with_seed(body, store_id.wrapping_add(index))
}

fn sectors_for(payload_bytes: usize) -> usize {
    payload_bytes.div_ceil(PIECE_BYTES).max(1)
}

fn verify(contents: &[u8], meta: Meta) -> Result<Vec<Sector<'_>>, String> {
    let decode = |(index, bytes)| {
        Sector::decode(bytes, meta.store_id, index)
            .ok_or_else(|| format!("sector {index} fails its checksum"))
    };
    (0..).zip(contents.chunks(SECTOR_BYTES)).map(decode).collect()
}

fn replay(sectors: &[Sector<'_>], meta: Meta) -> Result<Vec<Changes>, String> {
    let Meta { sequence: flushed, written_through, .. } = meta;
    let (mut commits, mut rest, mut next) = (Vec::new(), sectors, flushed + 1);
    while let Some(first) = rest.first()
        && let Some((own, later)) = rest.split_at_checked(sectors_for(first.payload_bytes))
        && own.iter().all(|sector| sector.sequence == next)
    {
        let joined: Vec<u8> = own.iter().flat_map(|sector| sector.piece).copied().collect();
        let payload = Payload::decode(&joined[..first.payload_bytes])
            .map_err(|cause| format!("commit {next} is unreadable: {cause}"))?;
        commits.push(payload.into_changes().collect());
        (rest, next) = (later, next + 1);
    }

    // Commit `next` may have been torn, but nothing later can have been started. And a lap's
    // first commit is a single sector, which cannot tear.
    let newest = sectors.iter().map(|sector| sector.sequence).max().unwrap_or_default();
    let last_started = if commits.is_empty() { flushed } else { next };
    if newest > last_started {
        return Err(format!("the journal has commit {newest}, but commit {next} is missing"));
    }
    // A flush takes the number after the journal's last commit.
    if newest + 1 < flushed {
        return Err(format!("the journal ends at commit {newest}, before flush {flushed}"));
    }
    if next <= written_through {
        return Err(format!("the database has commit {written_through}, and the journal does not"));
    }
    Ok(commits)
}
