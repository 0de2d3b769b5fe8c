//! Finding where two runs part. The digests of their steps are compared first, and then the records
//! of the steps that differ, and their keyed reservations.

mod causes;
mod comparison;
mod keys;
mod reading;

use std::cmp::Ordering;

pub use causes::{Cause, Mismatch, Stream};
pub use comparison::Comparison;
use futures_util::future::try_join;
use reading::{Records, Steps};

use super::side::Side;
use crate::base::error::Result;
use crate::model::{AuditRecord, ENVIRONMENT, ScopePath};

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

/// Once it has a difference and has read `budget` records, it counts further ones by their digests.
pub async fn compare(runs: [&Side; 2], budget: u64) -> Result<Comparison> {
    let mut comparison = Comparison::default();
    let [mut left_steps, mut right_steps] = runs.map(Steps::of);
    let [mut left, mut right] = runs.map(Records::of);
    let mut last_starts = [None, None];
    while let Some(step) = {
        let (left, right) = try_join(left_steps.peek(), right_steps.peek()).await?;
        left.into_iter().chain(right).min()
    } {
        let digests = [left_steps.take(step)?, right_steps.take(step)?];
        let is_past_first = !comparison.mismatches.is_empty();
        for (start, digest) in last_starts.iter_mut().zip(&digests) {
            if !is_past_first && digest.streams.iter().any(|it| it.source == ENVIRONMENT) {
                *start = Some(step);
            }
        }
        let is_spent = is_past_first && left.fetched + right.fetched >= budget;
        if comparison.needs_records(&digests, is_spent) {
            let (left, right) = try_join(left.of_step(step), right.of_step(step)).await?;
            comparison.note_records(left, right, &digests[0]);
        } else {
            comparison.note_digests(step, &digests);
        }
    }
    comparison.totals.incomplete = left_steps.incomplete || right_steps.incomplete;

    let (left, right) = try_join(runs[0].snapshot(), runs[1].snapshot()).await?;
    comparison.root_seeds = [left.root_seed(), right.root_seed()];
    comparison.note_records(keys::keys(&left)?, keys::keys(&right)?, &Default::default());
    for ((run, start), environment) in
        runs.into_iter().zip(last_starts).zip(&mut comparison.environments)
    {
        let Some(start) = start else { continue };
        let records = Records::of(run).of_step(start).await?;
        let found = records.iter().find(|it| it.source == ENVIRONMENT);
        *environment =
            found.and_then(|it| serde_json::from_str(&it.detail).ok()).unwrap_or_default();
    }
    comparison.totals.first_difference = comparison.first().map(|it| it.point.clone());
    Ok(comparison)
}

fn by_place(a: &AuditRecord, b: &AuditRecord) -> Ordering {
    (&a.path, &a.source).cmp(&(&b.path, &b.source))
}
