//! Snapshots stored under labels, and restoring.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::events::Action;
use super::records::{Header, Label, SnapshotChunk};
use super::row_key::{Rest, RowKey};
use super::{Page, PageRequest, RunTransaction, system_time, unix_ms};
use crate::base::error::{Result, ensure};
use crate::base::limits::{
    EARLIER_CHECKPOINT_SETS, NAME_BYTES, SNAPSHOT_FILE_BYTES, SNAPSHOTS_PER_RUN, UNDO_SNAPSHOTS,
};
use crate::model::names::check_name;
use crate::model::snapshot::Snapshot;
use crate::model::{Attachment, SnapshotInfo};

pub(super) const UNDO_PREFIX: &str = "before-restore-";
/// Just under a power of two, which is what stores allocate in.
const CHUNK_BYTES: usize = 255 << 10;

/// A cut in the form that it is stored in. Making that takes far longer than storing it, and can
/// be done on a view of the records while the run goes on.
#[derive(Clone)]
pub struct PreparedCut {
    record: Label,
    root_seed: u64,
    stored: Bytes,
}

impl RunTransaction<'_, '_> {
    /// A consistent cut of the run, which is not stored.
    pub fn cut(&mut self, label: Option<&str>, attachments: Vec<Attachment>) -> Result<Snapshot> {
        self.header()?;
        let contents = self.contents(attachments)?;
        Ok(Snapshot::new(&self.name, label, system_time(self.now_ms), contents))
    }

    /// Draws the root seed now if a cut would have to.
    pub fn settle_root_seed(&mut self) -> Result<()> {
        self.header()?;
        self.root_seed().map(drop)
    }

    pub fn prepare_snapshot(&mut self, label: &str) -> Result<PreparedCut> {
        self.check_new_label(label)?;
        self.prepare_cut(label, Vec::new())
    }

    /// Cuts afresh unless `prepared`, which is for this label, still belongs to the run's history.
    pub fn create_snapshot(
        &mut self,
        label: &str,
        prepared: Option<PreparedCut>,
    ) -> Result<SnapshotInfo> {
        self.check_new_label(label)?;
        self.check_room_for_snapshot()?;
        let (incarnation, root_seed) = (self.incarnation()?, self.seeding()?.root_seed);
        let is_current = |cut: &PreparedCut| {
            cut.record.incarnation == incarnation && root_seed.is_none_or(|it| it == cut.root_seed)
        };
        let Some(cut) = prepared.filter(is_current) else {
            return self.store_cut(label, Vec::new());
        };
        self.join(Some(cut.root_seed))?;
        self.note_cut(cut.record.created_at_ms)?;
        self.store_prepared(label, cut)
    }

    fn check_new_label(&self, label: &str) -> Result<()> {
        check_label(label)?;
        let taken = self.txn.get::<Label>(&self.row.text(label))?.is_some();
        ensure!(!taken, AlreadyExists, "run {:?} already has a snapshot {label:?}", self.name);
        Ok(())
    }

    pub(super) fn check_room_for_snapshot(&self) -> Result<()> {
        ensure!(
            self.header()?.snapshot_count < SNAPSHOTS_PER_RUN,
            LimitExceeded,
            "run {:?} has {SNAPSHOTS_PER_RUN} stored snapshots, which is the limit; delete some",
            self.name
        );
        Ok(())
    }

    /// For the end of a command that has stored a snapshot. A restore is never refused for this.
    pub fn check_snapshot_quota(&self, quota: Option<u64>) -> Result<()> {
        let Some(quota) = quota else { return Ok(()) };
        let bytes = self.snapshot_bytes()?;
        ensure!(
            bytes <= quota,
            LimitExceeded,
            "the stored snapshots of run {:?} would take {bytes} bytes, and the server's quota is \
             {quota}; delete some, or keep fewer checkpoints",
            self.name
        );
        Ok(())
    }

    pub(super) fn snapshot_bytes(&self) -> Result<u64> {
        let labels = self.txn.scan::<Label>(&self.row)?;
        labels.iter().map(|(label, record)| self.bytes_of(label, record)).sum()
    }

    fn bytes_of(&self, label: &Rest, record: &Label) -> Result<u64> {
        if record.stored_bytes > 0 {
            return Ok(record.stored_bytes);
        }
        let row = self.row.join(label);
        let chunks = self.txn.scan_from::<SnapshotChunk>(&row, &[]);
        chunks.map(|found| Ok(found?.1.data.len() as u64)).sum()
    }

