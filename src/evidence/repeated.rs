//! Comparing a step that a resumed job has computed again with what was recorded the first time.

use std::collections::{BTreeMap, BTreeSet};

use super::compare::{Cause, Comparison, by_place};
use super::finding::Finding;
use super::reading::{Pieces, in_order};
use super::side::Side;
use crate::base::error::Result;
use crate::model::{AuditRecord, source};
use crate::wire::pb::{self, slot_loss::Loss, slot_record::What};
use crate::wire::steps::{self, Names};

pub struct Repeated {
    /// The attempt that recorded the step, if it has a record with anything to compare.
    pub attempt: Option<u64>,
    /// The cause of what differs first, and its place, as in `the data of step 3, slot 0`.
    pub difference: Option<(&'static str, String)>,
    /// How far apart a slot's two losses are at most, as a share of the step's largest loss.
    pub loss_error: Option<f64>,
    /// Whether the record has all that the new parts have.
    pub is_covered: bool,
}

/// `parts` are those of one step, from any of the members, with their names. They hold either its
/// work or the whole state before it. If `is_whole`, they have every parameter that is trained, so
/// one that only the old record has is a difference.
pub async fn compare_repeated(
    side: &Side,
    step: u64,
    parts: &[pb::StepRecord],
    is_whole: bool,
) -> Result<Repeated> {
    let mut reader = Pieces::whole(side);
    let mut pieces = reader.skip_to(Some(step.into())).await?;
    let wants_state = parts.iter().any(has_state);
    pieces.retain(|it| it.record.iter().any(has_state) == wants_state);
    let then = in_order(reader.points(&pieces).await?);
    let now = in_order(parts.iter().flat_map(|it| steps::points(it, &Names::new())).collect());

    let (mut comparison, count) = (Comparison::default(), now.len());
    let known = now.iter().filter(|it| then.binary_search_by(|old| by_place(old, it)).is_ok());
    let is_covered = known.count() == count || pieces.iter().any(|it| it.folded);
    let trained: BTreeSet<_> = weights(&now).collect();
    let frozen = weights(&then).find(|it| is_whole && !trained.contains(it));
    let frozen =
        frozen.map(|it| (Cause::Gradients, format!("step {step}, which no longer trains {it}")));
    comparison.note_records(then, now, &pb::AuditStep::default());
    let record = pieces.first().and_then(|it| it.record.as_ref());
    let difference = Finding::of(&comparison).map(|it| (it.cause, it.subject())).or(frozen);
    Ok(Repeated {
        attempt: record.filter(|_| comparison.totals.compared > 0).map(|it| it.attempt),
        difference: difference.map(|(cause, place)| (cause.into(), place)),
        loss_error: loss_error(pieces.iter().flat_map(|it| &it.record), parts),
        is_covered,
    })
}

fn has_state(record: &pb::StepRecord) -> bool {
    record.tensors.iter().any(|it| it.kind().is_state())
}

fn loss_error<'a>(
    then: impl Iterator<Item = &'a pb::StepRecord>,
    now: &'a [pb::StepRecord],
) -> Option<f64> {
    let (then, now) = (losses(then), losses(now.iter()));
    let largest = then.values().map(|it| it.abs()).max_by(f64::total_cmp)?;
    let errors = now.iter().filter_map(|(place, loss)| Some((loss - then.get(place)?).abs()));
    Some(errors.max_by(f64::total_cmp)? / largest.max(f64::MIN_POSITIVE))
}

fn losses<'a>(
    records: impl Iterator<Item = &'a pb::StepRecord>,
) -> BTreeMap<(&'a str, u32, u32), f64> {
    let slots = records.flat_map(|it| &it.slots);
    slots
        .filter_map(|it| match it.what {
            Some(What::Loss(pb::SlotLoss { loss: Some(Loss::Value(value)), .. })) => {
                Some(((it.stream.as_str(), it.slot, it.repeat), value))
            }
            _ => None,
        })
        .collect()
}

fn weights(records: &[AuditRecord]) -> impl Iterator<Item = &str> {
    records.iter().filter(|it| it.source == source::WEIGHT).filter_map(|it| it.path.texts().nth(1))
}
