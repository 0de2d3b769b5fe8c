//! Comparing a step that a resumed job has computed again with what was recorded the first time.

use std::collections::BTreeSet;

use super::compare::{Comparison, by_place};
use super::finding::Finding;
use super::reading::{Pieces, in_order};
use super::side::Side;
use crate::base::error::Result;
use crate::model::{AuditRecord, source};
use crate::wire::pb;
use crate::wire::steps::{self, Names};

pub struct Repeated {
    /// The attempt that recorded the step, if it has a record with anything to compare.
    pub attempt: Option<u64>,
    /// What differs first, as in `the data of step 3, slot 0, sample 17`.
    pub difference: Option<String>,
    /// Whether the record has all that the new parts have.
    pub is_covered: bool,
}

/// `parts` are those of one step, from any of the members, with their names. If `is_whole`, they
/// have every parameter that is trained, so one that only the old record has is a difference.
pub async fn compare_repeated(
    side: &Side,
    step: u64,
    parts: &[pb::StepRecord],
    is_whole: bool,
) -> Result<Repeated> {
    let mut reader = Pieces::whole(side);
    let mut pieces = reader.skip_to(Some(step.into())).await?;
    pieces.retain(|it| it.record.iter().flat_map(|it| &it.tensors).all(|it| !it.kind().is_state()));
    let then = in_order(reader.points(&pieces).await?);
    let now = in_order(parts.iter().flat_map(|it| steps::points(it, &Names::new())).collect());

    let (mut comparison, count) = (Comparison::default(), now.len());
    let known = now.iter().filter(|it| then.binary_search_by(|old| by_place(old, it)).is_ok());
    let is_covered = known.count() == count || pieces.iter().any(|it| it.folded);
    let trained: BTreeSet<_> = weights(&now).collect();
    let frozen = weights(&then).find(|it| is_whole && !trained.contains(it));
    let frozen = frozen.map(|it| format!("step {step}, which no longer trains {it}"));
    comparison.note_records(then, now, &pb::AuditStep::default());
    let record = pieces.first().and_then(|it| it.record.as_ref());
    Ok(Repeated {
        attempt: record.filter(|_| comparison.totals.compared > 0).map(|it| it.attempt),
        difference: Finding::of(&comparison).map(|it| it.subject()).or(frozen),
        is_covered,
    })
}

fn weights(records: &[AuditRecord]) -> impl Iterator<Item = &str> {
    records.iter().filter(|it| it.source == source::WEIGHT).filter_map(|it| it.path.texts().nth(1))
}
