//! The digest of each step's audit records. It is a sum of hashes, so that a record can be added or
//! taken out at any time, and the order of arrival plays no part.

use itertools::Itertools;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::audit::audit_record;
use super::records::{Audit, AuditStep, AuditStream, AuditSummary};
use super::row_key::{Rest, RowKey};
use super::{Page, PageRequest, RunTransaction};
use crate::base::error::Result;
use crate::base::limits::AUDIT_STREAMS;
use crate::model::AuditRecord;

type Numbered = (Option<i128>, AuditStep);

impl RunTransaction<'_, '_> {
    /// Also says whether any record has been dropped.
    pub fn list_audit_steps(
        &self,
        history: Option<u64>,
        request: &PageRequest,
    ) -> Result<(Page<Numbered>, bool)> {
        let row = &self.history_row(history)?;
        let summary = self.txn.get::<AuditSummary>(row)?.unwrap_or_default();
        let numbered = |(mut rest, digest): (Rest, AuditStep)| Ok((rest.step()?, digest));
        let page = match summary.steps {
            Some(_) => self.txn.page(row, request)?.try_map(numbered)?,
            None => self.compute_digests(row, &request.start()?, request.length())?,
        };
        Ok((page, summary.incomplete))
    }

    /// First gives digests to the records that were stored without.
    pub(super) fn audit_summary(&mut self, row: &RowKey) -> Result<AuditSummary> {
        let mut summary = self.txn.get::<AuditSummary>(row)?.unwrap_or_default();
        if summary.steps.is_none() {
            let digests = self.compute_digests(row, &[], usize::MAX)?.items;
            digests.iter().for_each(|(step, digest)| self.txn.put(&row.step(*step), digest));
            summary.steps = Some(digests.len() as u64);
        }
        Ok(summary)
    }

    fn compute_digests(&self, row: &RowKey, start: &[u8], most: usize) -> Result<Page<Numbered>> {
        let mut page = Page::<Numbered> { items: Vec::new(), next_token: String::new() };
        for found in self.txn.scan_from::<Audit>(row, start) {
            let record = audit_record(found?)?;
            let step = record.path.step();
            if page.items.last().is_none_or(|(last, _)| *last != step) {
                if page.items.len() == most {
                    page.next_token = hex::encode(RowKey::default().step(step).as_bytes());
                    break;
                }
                page.items.push((step, AuditStep::default()));
            }
            page.items.last_mut().expect("it was just pushed").1.add(&record);
        }
        Ok(page)
    }
}

impl AuditStep {
    pub(super) fn add(&mut self, record: &AuditRecord) {
        let index = self.index_for(record).unwrap_or_else(|| {
            let mut stream = AuditStream { order: record.made_at_ns, ..Default::default() };
            if self.streams.len() < AUDIT_STREAMS {
                stream.name = record.path.texts().next().unwrap_or_default().to_owned();
                stream.source.clone_from(&record.source);
            }
            self.streams.push(stream);
            self.streams.len() - 1
        });
        let stream = &mut self.streams[index];
        stream.sum = stream.sum.wrapping_add(hash(record));
        stream.records = stream.records.wrapping_add(1);
        stream.blank_records = stream.blank_records.wrapping_add(record.is_blank().into());
        stream.order = stream.order.min(record.made_at_ns);
    }

    pub(super) fn remove(&mut self, record: &AuditRecord) {
        let Some(index) = self.index_for(record) else { return };
        let stream = &mut self.streams[index];
        stream.sum = stream.sum.wrapping_sub(hash(record));
        stream.records = stream.records.wrapping_sub(1);
        stream.blank_records = stream.blank_records.wrapping_sub(record.is_blank().into());
        if stream.records == 0 {
            self.streams.remove(index);
        }
    }

    /// The streams' times shrink to their places, since a folded step is kept for good.
    pub(super) fn note_folded(&mut self, received_at_ms: u64) {
        if self.folded_received_at_ms.is_none() {
            let in_order = self.streams.iter_mut().sorted_by_key(|it| it.order);
            (0..).zip(in_order).for_each(|(place, stream)| stream.order = place);
        }
        self.folded_received_at_ms = self.folded_received_at_ms.max(Some(received_at_ms));
    }

    /// Its own stream, or else the one that is shared once there are too many.
    fn index_for(&self, record: &AuditRecord) -> Option<usize> {
        let name = record.path.texts().next().unwrap_or_default();
        let own = self.streams.iter().position(|it| it.source == record.source && it.name == name);
        own.or_else(|| self.streams.iter().position(|it| it.source.is_empty()))
    }
}

/// Runs from different releases are compared by this, so it never changes.
pub(super) fn hash(record: &AuditRecord) -> u64 {
    let place = xxh3_64(RowKey::default().scope(&record.path).tail(&record.source).as_bytes());
    record.fingerprints.iter().fold(place, |seed, it| xxh3_64_with_seed(it.as_bytes(), seed))
}
