//! A job's losses step by step, and the samples behind each.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::compare::Ending;
use super::reading::{Digests, Pieces, Records};
use super::side::Side;
use crate::base::error::{Result, ensure};
use crate::model::{AuditRecord, source};
use crate::wire::pb::{self, TensorsKind, slot_loss::Loss, slot_record::What};

#[derive(Serialize)]
pub struct Timeline {
    pub history: String,
    pub is_finished: bool,
    /// The number under which the trainer logs the loss of step 0.
    pub logs_from: Option<u32>,
    pub steps: Vec<StepLoss>,
    /// Each is the step that a resume from it takes first.
    pub checkpoints: Vec<u64>,
    pub resumes: Vec<Resume>,
    pub other_histories: Vec<OtherHistory>,
}

#[derive(Serialize)]
pub struct StepLoss {
    pub step: u64,
    #[serde(serialize_with = "spelled")]
    pub loss: Option<f64>,
}

#[derive(Serialize)]
pub struct Resume {
    pub step: u64,
    pub ranks: u32,
    /// As in `verified`, unless the job has not said.
    pub verdict: Option<String>,
    pub verdict_text: Option<String>,
}

#[derive(Serialize)]
pub struct OtherHistory {
    pub history: String,
    pub steps: u64,
}

/// A step's loss is the mean of its slots'.
#[derive(Default, Serialize)]
pub struct Slot {
    pub slot: u32,
    #[serde(serialize_with = "spelled")]
    pub loss: Option<f64>,
    /// Indices, or the keys that a sampler gave in their place.
    pub samples: Vec<Value>,
}

#[derive(Serialize)]
pub struct Slots {
    pub step: u64,
    pub logged_as: Option<u64>,
    #[serde(serialize_with = "spelled")]
    pub loss: Option<f64>,
    pub slots: Vec<Slot>,
    /// If so, the samples are no longer known.
    pub is_folded: bool,
}

pub async fn timeline(side: &Side) -> Result<Timeline> {
    let (history, mut losses, mut checkpoints) =
        (side.history().await?, BTreeMap::new(), Vec::new());
    let (mut digests, mut records) = (Digests::of_plain_records(side), Records::of(side));
    while let Some(step) = digests.peek().await? {
        let has_losses =
            digests.take(step).await?.streams.iter().any(|it| it.source == source::LOSS);
        if let Some(Ok(number)) = step.map(u64::try_from).filter(|_| has_losses) {
            let slots = slots_in(records.of_step(step).await?.iter().filter_map(typed));
            losses.insert(number, mean(&slots));
        }
    }
    let mut pieces = Pieces::losses(side);
    while let Some(step) = pieces.peek().await? {
        let records = pieces
            .take(Some(step.into()))
            .await?
            .into_iter()
            .filter_map(|it| it.record)
            .collect_vec();
        let kinds = records.iter().flat_map(|it| &it.tensors).map(pb::Tensors::kind).collect_vec();
        checkpoints.extend(kinds.contains(&TensorsKind::CheckpointState).then_some(step));
        let slots = slots_in(records.into_iter().flat_map(|it| it.slots));
        losses.extend((!slots.is_empty()).then(|| (step, mean(&slots))));
    }
    let resumes = history.attempts.iter().filter(|it| it.first_step > 0).filter_map(|it| {
        let (verdict, verdict_text) = it.verdict.clone().map(|it| (it.outcome, it.text)).unzip();
        Some(Resume {
            step: it.first_step,
            ranks: it.start.as_ref()?.members,
            verdict,
            verdict_text,
        })
    });
    let other =
        |it: &pb::History| OtherHistory { history: format!("{:016x}", it.id), steps: it.steps };
    Ok(Timeline {
        history: other(&history.history.unwrap_or_default()).history,
        is_finished: matches!(Ending::of(&history), Ending::At(_)),
        logs_from: logs_from(&history),
        steps: losses.into_iter().map(|(step, loss)| StepLoss { step, loss }).collect(),
        checkpoints,
        resumes: resumes.collect(),
        other_histories: history.others.iter().map(other).collect(),
    })
}

