//! Forgetting what is kept for a while: idle sessions, archives, and the events of a run that is gone.

use std::collections::BTreeSet;

use super::records::{Archive, Event, EventLog, Header, Record, Session};
use super::row_key::RowKey;
use super::{Bank, RunTransaction};
use crate::base::error::Result;
use crate::base::limits::DELETED_RUNS_KEPT;

impl Bank<'_> {
    /// The names under which [`RunTransaction::forget_expired`] has something to do.
    pub fn names_with_expired(&self) -> Result<BTreeSet<String>> {
        let (now_ms, mut names) = (self.now_ms, BTreeSet::new());
        for name in self.names_where::<EventLog>(|it| is_old(it, now_ms))? {
            if self.txn.get::<Header>(&RowKey::run(&name))?.is_none() {
                names.insert(name);
            }
        }
        names.extend(self.names_where::<Session>(|it| it.is_idle(now_ms))?);
        names.extend(self.names_where::<Archive>(|it| it.kept_until_ms() < now_ms)?);
        Ok(names)
    }

    fn names_where<R: Record>(&self, has_expired: impl Fn(&R) -> bool) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for found in self.txn.scan_from::<R>(&RowKey::default(), &[]) {
            let (mut rest, record) = found?;
            if has_expired(&record) {
                names.push(rest.text()?);
            }
        }
        Ok(names)
    }
}

impl RunTransaction<'_, '_> {
    pub fn forget_expired(&mut self) -> Result<()> {
        self.expire_sessions()?;
        for (id, archive) in self.archives()? {
            if archive.kept_until_ms() < self.now_ms {
                self.discard_archive(id)?;
            }
        }
        let log = self.txn.get::<EventLog>(&self.row)?;
        if self.incarnation()? == 0 && log.is_some_and(|it| is_old(&it, self.now_ms)) {
            self.txn.delete::<EventLog>(&self.row);
            self.txn.delete_under::<Event>(&self.row)?;
        }
        Ok(())
    }
}

fn is_old(log: &EventLog, now_ms: u64) -> bool {
    log.last_at_ms + (DELETED_RUNS_KEPT.as_millis() as u64) < now_ms
}
