//! The histories of a run's audit. One is current, and the others have been set aside.

use itertools::Itertools;

use super::records::{
    Attempt, Audit, AuditStep, AuditSummary, Header, History, HistoryCut, Record, StepPiece,
    TensorNames,
};
use super::row_key::{Rest, RowKey};
use super::{RunTransaction, unix_ms};
use crate::base::error::{Result, ensure};
use crate::base::limits::{ATTEMPTS_PER_HISTORY, EARLIER_HISTORIES};
use crate::model::snapshot::Snapshot;
use crate::wire::pb;

impl RunTransaction<'_, '_> {
    pub fn get_history(&self, id: Option<u64>) -> Result<pb::GetHistoryResponse> {
        let (row, current) = (self.history_row(id)?, self.header()?.history);
        let mut all = self.earlier_histories()?;
        let root_seed = self.seeding()?.root_seed.unwrap_or_default();
        all.push((current, History { root_seed, ..self.history(current)? }));
        let shown = all.into_iter().map(|(id, it)| {
            let History { steps, set_aside_at_ms, root_seed, .. } = it;
            pb::History { id, steps, set_aside_at_ms, root_seed }
        });
        let (mut asked, others): (Vec<_>, _) = shown.partition(|it| it.id == id.unwrap_or(current));
        let attempts = self.attempts(&row)?.into_iter().map(|(id, it)| {
            let has_ended =
                it.start.as_ref().is_some_and(|start| it.ended.len() >= start.members as usize);
            let ended_at_step = has_ended.then_some(it.ended_at_step);
            let Attempt { first_step, start, verdict, .. } = it;
            pb::Attempt { id, first_step, start, ended_at_step, verdict }
        });
        let attempts = attempts.collect();
        Ok(pb::GetHistoryResponse { incarnation: 0, history: asked.pop(), attempts, others })
    }

    /// If the history is new, it gets what the current one has before `branch_at`.
    pub fn open_history(&mut self, id: u64, branch_at: Option<u64>) -> Result<()> {
        let current = self.header()?.history;
        if let Some(step) = branch_at
            && id != current
            && self.txn.get::<History>(&self.row.number(id))?.is_none()
        {
            let (from, to) = (self.row.history(current), self.row.history(id));
            self.copy::<Audit>(&from, &to, |_| true)?;
            self.copy::<AuditStep>(&from, &to, |_| true)?;
            self.copy::<AuditSummary>(&from, &to, |_| true)?;
            self.copy::<TensorNames>(&from, &to, |_| true)?;
            self.copy::<Attempt>(&from, &to, |it| it.first_step < step)?;
            let history = self.copy_steps(current, &to, step)?;
            self.txn.put(&self.row.number(id), &history);
        }
        self.take_up(id)
    }

    /// Where a history's rows are, by default the current one's.
    pub(super) fn history_row(&self, id: Option<u64>) -> Result<RowKey> {
        let current = self.header()?.history;
        let id = id.unwrap_or(current);
        let exists = id == current || self.txn.get::<History>(&self.row.number(id))?.is_some();
        ensure!(exists, NotFound, "run {:?} has no history {id:016x}", self.name);
        Ok(self.row.history(id))
    }

    pub(super) fn history(&self, id: u64) -> Result<History> {
        Ok(self.txn.get(&self.row.number(id))?.unwrap_or_default())
    }

    /// The one in which the snapshot was cut. A checkpoint from elsewhere needs a new one, unless
    /// the current one may be from before cuts were noted.
    pub(super) fn history_of(&mut self, snapshot: &Snapshot) -> Result<u64> {
        let current = self.current_history()?;
        let earlier = self.earlier_histories()?.into_iter().rev().map(|(id, _)| id);
        for id in [current].into_iter().chain(earlier) {
            let cut = self.row.history(id).number(unix_ms(snapshot.created_at()));
            if self.txn.get::<HistoryCut>(&cut)?.is_some() {
                return Ok(id);
            }
        }
        let is_named = current != 0 || self.history(current)?.steps > 0;
        Ok(if is_named && snapshot.contents().members.is_some() {
            self.random_token()
        } else {
            current
        })
    }

    pub(super) fn note_cut(&mut self, time_ms: u64) -> Result<()> {
        self.txn.put(&self.history_row(None)?.number(time_ms), &HistoryCut {});
        Ok(())
    }

    /// Makes a history current. The one before is set aside, unless it has no record.
    pub(super) fn take_up(&mut self, id: u64) -> Result<()> {
        let current = self.current_history()?;
        if id == current {
            return Ok(());
        }
        let (row, left) = (self.row.history(current), self.history(current)?);
        if left.steps > 0 || self.txn.scan_from::<Audit>(&row, &[]).next().is_some() {
            let number = self.earlier_histories()?.last().map_or(0, |(_, it)| it.number) + 1;
            let root_seed = self.seeding()?.root_seed.unwrap_or_default();
            let left = History { set_aside_at_ms: self.now_ms, number, root_seed, ..left };
            self.txn.put(&self.row.number(current), &left);
        } else {
            self.delete_history(current)?;
        }
        if let Some(taken) = self.txn.get::<History>(&self.row.number(id))? {
            self.txn.put(&self.row.number(id), &History { set_aside_at_ms: 0, ..taken });
        }
        self.update_header(|header| header.history = id)?;

        // However often a job is started by mistake, the finished one's records stay.
        let earlier = self.earlier_histories()?;
        let longest = earlier.iter().max_by_key(|(_, it)| it.steps).map(|(id, _)| *id);
        let old = earlier.into_iter().rev().skip(EARLIER_HISTORIES).map(|(id, _)| id);
        old.filter(|&id| Some(id) != longest).try_for_each(|id| self.delete_history(id))
    }

