//! A run that comes from a backup is older than the last offset that was handed out. So it is
//! fenced: it hands out nothing until a restore rewinds it on purpose, or it is skipped ahead.

use bytes::Bytes;
use prost::Message;

use super::RunTransaction;
use super::events::Action;
use super::records::{Archive, ArchivePiece, Counter, Header};
use crate::base::error::{Result, ensure, error};

impl RunTransaction<'_, '_> {
    /// Stores a piece of a backup's run, and brings the run into being with the last.
    pub fn import_piece(
        &mut self,
        backup: u64,
        number: u32,
        piece: Bytes,
        is_last: bool,
    ) -> Result<()> {
        ensure!(backup != 0, InvalidArgument, "the backup's id is missing");
        self.check_absent("delete it first")?;
        let piece = ArchivePiece::decode(piece).map_err(|cause| self.invalid(cause))?;
        let mut upload = self.txn.get::<Archive>(&self.row.number(backup))?.unwrap_or_default();
        ensure!(upload.deleted.is_none(), InvalidArgument, "a deleted run has the id {backup}");
        if number == 0 {
            self.discard_archive(backup)?;
            upload = Archive::default();
        }
        ensure!(
            number == upload.piece_count,
            InvalidArgument,
            "got piece {number} of run {:?}, and the next is {}",
            self.name,
            upload.piece_count
        );
        self.append_piece(backup, &mut upload, &piece);
        if !is_last {
            return Ok(());
        }
        self.noting(Action::RestoreBackup, format!("backup {backup:016x}"), |run| {
            run.unpack(backup)?;
            run.update_header(|header| (header.is_fenced, header.backup) = (true, backup))
        })
    }

    /// Generators that came into being after the backup are not in it, so new ones skip too.
    pub fn skip_ahead(&mut self, count: u64) -> Result<()> {
        let name = self.name.clone();
        let Header { is_fenced, backup, .. } = self.header()?;
        // A skip that was too small can be followed by another.
        ensure!(
            is_fenced || backup != 0,
            InvalidArgument,
            "run {name:?} has not come from a backup, so a skip would only leave a gap"
        );
        self.need_generators(|_| true)?;
        let skip = |offset: u64| {
            offset.checked_add(count).ok_or_else(|| {
                error!(
                    OutOfRange,
                    "run {name:?} has an offset of {offset}, which would pass 2^64 - 1"
                )
            })
        };
        for (rest, counter) in self.txn.scan::<Counter>(&self.row)? {
            let offset = skip(counter.offset)?;
            self.txn.put(&self.row.join(&rest), &Counter { offset, ..counter });
        }
        let mut seeding = self.seeding()?;
        seeding.first_offset = skip(seeding.first_offset)?;
        for rule in &mut seeding.overrides {
            rule.first_offset = skip(rule.first_offset)?;
        }
        self.txn.put(&self.row, &seeding);
        self.update_header(|header| header.is_fenced = false)?;
        let old = if is_fenced { "fenced" } else { "" };
        self.note(Action::SkipAhead, "", old, format!("every offset {count} further"))
    }

    pub(super) fn check_unfenced(&self) -> Result<()> {
        ensure!(
            self.txn.get::<Header>(&self.row)?.is_none_or(|header| !header.is_fenced),
            RunFenced,
            "run {:?} has come from a backup, and would repeat the numbers that it handed out \
             after that; resume the job from a checkpoint, or have an operator move the offsets \
             on with `seedbank run skip`",
            self.name
        );
        Ok(())
    }
}
