//! The state machine. Commands read and write records through a [`Transaction`]; what comes out
//! is a reply and the [`Changes`] to persist before sending it. Time and entropy are arguments,
//! and nothing here knows of disks or gRPC.

mod activity;
mod archives;
mod audit;
mod audit_steps;
mod backups;
mod brief_steps;
mod catalog;
mod checkpoints;
mod cut;
mod deleting;
mod devices;
mod events;
mod expiry;
mod generators;
mod histories;
mod leases;
mod overlay;
mod page;
mod records;
mod reservations;
mod row_key;
mod seeding;
mod sessions;
mod snapshots;
mod states;
mod steps;
#[cfg(test)]
mod tests;
mod transaction;
mod verify;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use activity::Actor;
pub use archives::Cursor;
#[cfg(feature = "etcd")]
pub use archives::is_archived;
#[cfg(feature = "etcd")]
pub use catalog::CatalogEntry;
pub use catalog::is_in_catalog;
pub use checkpoints::{CheckpointName, Claim, Contribution};
pub use leases::{Expired, Offer};
pub use overlay::{Changes, Overlay, Records, Scan, lay_over};
pub use page::{Page, PageRequest};
pub use records::{AuditStep, AuditStream};
use records::{Header, Seeding};
use row_key::RowKey;
pub use row_key::{first_key_past, table_and_run};
pub use sessions::CallId;
use transaction::Transaction;
pub use verify::Verified;

use crate::base::error::{Result, ensure, error};
use crate::base::limits::RUNS;
use crate::model::RunInfo;
use crate::model::names::run_name;

/// A source of unpredictable bits.
pub type Entropy<'a> = dyn FnMut() -> u64 + 'a;

/// Every run, for the length of one group commit.
pub struct Bank<'s> {
    txn: Transaction<'s>,
    now_ms: u64,
    entropy: &'s mut Entropy<'s>,
}

/// One run, which need not exist yet.
pub struct RunTransaction<'b, 's> {
    name: String,
    row: RowKey,
    txn: &'b mut Transaction<'s>,
    now_ms: u64,
    entropy: &'b mut Entropy<'s>,
    actor: Option<Arc<dyn Actor>>,
}

impl<'s> Bank<'s> {
    pub fn new(stored: &'s dyn Records, now: SystemTime, entropy: &'s mut Entropy<'s>) -> Self {
        Self { txn: Transaction::new(stored), now_ms: unix_ms(now), entropy }
    }

    /// Refuses any command that would add more than `bytes` of records.
    pub fn with_room(mut self, bytes: u64) -> Self {
        self.txn.room = bytes;
        self
    }

    /// Goes on from changes that have not been stored yet.
    pub fn after(mut self, changes: Changes) -> Self {
        self.txn = self.txn.after(changes);
        self
    }

    pub fn run(&mut self, name: &str) -> Result<RunTransaction<'_, 's>> {
        let name = run_name(name)?;
        Ok(RunTransaction {
            name: name.to_owned(),
            row: RowKey::run(name),
            txn: &mut self.txn,
            now_ms: self.now_ms,
            entropy: self.entropy,
            actor: None,
        })
    }

    pub fn list_runs(
        &mut self,
        request: &PageRequest,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Page<RunInfo>> {
        let page = self.txn.page_of_runs::<Header>(request, is_wanted)?;
        page.try_map(|(name, _)| self.run(&name)?.info())
    }

    /// What to persist. If any stored record was unreadable, no reply may be sent.
    pub fn into_changes(self) -> Result<Changes> {
        self.txn.into_changes()
    }
}

impl RunTransaction<'_, '_> {
    /// Runs a command for a caller that knows `incarnation`, or knows none if that is 0.
    /// If it is refused, nothing changes.
    pub fn command<T>(
        &mut self,
        incarnation: u64,
        command: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.check_incarnation(incarnation)?;
        self.atomically(command)
    }

    /// Takes back whatever `step` wrote if it fails.
    pub fn atomically<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let savepoint = self.txn.savepoint();
        let outcome = step(self).and_then(|done| self.txn.check_room(savepoint).map(|()| done));
        outcome.inspect_err(|_| self.txn.roll_back(savepoint))
    }

    /// Refuses `step` if it would write, as even a read does when it is a device's first use.
    pub fn read_only<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let savepoint = self.txn.savepoint();
        let outcome = step(self);
        if self.txn.savepoint() == savepoint {
            return outcome;
        }
        self.txn.roll_back(savepoint);
        Err(error!(
            PermissionDenied,
            "a reader may not change run {:?}, so this call needs the role worker; a device's \
             first use is a change, and so is the first snapshot of a run that has no root seed",
            self.name
        ))
    }

    /// The current incarnation, or 0 if the run does not exist.
    pub fn incarnation(&self) -> Result<u64> {
        Ok(self.txn.get::<Header>(&self.row)?.map_or(0, |header| header.incarnation))
    }

    pub fn info(&self) -> Result<RunInfo> {
        let header = self.header()?;
        Ok(RunInfo {
            name: self.name.clone(),
            incarnation: header.incarnation,
            created_at: system_time(header.created_at_ms),
            root_seed: self.txn.get::<Seeding>(&self.row)?.and_then(|seeding| seeding.root_seed),
            generator_count: header.generator_count,
            snapshot_count: header.snapshot_count,
            is_fenced: header.is_fenced,
            backup: (header.backup != 0).then_some(header.backup),
            active_at: (header.active_at_ms != 0).then(|| system_time(header.active_at_ms)),
            stored_bytes: header.stored_bytes,
        })
    }

    fn check_incarnation(&self, known: u64) -> Result<()> {
        if known == 0 {
            return Ok(());
        }
        let (name, current) = (&self.name, self.incarnation()?);
        ensure!(
            current != 0,
            StaleIncarnation,
            "stale incarnation {known}: run {name:?} no longer exists on this server"
        );
        ensure!(
            current == known,
            StaleIncarnation,
            "stale incarnation {known}: run {name:?} has been restored or recreated and is now \
             incarnation {current}; join it again"
        );
        Ok(())
    }

    fn header(&self) -> Result<Header> {
        self.txn.get(&self.row)?.ok_or_else(|| error!(NotFound, "there is no run {:?}", self.name))
    }

    /// Edits the header, which brings the run into being if this is its first write.
    fn update_header(&mut self, edit: impl FnOnce(&mut Header)) -> Result<()> {
        let mut header = match self.txn.get(&self.row)? {
            Some(header) => header,
            None => {
                check_room_for_run(self.txn.count::<Header>(&RowKey::default())?)?;
                let (incarnation, created_at_ms) = (self.random_token(), self.now_ms);
                Header { incarnation, created_at_ms, ..Header::default() }
            }
        };
        edit(&mut header);
        self.txn.put(&self.row, &header);
        Ok(())
    }

    /// An id that is never 0, which means "none" on the wire.
    fn random_token(&mut self) -> u64 {
        (self.entropy)().max(1)
    }

    /// A seed of 53 bits, as Paddle and torch pick them.
    pub fn random_seed(&mut self) -> u64 {
        (self.entropy)() >> 11
    }
}

pub fn check_room_for_run(existing: usize) -> Result<()> {
    ensure!(
        existing < RUNS,
        LimitExceeded,
        "there are {RUNS} runs, which is the limit; delete some"
    );
    Ok(())
}

fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

fn system_time(unix_ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms)
}
