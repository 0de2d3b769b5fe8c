//! Deleting a run, bringing it back, and forgetting it.

use std::time::SystemTime;

use super::archives::Cursor;
use super::events::Action;
use super::records::{Archive, Header, Label, MemberReply, SnapshotChunk};
use super::{Bank, Page, PageRequest, RunTransaction, system_time};
use crate::base::error::{Result, ensure, error};
use crate::base::limits::{DELETED_RUN_BYTES, DELETED_RUNS_PER_NAME};
use crate::wire::pb;

impl RunTransaction<'_, '_> {
    /// Removes the run, and returns until when a copy is kept.
    pub fn delete(&mut self) -> Result<SystemTime> {
        let header = self.header()?;
        self.need_generators(|_| true)?;
        let (id, earlier) = (header.incarnation, self.deleted()?);
        let number = earlier.last().map_or(0, |(_, it)| it.number) + 1;
        let mut archive = Archive { deleted: Some(header), number, ..Archive::default() };
        let mut next = Some(Cursor::default());
        while let Some(from) = next {
            let piece;
            (piece, next) = self.pack(&from)?;
            self.append_piece(id, &mut archive, &piece);
            self.check_room_for_copy(archive.bytes)?;
        }
        let mut too_many = earlier.iter().rev().skip(DELETED_RUNS_PER_NAME - 1);
        too_many.try_for_each(|(id, _)| self.discard_archive(*id))?;
        self.noting(Action::DeleteRun, "kept for a week", Self::remove)?;
        Ok(system_time(archive.kept_until_ms()))
    }

    pub fn delete_for_good(&mut self) -> Result<()> {
        self.noting(Action::DeleteRun, "for good", Self::remove)
    }

    /// Brings back the run that had `incarnation`, or the one that was deleted last if that is 0.
    pub fn undelete(&mut self, incarnation: u64) -> Result<()> {
        let mut ids = self.deleted()?.into_iter().rev().map(|(id, _)| id);
        let id = ids.find(|id| [0, *id].contains(&incarnation)).ok_or_else(|| {
            let which = (incarnation != 0).then(|| format!(" of incarnation {incarnation}"));
            error!(
                NotFound,
                "the server keeps no deleted run {:?}{}; `seedbank run list --deleted` shows \
                 those that it keeps",
                self.name,
                which.unwrap_or_default()
            )
        })?;
        self.check_absent(&format!(
            "to bring back the earlier one, delete this one, and undelete incarnation {id}"
        ))?;
        self.noting(Action::UndeleteRun, format!("incarnation {id}"), |run| run.unpack(id))
    }

    /// Discards the deleted runs of this name, and unfinished uploads. Returns their bytes.
    pub fn purge(&mut self) -> Result<u64> {
        let archives = self.archives()?;
        ensure!(!archives.is_empty(), NotFound, "the server keeps no deleted run {:?}", self.name);
        archives.iter().try_for_each(|(id, _)| self.discard_archive(*id))?;
        let bytes = archives.iter().map(|(_, it)| it.bytes).sum();
        self.note(Action::PurgeRun, "", format!("{bytes} bytes"), "")?;
        Ok(bytes)
    }

    /// Leaves the events and the sessions. Those must outlive the run, so that a retried delete
    /// cannot take a newer run of the same name.
    fn remove(&mut self) -> Result<()> {
        let header = self.header()?;
        self.clear_contents()?;
        let snapshots = self.txn.delete_under::<Label>(&self.row)?;
        self.txn.assert(snapshots == header.snapshot_count, "a run counts its snapshots")?;
        self.txn.delete_under::<SnapshotChunk>(&self.row)?;
        self.txn.delete_under::<MemberReply>(&self.row)?;
        self.delete_histories()?;
        self.txn.delete::<Header>(&self.row);
        Ok(())
    }

    fn deleted(&self) -> Result<Vec<(u64, Archive)>> {
        Ok(self.archives()?.into_iter().filter(|(_, it)| it.deleted.is_some()).collect())
    }

    fn check_room_for_copy(&self, bytes: u64) -> Result<()> {
        let remedy = "to delete it for good, use `seedbank run delete --purge`";
        ensure!(
            bytes <= DELETED_RUN_BYTES,
            LimitExceeded,
            "run {:?} has over {DELETED_RUN_BYTES} bytes, which is the most that is kept of a \
             deleted run; {remedy}",
            self.name
        );
        ensure!(
            bytes <= self.txn.room,
            LimitExceeded,
            "the server's disk is too full to keep a copy of run {:?}; {remedy}",
            self.name
        );
        Ok(())
    }
}

impl Bank<'_> {
    /// A page may be short, since unfinished uploads are left out.
    pub fn list_deleted_runs(
        &self,
        request: &PageRequest,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Page<pb::DeletedRun>> {
        let page = self.txn.page_of_runs::<Archive>(request, is_wanted)?;
        let shown = |(name, archive): (String, Archive)| {
            let kept_until = Some(system_time(archive.kept_until_ms()).into());
            let Header { incarnation, generator_count, snapshot_count, .. } = archive.deleted?;
            Some(pb::DeletedRun {
                name,
                incarnation,
                deleted_at: Some(system_time(archive.stored_at_ms).into()),
                kept_until,
                generator_count,
                snapshot_count,
                stored_bytes: archive.bytes,
            })
        };
        let items = page.items.into_iter().filter_map(shown).collect();
        Ok(Page { items, next_token: page.next_token })
    }
}