impl Timeline {
    pub fn losses(&self) -> Vec<(u64, f64)> {
        self.steps.iter().filter_map(|&StepLoss { step, loss }| Some((step, loss?))).collect()
    }
}

pub async fn slots(side: &Side, step: u64) -> Result<Slots> {
    let (history, number) = (side.history().await?, Some(step.into()));
    let pieces = Pieces::whole(side).skip_to(number).await?;
    let is_folded = pieces.iter().any(|it| it.folded);
    let mut slots = slots_in(pieces.into_iter().filter_map(|it| it.record).flat_map(|it| it.slots));
    if slots.is_empty() {
        slots = slots_in(Records::of(side).of_step(number).await?.iter().filter_map(typed));
    }
    ensure!(
        !slots.is_empty(),
        NotFound,
        "step {step} has no record; steps count from 0, and without --step they are listed"
    );
    let logged_as = logs_from(&history).map(|it| step.saturating_add(it.into()));
    Ok(Slots { step, logged_as, loss: mean(&slots), slots, is_folded })
}

fn logs_from(history: &pb::GetHistoryResponse) -> Option<u32> {
    history.attempts.last()?.start.as_ref()?.logs_from
}

/// A slot that called backward several times has the sum of those losses.
fn slots_in(records: impl Iterator<Item = pb::SlotRecord>) -> Vec<Slot> {
    let records =
        records.sorted_by_key(|it| (it.slot, it.stream != "train", it.repeat)).collect_vec();
    let has_loss = |it: &&pb::SlotRecord| matches!(it.what, Some(What::Loss(_)));
    let count = records.iter().filter(has_loss).dedup_by(|a, b| a.slot == b.slot).count();
    let by_slot = records.chunk_by(|a, b| a.slot == b.slot).map(|records| {
        let mut slot = Slot { slot: records[0].slot, ..Slot::default() };
        for record in records {
            match &record.what {
                Some(What::Loss(pb::SlotLoss {
                    loss: Some(Loss::Value(value)), scale, ..
                })) => {
                    let scale = if *scale == 0.0 { count as f64 } else { f64::from(*scale) };
                    *slot.loss.get_or_insert(0.0) += value * scale;
                }
                // Another loader, such as that for evaluation, may have a step of this number too.
                Some(What::Data(data)) if slot.samples.is_empty() => {
                    slot.samples.extend(data.indices.iter().map(|&it| Value::from(it)));
                    slot.samples.extend(data.keys.iter().map(|it| it.as_str().into()));
                }
                _ => {}
            }
        }
        slot
    });
    by_slot.collect()
}

fn mean(slots: &[Slot]) -> Option<f64> {
    let losses = slots.iter().filter_map(|it| it.loss).collect_vec();
    (!losses.is_empty()).then(|| losses.iter().sum::<f64>() / losses.len() as f64)
}

/// From a history whose steps were stored as plain audit records.
fn typed(record: &AuditRecord) -> Option<pb::SlotRecord> {
    let what = match record.source.as_str() {
        source::LOSS => {
            let value = record.fingerprints.first()?.split(' ').next()?.parse().ok()?;
            What::Loss(pb::SlotLoss { loss: Some(Loss::Value(value)), ..Default::default() })
        }
        source::DATA => {
            let samples =
                record.detail.split_whitespace().filter_map(|it| Some(it.rsplit_once('=')?.0));
            let (indices, keys) =
                samples.map(|it| it.parse::<u64>().map_err(|_| it.to_owned())).partition_result();
            What::Data(pb::SlotData { indices, keys, ..Default::default() })
        }
        _ => return None,
    };
    let (slot, stream) =
        (record.path.integers().nth(1)?.try_into().ok()?, record.path.texts().next()?.to_owned());
    Some(pb::SlotRecord { slot, stream, what: Some(what), ..Default::default() })
}

/// JSON has no number for a loss that has diverged.
fn spelled<S: Serializer>(loss: &Option<f64>, out: S) -> Result<S::Ok, S::Error> {
    match loss {
        Some(loss) if !loss.is_finite() => loss.to_string().to_lowercase().serialize(out),
        _ => loss.serialize(out),
    }
}
