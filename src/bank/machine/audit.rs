//! Audit records. They lie beside what a snapshot holds, so a restore removes only the later ones.

use itertools::Itertools;

use super::records::{Audit, AuditStep, AuditSummary};
use super::row_key::{Rest, RowKey};
use super::{Page, PageRequest, RunTransaction};
use crate::base::error::{Result, ensure};
use crate::base::limits::{AUDIT_BATCH, AUDIT_STEPS};
use crate::model::AuditRecord;
use crate::model::source::ENVIRONMENT;

/// The least are kept, so that the order of arrival plays no part.
const KEPT_FINGERPRINTS: usize = 4;

impl RunTransaction<'_, '_> {
    /// Folds steps to keep at most `limit` records.
    pub fn record_audit(
        &mut self,
        mut records: Vec<AuditRecord>,
        incomplete: bool,
        limit: u64,
    ) -> Result<()> {
        ensure!(
            records.len() <= AUDIT_BATCH,
            InvalidArgument,
            "the limit is {AUDIT_BATCH} audit records in one call"
        );
        let row = &self.history_row(None)?;
        let mut summary = self.audit_summary(row)?;
        summary.incomplete |= incomplete;
        for (number, record) in (0..).zip(&mut records).filter(|(_, it)| it.made_at_ns == 0) {
            record.made_at_ns = self.now_ms * 1_000_000 + number;
        }
        for (step, records) in &records.into_iter().chunk_by(|it| it.path.step()) {
            let digest = self.txn.get::<AuditStep>(&row.step(step))?;
            if digest.is_none() && summary.steps >= Some(AUDIT_STEPS) {
                summary.incomplete = true;
                continue;
            }
            summary.steps = summary.steps.map(|it| it + u64::from(digest.is_none()));
            let mut digest = digest.unwrap_or_default();
            for record in records {
                self.put_audit(row, record, &mut digest, &mut summary)?;
            }
            self.txn.put(&row.step(step), &digest);
            // Runs often part early, so the first steps stay whole.
            if summary.fold_from.is_none() && summary.count > limit / 10 {
                summary.fold_from = Some(just_after(step));
            }
        }
        // At the end it starts over, and then spares nothing.
        for spares_environments in [true, false] {
            if summary.count > limit && !self.fold(row, &mut summary, limit, spares_environments)? {
                summary.fold_from = Some(Vec::new());
            }
        }
        self.txn.put(row, &summary);
        Ok(())
    }

    /// Also says whether any record has been dropped or folded.
    pub fn list_audit(
        &self,
        history: Option<u64>,
        from_step: Option<i128>,
        request: PageRequest,
    ) -> Result<(Page<AuditRecord>, bool)> {
        let row = &self.history_row(history)?;
        let first = || hex::encode(RowKey::default().step(from_step).as_bytes());
        let token = if request.token.is_empty() { first() } else { request.token };
        let page = self.txn.page(row, &PageRequest { token, ..request })?;
        let summary = self.txn.get::<AuditSummary>(row)?.unwrap_or_default();
        Ok((page.try_map(audit_record)?, summary.incomplete || summary.has_folded))
    }

    /// A folded step cannot be taken apart, so it goes as a whole.
    pub(super) fn abandon_audit_after(&mut self, row: &RowKey, time_ms: u64) -> Result<()> {
        let summary = self.txn.get::<AuditSummary>(row)?;
        let Some(mut summary) = summary.filter(|it| it.steps.is_some()) else { return Ok(()) };
        let digests = self.txn.scan_from::<AuditStep>(row, &[]);
        let later: Vec<_> =
            digests.filter_ok(|(_, it)| it.received_at_ms > time_ms).try_collect()?;
        for (mut rest, mut digest) in later {
            let step = rest.step()?;
            let goes_whole = digest.folded_received_at_ms > Some(time_ms);
            for (rest, audit) in self.audit_of_step(row, step)? {
                if goes_whole || audit.received_at_ms > time_ms {
                    self.txn.delete::<Audit>(&row.join(&rest));
                    summary.count = summary.count.saturating_sub(weight(&audit));
                    digest.remove(&audit_record((rest, audit))?);
                }
            }
            if goes_whole || digest.streams.is_empty() {
                self.txn.delete::<AuditStep>(&row.step(step));
                summary.steps = summary.steps.map(|it| it.saturating_sub(1));
            } else {
                self.txn.put(&row.step(step), &digest);
            }
            if goes_whole {
                let start = RowKey::default().step(step).as_bytes().to_vec();
                summary.fold_from = summary.fold_from.min(Some(start));
            }
        }
        self.txn.put(row, &summary);
        Ok(())
    }

