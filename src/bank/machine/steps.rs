//! Training steps, each stored in a few pieces with their digests.

use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use super::audit_steps::hash;
use super::brief_steps::BriefStepPiece;
use super::records::{History, Record, StepPiece, TensorNames};
use super::row_key::RowKey;
use super::{Page, PageRequest, RunTransaction};
use crate::base::error::{Result, ensure, error};
use crate::base::limits::{AUDIT_BATCH, STEP_PIECE_BYTES, STEP_STREAMS};
use crate::wire::pb::{self, slot_record::What};
use crate::wire::steps::{self, Names};

/// More would make a large job's parts slow to join, and fewer would waste pages.
const MEMBERS_IN_A_PIECE: u32 = 16;
/// In a row key it follows the kinds of state, which come before their step.
const WORK: u32 = u32::MAX;
const FOLDED: &str = "f";
const PAGE_BYTES: usize = 2 << 20;

impl RunTransaction<'_, '_> {
    /// Folds steps to keep at most `limit` bytes of them whole.
    pub fn record_steps(&mut self, parts: Vec<pb::StepRecord>, limit: u64) -> Result<()> {
        ensure!(
            parts.len() <= AUDIT_BATCH,
            InvalidArgument,
            "the limit is {AUDIT_BATCH} parts of steps in one call"
        );
        let id = self.header()?.history;
        let (row, mut history) = (self.row.history(id), self.history(id)?);
        for mut part in parts {
            steps::check(&part)?;
            if part.start.is_some() || part.verdict.is_some() || part.is_last {
                self.note_attempt(&row, &part)?;
            }
            let names = self.take_names(&row, &mut part)?;
            let pb::StepRecord { step, attempt, member, slots, tensors, .. } = part;
            let piece = |slots, tensors| pb::StepRecord {
                step,
                attempt,
                slots,
                tensors,
                ..Default::default()
            };
            let (states, work): (Vec<_>, Vec<_>) =
                tensors.into_iter().partition(|it| it.kind().is_state());
            for state in states {
                let place = row.number(step).number(state.kind.cast_unsigned());
                self.clear_pieces(&place, &mut history)?;
                self.join_piece(&place, piece(Vec::new(), vec![state]), &names, &mut history)?;
            }
            if !(slots.is_empty() && work.is_empty()) {
                // An evaluation's loader counts steps of its own, and must not displace training's.
                let is_trained = !work.is_empty() || slots.iter().any(is_loss);
                let place = row.number(step).number(WORK);
                let first = self.txn.scan_from::<StepPiece>(&place, &[]).next().transpose()?;
                let earlier = first.and_then(|(_, it)| it.piece.record).map(|it| it.attempt);
                if is_trained && earlier.is_some_and(|it| it != attempt) {
                    self.clear_pieces(&place, &mut history)?;
                }
                let place = place.number(member / MEMBERS_IN_A_PIECE);
                let attempt = earlier.filter(|_| !is_trained).unwrap_or(attempt);
                let part = pb::StepRecord { attempt, ..piece(slots, work) };
                self.join_piece(&place, part, &names, &mut history)?;
                history.steps = history.steps.max(if is_trained { step + 1 } else { 0 });
            }
            // Runs often part early, so the first steps stay whole.
            if history.fold_from.is_none() && history.bytes > limit / 10 {
                history.fold_from = Some(step + 1);
            }
        }
        self.fold_steps(&row, &mut history, limit)?;
        self.txn.put(&self.row.number(id), &history);
        Ok(())
    }

    pub fn list_steps(&self, request: pb::ListStepsRequest) -> Result<Page<pb::StepPiece>> {
        let row = self.history_row(request.history)?;
        let page = PageRequest { size: request.page_size, token: request.page_token };
        let start = if page.token.is_empty() {
            request.from_step.to_be_bytes().into()
        } else {
            page.start()?
        };
        if request.brief {
            let read = |it: BriefStepPiece| it.into_piece(!request.without_digests);
            self.page_of_pieces(&row, &start, page.length(), read)
        } else {
            self.page_of_pieces(&row, &start, page.length(), |it: StepPiece| Ok(it.piece))
        }
    }

    fn page_of_pieces<R: Record>(
        &self,
        row: &RowKey,
        start: &[u8],
        most: usize,
        read: impl Fn(R) -> Result<pb::StepPiece>,
    ) -> Result<Page<pb::StepPiece>> {
        let (mut page, mut bytes) = (Page { items: Vec::new(), next_token: String::new() }, 0);
        for found in self.txn.scan_from::<R>(row, start) {
            let (rest, stored) = found?;
            if page.items.len() == most || bytes > PAGE_BYTES {
                page.next_token = hex::encode(rest.as_bytes());
                break;
            }
            let piece = read(stored)?;
            bytes += piece.encoded_len();
            page.items.push(piece);
        }
        Ok(page)
    }

    pub fn tensor_names(&self, history: Option<u64>, list: u64) -> Result<Vec<pb::TensorName>> {
        let found = self.txn.get::<TensorNames>(&self.history_row(history)?.number(list))?;
        Ok(found
            .ok_or_else(|| error!(NotFound, "the history has no list of tensors {list}"))?
            .names)
    }