    pub(super) fn adopt_snapshots(&mut self, source: &RunTransaction) -> Result<()> {
        for (mut rest, record) in source.txn.scan::<Label>(&self.row)? {
            let row = self.row.text(&rest.text()?);
            ensure!(rest.as_bytes().is_empty(), InvalidSnapshot, "a label is malformed");
            self.txn.put(&row, &record);
            self.adopt_records::<SnapshotChunk, _>(source, &row, Rest::number)?;
        }
        Ok(())
    }

    pub fn list_snapshots(&self, request: &PageRequest) -> Result<Page<SnapshotInfo>> {
        let page = self.txn.page(&self.row, request)?;
        page.try_map(|(mut rest, record)| {
            let stored_bytes = self.bytes_of(&rest, &record)?;
            Ok(summarize(rest.text()?, &Label { stored_bytes, ..record }))
        })
    }

    pub fn load_snapshot(&self, label: &str) -> Result<Snapshot> {
        let mut stored = Vec::new();
        for found in self.txn.scan_from::<SnapshotChunk>(&self.snapshot_row(label)?, &[]) {
            stored.extend_from_slice(&found?.1.data);
        }
        Snapshot::from_stored(&stored)
    }

    pub fn delete_snapshot(&mut self, label: &str) -> Result<()> {
        let row = self.snapshot_row(label)?;
        self.discard_snapshot(&row)?;
        self.note(Action::DeleteSnapshot, format_args!("{label:?}"), "", "")
    }

    /// Replaces the run with `snapshot` under a new incarnation. Stored snapshots stay, and gain
    /// one of what was overwritten, whose label is returned.
    pub fn restore(
        &mut self,
        snapshot: Snapshot,
        rename_nodes: &BTreeMap<String, String>,
    ) -> Result<Option<String>> {
        self.restore_as(Action::Restore, snapshot, rename_nodes)
    }

    pub(super) fn restore_as(
        &mut self,
        action: Action,
        snapshot: Snapshot,
        rename_nodes: &BTreeMap<String, String>,
    ) -> Result<Option<String>> {
        let (history, cut_at_ms) = (self.history_of(&snapshot)?, unix_ms(snapshot.created_at()));
        let origin = snapshot.origin(&self.name);
        let undo_label =
            self.noting(action, origin, |run| run.restore_into(history, snapshot, rename_nodes))?;
        self.abandon_audit_after(&self.row.history(history), cut_at_ms)?;
        self.note_cut(cut_at_ms)?;
        Ok(undo_label)
    }

    pub(super) fn restore_into(
        &mut self,
        history: u64,
        snapshot: Snapshot,
        rename_nodes: &BTreeMap<String, String>,
    ) -> Result<Option<String>> {
        self.abandon_snapshots_after(&snapshot)?;
        let contents = snapshot.into_contents().with_nodes_renamed(rename_nodes)?;
        let overwritten = self.txn.get::<Header>(&self.row)?;
        let undo_label = overwritten.map(|old| self.store_undo(old.last_undo + 1)).transpose()?;
        self.take_up(history)?;
        self.install(contents)?;
        let incarnation = self.random_token();
        self.update_header(|header| header.incarnation = incarnation)?;
        Ok(undo_label)
    }

    /// Moves the stored snapshots under `undo_label`, where no new history will meet them.
    pub(super) fn set_snapshots_aside(&mut self, undo_label: &str) -> Result<()> {
        for (mut rest, record) in self.txn.scan::<Label>(&self.row)? {
            let old = rest.text()?;
            if old.starts_with(UNDO_PREFIX) {
                continue;
            }
            let new = Some(format!("{undo_label}/{old}")).filter(|it| it.len() <= NAME_BYTES);
            let new = new.unwrap_or_else(|| format!("{undo_label}#{}", record.number));
            let snapshot = self.load_snapshot(&old)?;
            let (root_seed, created_at) = (snapshot.root_seed(), snapshot.created_at());
            let renamed =
                Snapshot::new(&self.name, Some(&new), created_at, snapshot.into_contents());
            self.discard_snapshot(&self.row.text(&old))?;
            let stored = renamed.to_stored().into();
            self.store_prepared(&new, PreparedCut { record, root_seed, stored })?;
        }
        self.discard_old_checkpoints()
    }

    /// A job saves each checkpoint for itself. Plain snapshots are the user's, and stay.
    fn discard_old_checkpoints(&mut self) -> Result<()> {
        let mut by_start = BTreeMap::<u64, Vec<RowKey>>::new();
        for (rest, record) in self.txn.scan::<Label>(&self.row)? {
            let label = rest.clone().text()?;
            let parted = label.strip_prefix(UNDO_PREFIX).and_then(|it| it.split_once(['/', '#']));
            if let Some(Ok(start)) = parted.map(|(start, _)| start.parse())
                && record.member_count > 0
            {
                by_start.entry(start).or_default().push(self.row.join(&rest));
            }
        }
        let mut old = by_start.into_values().rev().skip(EARLIER_CHECKPOINT_SETS).flatten();
        old.try_for_each(|row| self.discard_snapshot(&row))
    }