    fn put_audit(
        &mut self,
        history: &RowKey,
        mut record: AuditRecord,
        digest: &mut AuditStep,
        summary: &mut AuditSummary,
    ) -> Result<()> {
        let row = &history.scope(&record.path).tail(&record.source);
        let (incarnation, old) = (self.header()?.incarnation, self.txn.get::<Audit>(row)?);
        if let Some(old) = &old {
            digest
                .remove(&AuditRecord { fingerprints: old.fingerprints.clone(), ..record.clone() });
            summary.count = summary.count.saturating_sub(weight(old));
        }
        if let Some(old) = old.as_ref().filter(|it| it.incarnation == incarnation) {
            record.fingerprints.extend_from_slice(&old.fingerprints);
            record.made_at_ns = record.made_at_ns.min(old.made_at_ns);
        }
        record.fingerprints.sort_unstable();
        record.fingerprints.dedup();
        summary.incomplete |= record.fingerprints.len() > KEPT_FINGERPRINTS;
        record.fingerprints.truncate(KEPT_FINGERPRINTS);
        digest.add(&record);

        let AuditRecord { fingerprints, made_at_ns, detail, .. } = record;
        let unchanged = old.filter(|it| it.fingerprints == fingerprints);
        let received_at_ms = unchanged.map_or(self.now_ms, |it| it.received_at_ms);
        let audit = Audit { incarnation, fingerprints, made_at_ns, detail, received_at_ms };
        digest.received_at_ms = digest.received_at_ms.max(received_at_ms);
        summary.count += weight(&audit);
        self.txn.put(row, &audit);
        Ok(())
    }

    /// Returns whether it got down to `limit` before it ran out of steps.
    fn fold(
        &mut self,
        row: &RowKey,
        summary: &mut AuditSummary,
        limit: u64,
        spares_environments: bool,
    ) -> Result<bool> {
        while summary.count > limit {
            let from = summary.fold_from.as_deref().unwrap_or_default();
            let next = self.txn.scan_from::<Audit>(row, from).next().transpose()?;
            let Some((mut rest, _)) = next else { return Ok(false) };
            let step = rest.step()?;
            let mut digest: AuditStep = self.txn.expect(&row.step(step))?;
            for (rest, audit) in self.audit_of_step(row, step)? {
                if !(spares_environments && rest.as_bytes().ends_with(ENVIRONMENT.as_bytes())) {
                    self.txn.delete::<Audit>(&row.join(&rest));
                    summary.count = summary.count.saturating_sub(weight(&audit));
                    digest.note_folded(audit.received_at_ms);
                }
            }
            self.txn.put(&row.step(step), &digest);
            (summary.fold_from, summary.has_folded) = (Some(just_after(step)), true);
        }
        Ok(true)
    }

    /// With the whole of each row key after the run's name.
    fn audit_of_step(&self, row: &RowKey, step: Option<i128>) -> Result<Vec<(Rest, Audit)>> {
        let start = RowKey::default().step(step);
        let from_there = self.txn.scan_from(row, start.as_bytes());
        let is_in_step = |rest: &Rest| rest.as_bytes().starts_with(start.as_bytes());
        from_there.take_while(|it| it.as_ref().map_or(true, |it| is_in_step(&it.0))).collect()
    }
}

pub(super) fn audit_record((mut rest, audit): (Rest, Audit)) -> Result<AuditRecord> {
    let Audit { fingerprints, made_at_ns, detail, .. } = audit;
    Ok(AuditRecord { path: rest.scope()?, source: rest.tail()?, fingerprints, made_at_ns, detail })
}

fn weight(audit: &Audit) -> u64 {
    1 + audit.detail.len() as u64 / 128
}

/// A row key that follows those of the step's records, and precedes those of later steps.
fn just_after(step: Option<i128>) -> Vec<u8> {
    [RowKey::default().step(step).as_bytes(), &[u8::MAX]].concat()
}
