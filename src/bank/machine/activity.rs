//! Who is using a run, when it last changed, and how large it is.

use std::sync::Arc;

use itertools::Itertools;

use super::archives::is_archived;
use super::records::{Header, Record, Session, SnapshotChunk};
use super::row_key::{RowKey, table_and_run};
use super::{Bank, RunTransaction, system_time};
use crate::base::error::Result;
use crate::base::limits::PAGE_LENGTH;
use crate::model::RunInfo;
use crate::wire::pb;

/// How far a stored time of last use may lag, to spare most calls a write.
pub(super) const LAST_USE_LAG_MS: u64 = 60_000;

/// Whoever has asked for a command. Few commands need to know, so it is described on demand.
pub trait Actor {
    fn describe(&self) -> pb::Actor;
}

impl RunTransaction<'_, '_> {
    /// Runs a caller's job. Its events, sessions and leases bear the caller's name.
    pub fn on_behalf_of<T>(
        &mut self,
        actor: Arc<dyn Actor>,
        job: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let savepoint = self.txn.savepoint();
        self.actor = Some(actor);
        let outcome = job(self)?;
        if self.txn.savepoint() != savepoint
            && let Some(header) = self.txn.get::<Header>(&self.row)?
            && self.now_ms.abs_diff(header.active_at_ms) > LAST_USE_LAG_MS
        {
            self.txn.put(&self.row, &Header { active_at_ms: self.now_ms, ..header });
        }
        Ok(outcome)
    }

    /// Without the waits, which are the server's business.
    pub fn activity(&self) -> Result<pb::GetRunActivityResponse> {
        let client = |(_, Session { last_used_ms, actor })| pb::ActiveClient {
            actor,
            active_at: Some(system_time(last_used_ms).into()),
        };
        let clients = self.txn.scan_from(&self.row, &[]).take(PAGE_LENGTH).map_ok(client);
        Ok(pb::GetRunActivityResponse {
            clients: clients.try_collect()?,
            client_count: self.open_sessions()?,
            leases: self.active_leases(PAGE_LENGTH)?,
            lease_count: self.lease_count()?,
            ..Default::default()
        })
    }

    pub(super) fn actor(&self) -> Option<pb::Actor> {
        self.actor.as_ref().map(|it| it.describe())
    }
}

impl Bank<'_> {
    /// Gives `runs`, which are in order, their sizes. It needs all records, and not only a catalog.
    pub fn measure(&mut self, runs: &mut [RunInfo]) -> Result<()> {
        // Snapshots are most of the bytes, and their labels spare reading them.
        for run in runs.iter_mut() {
            let has_snapshots = run.snapshot_count > 0;
            run.stored_bytes =
                Some(if has_snapshots { self.run(&run.name)?.snapshot_bytes()? } else { 0 });
        }
        for table in (b'A'..=b'z').filter(|&it| is_archived(it) && it != SnapshotChunk::TABLE) {
            self.measure_table(table, runs)?;
        }
        Ok(())
    }

    fn measure_table(&self, table: u8, runs: &mut [RunInfo]) -> Result<()> {
        let Some(first) = runs.first().map(|it| RowKey::run(&it.name)) else { return Ok(()) };
        let mut runs = runs.iter_mut().peekable();
        for found in self.txn.scan_encoded(&[table], first.as_bytes()) {
            let (row, value) = found?;
            let name = table_and_run(&row);
            while runs.next_if(|run| run.name.as_bytes() < name).is_some() {}
            let Some(run) = runs.peek_mut() else { break };
            if run.name.as_bytes() == name {
                *run.stored_bytes.get_or_insert(0) += (1 + row.len() + value.len()) as u64;
            }
        }
        Ok(())
    }
}