    pub(super) fn delete_histories(&mut self) -> Result<()> {
        self.history_ids()?.into_iter().try_for_each(|id| self.delete_history(id))
    }

    fn history_ids(&self) -> Result<Vec<u64>> {
        let earlier = self.earlier_histories()?.into_iter().map(|(id, _)| id);
        Ok(earlier.chain([self.current_history()?]).collect())
    }

    pub(super) fn adopt_histories(&mut self, source: &RunTransaction) -> Result<()> {
        for id in source.history_ids()? {
            let row = &self.row.history(id);
            let has_digests =
                source.txn.get::<AuditSummary>(row)?.is_some_and(|it| it.steps.is_some());
            let check_audit = |rest: &mut Rest| {
                if has_digests {
                    source.txn.expect::<AuditStep>(&row.step(rest.clone().step()?))?;
                }
                rest.scope().and_then(|_| rest.clone().tail())
            };
            self.adopt_records::<Audit, _>(source, row, check_audit)?;
            self.adopt_records::<AuditStep, _>(source, row, Rest::step)?;
            self.adopt_records::<AuditSummary, _>(source, row, |_| Ok(()))?;
            self.adopt_records::<HistoryCut, _>(source, row, Rest::number)?;
            self.adopt_records::<StepPiece, _>(source, row, Rest::number)?;
            self.adopt_records::<TensorNames, _>(source, row, Rest::number)?;
            self.adopt_records::<Attempt, _>(source, row, Rest::number)?;
            self.adopt_records::<History, _>(source, &self.row.number(id), |_| Ok(()))?;
        }
        Ok(())
    }

    /// Notes that an attempt has begun or been judged, or that one of its members has ended.
    pub(super) fn note_attempt(&mut self, row: &RowKey, part: &pb::StepRecord) -> Result<()> {
        let mut attempt = self.txn.get::<Attempt>(&row.number(part.attempt))?.unwrap_or_default();
        if let Some(start) = &part.start {
            let all = self.attempts(row)?;
            attempt.number = all.last().map_or(0, |(_, it)| it.number) + 1;
            attempt.first_step = part.step;
            if attempt.start.replace(start.clone()).is_some() {
                attempt.ended.clear();
            }
            // The first says how the job began.
            for (id, _) in all.iter().skip(1).rev().skip(ATTEMPTS_PER_HISTORY - 2) {
                self.txn.delete::<Attempt>(&row.number(*id));
            }
        }
        attempt.verdict = part.verdict.clone().or(attempt.verdict);
        if let (true, Err(place)) = (part.is_last, attempt.ended.binary_search(&part.member)) {
            attempt.ended.insert(place, part.member);
            attempt.ended_at_step = attempt.ended_at_step.max(part.step);
        }
        self.txn.put(&row.number(part.attempt), &attempt);
        Ok(())
    }

    /// Oldest first.
    fn attempts(&self, row: &RowKey) -> Result<Vec<(u64, Attempt)>> {
        Ok(by_id(self.txn.scan::<Attempt>(row)?)?.sorted_by_key(|(_, it)| it.number).collect())
    }

    fn current_history(&self) -> Result<u64> {
        Ok(self.txn.get::<Header>(&self.row)?.map_or(0, |header| header.history))
    }

    /// Oldest first.
    fn earlier_histories(&self) -> Result<Vec<(u64, History)>> {
        let current = self.current_history()?;
        let earlier = by_id(self.txn.scan::<History>(&self.row)?)?.filter(|(id, _)| *id != current);
        Ok(earlier.sorted_by_key(|(_, it)| it.number).collect())
    }

    fn delete_history(&mut self, id: u64) -> Result<()> {
        let row = self.row.history(id);
        self.txn.delete_under::<Audit>(&row)?;
        self.txn.delete_under::<AuditStep>(&row)?;
        self.txn.delete_under::<AuditSummary>(&row)?;
        self.txn.delete_under::<HistoryCut>(&row)?;
        self.txn.delete_under::<StepPiece>(&row)?;
        self.txn.delete_under::<TensorNames>(&row)?;
        self.txn.delete_under::<Attempt>(&row)?;
        self.txn.delete_under::<History>(&self.row.number(id)).map(drop)
    }

    fn copy<R: Record>(
        &mut self,
        from: &RowKey,
        to: &RowKey,
        is_wanted: impl Fn(&R) -> bool,
    ) -> Result<()> {
        for (rest, record) in self.txn.scan::<R>(from)? {
            if is_wanted(&record) {
                self.txn.put(&to.join(&rest), &record);
            }
        }
        Ok(())
    }
}

pub(super) fn by_id<R>(found: Vec<(Rest, R)>) -> Result<impl Iterator<Item = (u64, R)>> {
    let with_id = |(mut rest, record): (Rest, R)| Ok((rest.number()?, record));
    Ok(found.into_iter().map(with_id).collect::<Result<Vec<_>>>()?.into_iter())
}
