//! Audit records. They lie beside what a snapshot holds, so a restore leaves them alone.

use super::path::{Path, Rest};
use super::records::{Audit, AuditSummary};
use super::{Page, PageRequest, Run};
use crate::error::{Result, ensure};
use crate::limits::AUDIT_BATCH;
use crate::model::AuditRecord;

/// The least are kept, so that the order of arrival plays no part.
const KEPT_FINGERPRINTS: usize = 4;

impl Run<'_, '_> {
    /// Keeps at most `limit` records, dropping those of the earliest steps.
    pub fn record_audit(
        &mut self,
        records: Vec<AuditRecord>,
        incomplete: bool,
        limit: u64,
    ) -> Result<()> {
        ensure!(
            records.len() <= AUDIT_BATCH,
            InvalidArgument,
            "the limit is {AUDIT_BATCH} audit records in one call"
        );
        let incarnation = self.header()?.incarnation;
        let mut summary: AuditSummary = self.txn.get(&self.path)?.unwrap_or_default();
        for AuditRecord { path, source, mut fingerprints } in records {
            let path = self.path.scope(&path).tail(&source);
            match self.txn.get::<Audit>(&path)? {
                Some(old) if old.incarnation == incarnation => {
                    fingerprints.extend(old.fingerprints)
                }
                Some(_superseded) => {}
                None => summary.count += 1,
            }
            fingerprints.sort_unstable();
            fingerprints.dedup();
            summary.incomplete |= fingerprints.len() > KEPT_FINGERPRINTS;
            fingerprints.truncate(KEPT_FINGERPRINTS);
            self.txn.put(&path, &Audit { incarnation, fingerprints });
        }
        let excess = summary.count.saturating_sub(limit);
        let earliest = self.txn.scan_from::<Audit>(&self.path, &[]).take(excess as usize);
        for path in
            earliest.map(|found| Ok(self.path.join(&found?.0))).collect::<Result<Vec<Path>>>()?
        {
            self.txn.delete::<Audit>(&path);
        }
        summary.count -= excess;
        summary.incomplete |= incomplete || excess > 0;
        self.txn.put(&self.path, &summary);
        Ok(())
    }

    /// Also says whether any record has been dropped.
    pub fn list_audit(&self, request: &PageRequest) -> Result<(Page<AuditRecord>, bool)> {
        self.header()?;
        let record = |(mut rest, Audit { fingerprints, .. }): (Rest, Audit)| {
            Ok(AuditRecord { path: rest.scope()?, source: rest.tail()?, fingerprints })
        };
        let incomplete = self.txn.get::<AuditSummary>(&self.path)?.is_some_and(|it| it.incomplete);
        Ok((self.txn.page(&self.path, request)?.try_map(record)?, incomplete))
    }

    pub(super) fn clear_audit(&mut self) -> Result<()> {
        self.txn.delete::<AuditSummary>(&self.path);
        self.txn.delete_under::<Audit>(&self.path).map(drop)
    }
}