    /// Copies what comes before `step`, and returns the summary of the copy.
    pub(super) fn copy_steps(&mut self, from: u64, to: &RowKey, step: u64) -> Result<History> {
        let History { steps, fold_from, .. } = self.history(from)?;
        let fold_from = fold_from.filter(|_| step > 0).map(|it| it.min(step));
        let mut copy = History { steps: steps.min(step), fold_from, ..History::default() };
        let end = RowKey::default().number(step).number(WORK);
        for (rest, piece) in self.txn.scan::<StepPiece>(&self.row.history(from))? {
            if step > 0 && rest.as_bytes() < end.as_bytes() {
                copy.bytes += weight(&piece);
                self.txn.put(&to.join(&rest), &piece);
            }
        }
        Ok(copy)
    }

    /// Stores the lists that the part brings, and returns all that it refers to.
    fn take_names(&mut self, row: &RowKey, part: &mut pb::StepRecord) -> Result<Names> {
        let mut all = Names::new();
        for tensors in &mut part.tensors {
            let (place, brought) = (row.number(tensors.list), std::mem::take(&mut tensors.names));
            let list = self.txn.get::<TensorNames>(&place)?.unwrap_or_else(|| {
                let list = TensorNames { names: brought };
                self.txn.put(&place, &list);
                list
            });
            steps::check_names(tensors, &list.names)?;
            all.insert(tensors.list, list.names);
        }
        Ok(all)
    }

    fn join_piece(
        &mut self,
        place: &RowKey,
        mut part: pb::StepRecord,
        names: &Names,
        history: &mut History,
    ) -> Result<()> {
        let mut stored = self.txn.get::<StepPiece>(place)?.unwrap_or_default();
        let id = xxh3_64(&part.encode_to_vec());
        if stored.parts.contains(&id) {
            return Ok(());
        }
        history.bytes = history.bytes.saturating_sub(weight(&stored));
        stored.parts.push(id);
        for record in steps::points(&part, names) {
            let stream = pb::AuditStream {
                name: record.path.texts().next().unwrap_or_default().to_owned(),
                sum: hash(&record),
                records: 1,
                blank_records: record.is_blank().into(),
                order: record.made_at_ns,
                source: record.source,
            };
            steps::add_stream(&mut stored.piece.streams, stream);
            ensure!(
                stored.piece.streams.len() <= STEP_STREAMS,
                LimitExceeded,
                "the limit is {STEP_STREAMS} streams in a step"
            );
        }
        part.slots.iter_mut().for_each(|it| it.made_at_ns = 0);
        for tensors in &mut part.tensors {
            tensors.halves = tensors.checksums.drain(..).map(|it| (it >> 32) as u32).collect();
            tensors.made_at_ns = 0;
        }
        let record = stored.piece.record.get_or_insert_default();
        (record.step, record.attempt) = (part.step, part.attempt);
        record.slots.append(&mut part.slots);
        record.tensors.append(&mut part.tensors);
        ensure!(
            stored.encoded_len() <= STEP_PIECE_BYTES,
            LimitExceeded,
            "the records of step {} pass the limit of {STEP_PIECE_BYTES} bytes",
            part.step
        );
        history.bytes += weight(&stored);
        self.txn.put(place, &stored);
        Ok(())
    }

    fn clear_pieces(&mut self, place: &RowKey, history: &mut History) -> Result<()> {
        let cleared = self.txn.scan(place)?.iter().map(|(_, it)| weight(it)).sum();
        history.bytes = history.bytes.saturating_sub(cleared);
        self.txn.delete_under::<StepPiece>(place).map(drop)
    }

    /// The latest step stays whole, whatever its size.
    fn fold_steps(&mut self, row: &RowKey, history: &mut History, limit: u64) -> Result<()> {
        while let Some(from) = history.fold_from.filter(|_| history.bytes > limit) {
            let next = self.txn.scan_from::<StepPiece>(row, &from.to_be_bytes()).next();
            let step = next.transpose()?.map(|(mut rest, _)| rest.number()).transpose()?;
            let Some(step) = step.filter(|it| it + 1 < history.steps) else { break };
            let place = row.number(step);
            for (rest, mut stored) in self.txn.scan::<StepPiece>(&place)? {
                if stored.piece.folded {
                    continue;
                }
                history.bytes = history.bytes.saturating_sub(weight(&stored));
                let brief: BriefStepPiece = self.txn.expect(&place.join(&rest))?;
                stored.piece = brief.into_piece(true)?;
                stored.piece.folded = true;
                // A store would leave a row that merely shrinks alone on its page.
                self.txn.delete::<StepPiece>(&place.join(&rest));
                self.txn.put(&place.join(&rest).tail(FOLDED), &stored);
            }
            history.fold_from = Some(step + 1);
        }
        Ok(())
    }
}

fn is_loss(slot: &pb::SlotRecord) -> bool {
    matches!(slot.what, Some(What::Loss(_)))
}

/// Stores allocate in powers of two.
fn weight(stored: &StepPiece) -> u64 {
    let is_whole = stored.piece.record.is_some() && !stored.piece.folded;
    if is_whole { stored.encoded_len().next_power_of_two() as u64 } else { 0 }
}
