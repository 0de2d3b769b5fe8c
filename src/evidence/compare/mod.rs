//! Finding where two runs part. The digests of their steps are compared first, and then the records
//! of the steps that differ, and their keyed reservations.

mod causes;
mod comparison;
mod keys;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::RangeBounds;

pub use causes::{Cause, Mismatch, Stream};
pub use comparison::Comparison;
use futures_util::future::try_join;

use super::reading::{Digests, Records};
use super::side::Side;
use crate::base::error::Result;
use crate::model::source::ENVIRONMENT;
use crate::model::{AuditRecord, ScopePath};
use crate::wire::pb;

/// How two runs compare. Points are ordered by their path's first integer, which is the step, and
/// within a step a cause comes before its effects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The points that both runs have, apart from scopes in which neither drew.
    pub compared: u64,
    /// Those of them at which the runs differ. In a folded step, a stream counts as one.
    pub differences: u64,
    /// The first of those.
    pub first_difference: Option<DiffPoint>,
    /// The points that only one run has.
    pub gaps: u64,
    /// The first of those.
    pub first_gap: Option<DiffPoint>,
    /// Whether either run has dropped audit records.
    pub incomplete: bool,
}

/// One audit record or keyed reservation, in two runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiffPoint {
    /// For a key, its generator and then the key cut at its numbers: `("noise", "step", 17)`.
    pub path: ScopePath,
    /// The record's source, or for a key `key "step17"`.
    pub source: String,
    /// What the first run has there.
    pub left: Option<String>,
    /// What the second run has there.
    pub right: Option<String>,
}

/// How far a job's records go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// They are not of training steps, or from a release that did not say.
    #[default]
    Unknown,
    /// The job is still running, or has died, or its last records were lost.
    Early,
    At(u64),
}

impl Ending {
    pub fn of(history: &pb::GetHistoryResponse) -> Self {
        match history.attempts.last() {
            Some(attempt) => attempt.ended_at_step.map_or(Self::Early, Self::At),
            None if history.history.is_some_and(|it| it.steps > 0) => Self::Early,
            None => Self::Unknown,
        }
    }
}

/// Once it has a difference and has read `budget` records, it counts further ones by their digests.
pub async fn compare(
    runs: [&Side; 2],
    within: impl RangeBounds<Option<i128>>,
    budget: u64,
) -> Result<Comparison> {
    let mut comparison = Comparison::default();
    // First, so that a job which ends meanwhile does not pass for one that was read to its end.
    let histories: [_; 2] = try_join(runs[0].history(), runs[1].history()).await?.into();
    let [mut left_steps, mut right_steps] = runs.map(Digests::of);
    let [mut left, mut right] = runs.map(Records::of);
    let mut starts = [LastStart::default(); 2];
    while let Some(step) = {
        let (left, right) = try_join(left_steps.peek(), right_steps.peek()).await?;
        left.into_iter().chain(right).min()
    } {
        let digests: [_; 2] = try_join(left_steps.take(step), right_steps.take(step)).await?.into();
        let is_past_first = !comparison.mismatches.is_empty();
        if !is_past_first {
            starts[0].note(step, &digests[0], left_steps.attempt);
            starts[1].note(step, &digests[1], right_steps.attempt);
        }
        if !within.contains(&step) {
            continue;
        }
        let is_spent = is_past_first && left.fetched + right.fetched >= budget;
        if comparison.needs_records(&digests, is_spent) {
            let (left, right) = try_join(left.of_step(step), right.of_step(step)).await?;
            comparison.note_records(left, right, &digests[0]);
            comparison.note_unexplained(step, &digests);
        } else {
            comparison.note_digests(step, &digests);
        }
    }
    comparison.totals.incomplete =
        left_steps.incomplete || right_steps.incomplete || runs.iter().any(|it| it.is_cut_short());

    // The keys of a history that was set aside are gone.
    if histories.iter().all(|it| it.history.is_some_and(|it| it.set_aside_at_ms == 0)) {
        let (left, right) = try_join(runs[0].snapshot(), runs[1].snapshot()).await?;
        let keys = |of| -> Result<Vec<_>> {
            Ok(keys::keys(of)?.into_iter().filter(|it| within.contains(&it.path.step())).collect())
        };
        comparison.note_records(keys(&left)?, keys(&right)?, &Default::default());
    }
    for (side, (run, history)) in runs.into_iter().zip(&histories).enumerate() {
        comparison.root_seeds[side] = history.history.unwrap_or_default().root_seed;
        comparison.endings[side] = Ending::of(history);
        comparison.environments[side] = starts[side].settings(run, history).await?;
    }
    comparison.totals.first_difference = comparison.first().map(|it| it.point.clone());
    Ok(comparison)
}

/// Where a job's settings are, as of the steps so far.
#[derive(Clone, Copy, Default)]
enum LastStart {
    #[default]
    Unknown,
    Attempt(u64),
    RecordIn(Option<i128>),
}

impl LastStart {
    fn note(&mut self, step: Option<i128>, digest: &pb::AuditStep, attempt: Option<u64>) {
        if let Some(attempt) = attempt {
            *self = Self::Attempt(attempt);
        } else if digest.streams.iter().any(|it| it.source == ENVIRONMENT) {
            *self = Self::RecordIn(step);
        }
    }

    async fn settings(
        self,
        run: &Side,
        history: &pb::GetHistoryResponse,
    ) -> Result<BTreeMap<String, String>> {
        let settings = match self {
            Self::Unknown => None,
            Self::Attempt(id) => {
                let attempt = history.attempts.iter().find(|it| it.id == id);
                attempt.and_then(|it| it.start.clone()).map(|mut start| {
                    start.settings.insert(THINNING.to_owned(), start.every.to_string());
                    start.settings.insert("ranks".to_owned(), start.members.to_string());
                    start.settings
                })
            }
            Self::RecordIn(step) => {
                let records = Records::of(run).of_step(step).await?;
                let found = records.iter().find(|it| it.source == ENVIRONMENT);
                found.and_then(|it| serde_json::from_str(&it.detail).ok())
            }
        };
        Ok(settings.unwrap_or_default())
    }
}

/// The name under which `every` stands among a job's settings.
const THINNING: &str = "steps between records";

pub fn by_place(a: &AuditRecord, b: &AuditRecord) -> Ordering {
    (&a.path, &a.source).cmp(&(&b.path, &b.source))
}