    /// What led up to `restored` stays in the history. If that is not stored here, nothing does.
    fn abandon_snapshots_after(&mut self, restored: &Snapshot) -> Result<()> {
        let stored = restored.label().map(|label| self.txn.get::<Label>(&self.row.text(label)));
        let is_it = |it: &Label| system_time(it.created_at_ms) == restored.created_at();
        let restored = stored.transpose()?.flatten().filter(is_it).unwrap_or_default();
        for (rest, record) in self.txn.scan::<Label>(&self.row)? {
            let is_abandoned = record.number > restored.number
                || (record.is_abandoned && record.incarnation != restored.incarnation);
            if is_abandoned != record.is_abandoned {
                self.txn.put(&self.row.join(&rest), &Label { is_abandoned, ..record });
            }
        }
        Ok(())
    }

    fn store_undo(&mut self, number: u64) -> Result<String> {
        let label = format!("{UNDO_PREFIX}{number}");
        self.store_cut(&label, Vec::new())?;
        self.update_header(|header| header.last_undo = number)?;
        if let Some(oldest) = number.checked_sub(UNDO_SNAPSHOTS) {
            self.discard_snapshot(&self.row.text(&format!("{UNDO_PREFIX}{oldest}")))?;
        }
        Ok(label)
    }

    pub(super) fn store_cut(
        &mut self,
        label: &str,
        attachments: Vec<Attachment>,
    ) -> Result<SnapshotInfo> {
        let cut = self.prepare_cut(label, attachments)?;
        self.note_cut(self.now_ms)?;
        self.store_prepared(label, cut)
    }

    fn prepare_cut(&mut self, label: &str, attachments: Vec<Attachment>) -> Result<PreparedCut> {
        let member_count = attachments.len() as u32;
        let snapshot = self.cut(Some(label), attachments)?;
        let record = Label {
            created_at_ms: self.now_ms,
            generator_count: snapshot.generator_count(),
            key_count: snapshot.key_count(),
            member_count,
            incarnation: self.incarnation()?,
            ..Label::default()
        };
        let (root_seed, stored) = (snapshot.root_seed(), Bytes::from(snapshot.to_stored()));
        // A job saves its checkpoint as a file. Indenting makes none ten times as long.
        if member_count > 0 && stored.len() > SNAPSHOT_FILE_BYTES / 10 {
            snapshot.to_file()?;
        }
        Ok(PreparedCut { record, root_seed, stored })
    }

    fn store_prepared(&mut self, label: &str, cut: PreparedCut) -> Result<SnapshotInfo> {
        let (row, stored) = (self.row.text(label), cut.stored);
        for (number, chunk) in (0_u32..).zip(stored.chunks(CHUNK_BYTES)) {
            self.txn.put(&row.number(number), &SnapshotChunk { data: stored.slice_ref(chunk) });
        }
        let (number, stored_bytes) = (self.header()?.last_snapshot + 1, stored.len() as u64);
        let record = Label { number, stored_bytes, ..cut.record };
        self.txn.put(&row, &record);
        self.update_header(|header| {
            header.snapshot_count += 1;
            header.last_snapshot = record.number;
        })?;
        Ok(summarize(label.to_owned(), &record))
    }

    /// Removes a snapshot if it is there.
    pub(super) fn discard_snapshot(&mut self, row: &RowKey) -> Result<()> {
        let removed = self.txn.delete_under::<Label>(row)?;
        self.txn.delete_under::<SnapshotChunk>(row)?;
        self.update_header(|header| header.snapshot_count -= removed)
    }

    /// The row key of a snapshot that has to exist.
    fn snapshot_row(&self, label: &str) -> Result<RowKey> {
        check_name("snapshot label", label)?;
        let row = self.row.text(label);
        let exists = self.txn.get::<Label>(&row)?.is_some();
        ensure!(exists, NotFound, "run {:?} has no snapshot {label:?}", self.name);
        Ok(row)
    }
}

pub(super) fn check_label(label: &str) -> Result<()> {
    check_name("snapshot label", label)?;
    ensure!(
        !label.starts_with(UNDO_PREFIX),
        InvalidArgument,
        "labels that start with {UNDO_PREFIX:?} are kept for what a restore overwrites"
    );
    Ok(())
}

fn summarize(label: String, record: &Label) -> SnapshotInfo {
    let Label { created_at_ms, generator_count, key_count, member_count, stored_bytes, .. } =
        *record;
    let created_at = system_time(created_at_ms);
    SnapshotInfo { label, created_at, generator_count, key_count, member_count, stored_bytes }
}
